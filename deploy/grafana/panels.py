"""The few kinds of panel that the dashboards are made of, and the frame around them."""

import itertools
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import NamedTuple, TypeAlias

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

GRID_WIDTH = 24
ON_DEVICE = "{{worker}}/{{device}}"
TAG = "quadriga"
PROMETHEUS = options.DataSourceRef("prometheus", "${datasource}")

Panel: TypeAlias = stat.Panel | table.Panel | timeseries.Panel
# Panels that stand side by side and share the width evenly.
Line: TypeAlias = Sequence[Panel]


class Column(NamedTuple):
    title: str
    query: str
    unit: str = "none"


def board(
    uid: str,
    title: str,
    variables: Sequence[dashboard.QueryVariable],
    rows: Mapping[str, Sequence[Line]],
) -> dashboard.Dashboard:
    siblings = (
        dashboard.DashboardLink("Quadriga")
        .type(model.DashboardLinkType.DASHBOARDS)
        .tags([TAG])
        .include_vars(True)
        .keep_time(True)
        # The SDK's default folds the links away into a menu.
        .placement(None)  # type: ignore[arg-type]
    )
    source = dashboard.DatasourceVariable("datasource").label("Prometheus").type("prometheus")
    result = (
        dashboard.Dashboard(f"Quadriga: {title}")
        .uid(uid)
        .tags([TAG])
        .time("now-1h", "now")
        .refresh("10s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(siblings)
        .variables([source, *variables])
    )
    ids = itertools.count(1)
    for heading, lines in rows.items():
        result.with_row(dashboard.Row(heading).id(next(ids)))
        for line in lines:
            for panel in line:
                panel.id(next(ids)).datasource(PROMETHEUS).span(GRID_WIDTH // len(line))
                result.with_panel(panel)
    return result


def variable(name: str, label: str, query: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(label)
        .datasource(PROMETHEUS)
        .query(query)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_CASE_INSENSITIVE_ASC)
        .allow_custom_value(False)
    )


def job_variable(name: str, label: str) -> dashboard.QueryVariable:
    """Makes a job menu. Its values are ids, not names, so no user's text ever enters a query."""
    jobs = "last_over_time(quadriga_job_devices[$__range])"
    titles = f'max by (title) (label_join({jobs}, "title", " ", "job_name", "job_id"))'
    return variable(name, label, f"query_result({titles})").regex(
        r'/title="(?<text>.* (?<value>\w+))"/'
    )


def any_of(choice: dashboard.QueryVariable) -> dashboard.QueryVariable:
    everything = model.VariableOption(text=["All"], value=["$__all"])
    return choice.multi(True).include_all(True).all_value(".+").current(everything)


def number(title: str, query: str, unit: str = "locale") -> stat.Panel:
    """Shows the last value in the time range, so that a job that has ended keeps its figures."""
    return (
        stat.Panel()
        .title(title)
        .height(4)
        .unit(unit)
        .color_mode(options.BigValueColorMode.NONE)
        .graph_mode(options.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .with_target(prometheus.Dataquery().ref_id("A").expr(query).range())
    )


def number_now(title: str, query: str, unit: str = "locale") -> stat.Panel:
    """Shows the current value or nothing, where `number` would keep showing an old one."""
    instant = prometheus.Dataquery().ref_id("A").expr(query).instant()
    return number(title, query, unit).targets([instant])


def curves(
    title: str, queries: Mapping[str, str], unit: str = "none", about: str = ""
) -> timeseries.Panel:
    """Plots `queries`, which are keyed by their legend."""
    legend = (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(options.LegendDisplayMode.LIST)
        .placement(options.LegendPlacement.BOTTOM)
    )
    tooltip = (
        common.VizTooltipOptions()
        .mode(options.TooltipDisplayMode.MULTI)
        .sort(options.SortOrder.DESCENDING)
    )
    panel = timeseries.Panel().title(title).height(8).unit(unit).legend(legend).tooltip(tooltip)
    for ref_id, (name, query) in zip(ascii_uppercase, queries.items(), strict=False):
        panel.with_target(
            prometheus.Dataquery().ref_id(ref_id).expr(query).legend_format(name).range()
        )
    return panel.description(about) if about else panel


def logarithmic(panel: timeseries.Panel) -> timeseries.Panel:
    scale = common.ScaleDistributionConfig().type(options.ScaleDistribution.LOG).log(10)
    return panel.scale_distribution(scale)


def stacked(panel: timeseries.Panel) -> timeseries.Panel:
    stacking = common.StackingConfig().mode(options.StackingMode.NORMAL)
    return panel.stacking(stacking).fill_opacity(60).min(0)


def coloured_by_name(panel: timeseries.Panel) -> timeseries.Panel:
    """Colours each curve by its name, so that it has the same colour in every panel."""
    by_name = model.FieldColorModeId.PALETTE_CLASSIC_BY_NAME
    return panel.color_scheme(dashboard.FieldColor().mode(by_name))


def job_table(title: str, columns: Sequence[Column]) -> table.Panel:
    """Lists jobs, linked to their dashboards. Each query must group by job_id and job_name."""
    panel = table.Panel().title(title).height(8)
    names = {"job_id": "Id", "job_name": "Job"}
    for ref_id, column in zip(ascii_uppercase, columns, strict=False):
        panel.with_target(_table_query(ref_id, column.query))
        panel.override_by_name(column.title, [model.DynamicConfigValue("unit", column.unit)])
        names[f"Value #{ref_id}"] = column.title
    choices = "var-job_id=${__value.raw}&${datasource:queryparam}&${__url_time_range}"
    link = {"title": "Open the job", "url": f"/d/quadriga-training?{choices}"}
    return (
        panel.with_transformation(model.DataTransformerConfig("merge", options={}))
        .with_transformation(_columns(names, hidden=["Time"]))
        .override_by_name("Id", [model.DynamicConfigValue("links", [link])])
    )


def label_table(title: str, query: str, headings: Mapping[str, str]) -> table.Panel:
    """Lists the series that the query currently gives. `headings` are keyed by label."""
    return (
        table.Panel()
        .title(title)
        .height(8)
        .with_target(_table_query("A", f"max by ({', '.join(headings)}) ({query})"))
        .with_transformation(_columns(headings, hidden=["Time", "Value"]))
    )


def _table_query(ref_id: str, query: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(ref_id).expr(query).instant().format(PromQueryFormat.TABLE)


def _columns(names: Mapping[str, str], hidden: Sequence[str]) -> model.DataTransformerConfig:
    layout = {
        "renameByName": dict(names),
        "indexByName": {field: index for index, field in enumerate(names)},
        "excludeByName": dict.fromkeys(hidden, True),
    }
    return model.DataTransformerConfig("organize", options=layout)
