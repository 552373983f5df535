"""deploy/prometheus, read by promtool."""

import re
import subprocess

import pytest
import yaml

from tests.support.infrastructure.prometheus import SHIPPED, require

DOCS = SHIPPED.parents[1] / "docs"
RULES = {
    rule["alert"]: rule
    for group in yaml.safe_load((SHIPPED / "alerts.yaml").read_text())["groups"]
    for rule in group["rules"]
}
CASES = [
    case
    for story in yaml.safe_load((SHIPPED / "alerts_test.yaml").read_text())["tests"]
    for case in story["promql_expr_test"]
]


@pytest.mark.parametrize(
    "arguments",
    [
        "check config --syntax-only prometheus.yaml",
        "check rules --lint-fatal alerts.yaml",
        "test rules alerts_test.yaml",
    ],
)
def test_promtool_is_content(arguments):
    command = [require("promtool"), *arguments.split()]
    result = subprocess.run(command, cwd=SHIPPED, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("alert", RULES)
def test_a_rule_has_a_case_that_fires_and_one_that_stays_quiet(alert):
    fires = {"exp_samples" in case for case in CASES if f'alertname="{alert}"' in case["expr"]}
    assert fires == {True, False}


@pytest.mark.parametrize("alert", RULES)
def test_a_rule_reads_only_series_that_the_coordinator_exports(alert):
    """The exporter's tests hold the manual to exactly what is served."""
    exported = set(re.findall(r"`(quadriga_\w+)", (DOCS / "researcher/metrics.md").read_text()))
    bare = re.sub(r"\{.*?}|\[.*?]|\b(by|on) \(.*?\)", "", RULES[alert]["expr"])
    names = set(re.findall(r"\b[a-z_]\w*\b(?! *\()", bare)) - {"and", "or", "unless", "offset"}
    assert names
    assert names <= exported


def test_every_rule_says_what_to_do_and_is_in_the_manual():
    assert all(rule["annotations"]["description"] for rule in RULES.values())
    assert set(
        re.findall(r"`(Quadriga\w+)`", (DOCS / "operator/monitoring.md").read_text())
    ) == set(RULES)
