"""The dashboards as files. tests/system/test_dashboards.py runs their queries."""

import json
import re
import subprocess

import pytest

from deploy.grafana.generate import dashboard_files
from tests.support.infrastructure import grafana
from tests.support.infrastructure.prometheus import require

each_dashboard = pytest.mark.parametrize(
    "dashboard", grafana.DASHBOARDS.values(), ids=list(grafana.DASHBOARDS)
)


def test_the_committed_files_are_what_the_generator_writes():
    committed = {path.name: path.read_text() for path in grafana.FOLDER.iterdir()}
    assert committed == dashboard_files(), "Run: make dashboards"


@each_dashboard
def test_the_panels_fill_the_grid_without_gap_or_overlap(dashboard):
    places = [panel["gridPos"] for panel in dashboard["panels"]]
    cells = sorted(
        (place["y"] + down, place["x"] + right)
        for place in places
        for down in range(place["h"])
        for right in range(place["w"])
    )
    assert cells == [(y, x) for y in range(cells[-1][0] + 1) for x in range(24)]


@each_dashboard
def test_panels_and_queries_have_ids_and_follow_the_chosen_data_source(dashboard):
    assert len({panel["id"] for panel in dashboard["panels"]}) == len(dashboard["panels"])
    for panel in grafana.panels(dashboard):
        assert len({t["refId"] for t in panel["targets"]} - {""}) == len(panel["targets"]) > 0
    askers = [*grafana.panels(dashboard), *grafana.variables(dashboard).values()]
    assert {asker["datasource"]["uid"] for asker in askers} == {"${datasource}"}


@each_dashboard
def test_links_lead_to_the_other_dashboards(dashboard):
    [siblings] = dashboard["links"]
    assert all(set(siblings["tags"]) <= set(d["tags"]) for d in grafana.DASHBOARDS.values())
    by_uid = {other["uid"]: other for other in grafana.DASHBOARDS.values()}
    for uid, variable in re.findall(r"/d/([\w-]+)\?var-(\w+)", json.dumps(dashboard)):
        assert variable in grafana.variables(by_uid[uid])


@each_dashboard
def test_prometheus_can_parse_every_query(dashboard, tmp_path):
    chosen = dict.fromkeys(grafana.variables(dashboard), "chosen")
    queries = [grafana.fill(target["expr"], chosen) for _, target in grafana.targets(dashboard)]
    rules = [{"record": f"query{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    check = [require("promtool"), "check", "rules", tmp_path / "rules.yaml"]
    result = subprocess.run(check, capture_output=True, text=True)
    assert f"SUCCESS: {len(queries)} rules" in result.stdout, result.stderr
