"""Reads the committed dashboards, and asks Prometheus what Grafana would ask for them."""

import json
import math
import re
import string
import time
from pathlib import Path

FOLDER = Path(__file__).parents[3] / "deploy/grafana/dashboards"
DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}
RANGE_SECONDS = 120
BUILT_IN_VARIABLES = {"__range": f"{RANGE_SECONDS}s", "__rate_interval": "1m"}


def panels(dashboard):
    return [panel for panel in dashboard["panels"] if panel["type"] != "row"]


def variables(dashboard):
    return {v["name"]: v for v in dashboard["templating"]["list"] if v["type"] == "query"}


def targets(dashboard):
    """Each query of a panel or an annotation, with its title."""
    annotations = dashboard["annotations"].get("list", [])
    return [
        (panel["title"], target) for panel in panels(dashboard) for target in panel["targets"]
    ] + [(annotation["name"], annotation) for annotation in annotations]


def fill(query, chosen):
    """Raises KeyError for a variable that is not there."""
    return string.Template(query).substitute(BUILT_IN_VARIABLES | chosen)


def options(prometheus, variable):
    """The text of each of the variable's choices, by its value."""
    function, argument = re.fullmatch(r"(\w+)\((.+)\)", fill(variable["query"], {})).groups()
    if function == "label_values":
        series, label = argument.split(", ")
        return {v: v for v in prometheus.get(f"label/{label}/values", **{"match[]": series})}
    assert function == "query_result"
    # Grafana writes each series as a line, without escaping anything, for the regex to take apart.
    lines = [
        "{" + ",".join(f'{name}="{value}"' for name, value in series["metric"].items()) + "} 1 0"
        for series in prometheus.get("query", query=argument)["result"]
    ]
    regex = variable["regex"].strip("/").replace("(?<", "(?P<")
    return {found["value"]: found["text"] for line in lines if (found := re.search(regex, line))}


def results(prometheus, target, chosen):
    """The labels and the points of each series that has something to draw."""
    query, now = fill(target["expr"], chosen), time.time()
    if target.get("instant"):
        answer = prometheus.get("query", query=query)
    else:
        answer = prometheus.get(
            "query_range", query=query, start=now - RANGE_SECONDS, end=now, step=1
        )
    drawn = []
    for series in answer["result"]:
        points = [(at, float(value)) for at, value in series.get("values") or [series["value"]]]
        if finite := [point for point in points if math.isfinite(point[1])]:
            drawn.append((series["metric"], finite))
    return drawn
