import pytest
import yaml

from tests.support.infrastructure.kubernetes import CHART, helm, running_control_plane

# The fields of the Prometheus operator's kinds that the chart uses. A strict server refuses others.
SECRET_KEY = {"name": str, "key": str}
OPERATOR_KINDS = {
    "ServiceMonitor": {
        "selector": {"matchLabels": dict},
        "endpoints": [
            {
                "port": str,
                "scheme": str,
                "interval": str,
                "authorization": {"credentials": SECRET_KEY},
                "tlsConfig": {"serverName": str, "ca": {"secret": SECRET_KEY}},
                "relabelings": [{"targetLabel": str, "replacement": str}],
            }
        ],
    },
    "PrometheusRule": {
        "groups": [
            {
                "name": str,
                "rules": [
                    dict.fromkeys(("alert", "record", "expr", "for", "keep_firing_for"), str)
                    | {"labels": dict, "annotations": dict}
                ],
            }
        ]
    },
}


def schema(shape):
    if isinstance(shape, dict):
        return {"type": "object", "properties": {key: schema(shape[key]) for key in shape}}
    if isinstance(shape, list):
        return {"type": "array", "items": schema(shape[0])}
    text = {"type": "string"}
    return text if shape is str else {"type": "object", "additionalProperties": text}


def definition(kind, spec):
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    version = {"name": "v1", "served": True, "storage": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [version | {"schema": {"openAPIV3Schema": schema({"spec": spec})}}],
        },
    }


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with running_control_plane(tmp_path_factory.mktemp("kubernetes")) as plane:
        plane.create(*(definition(kind, spec) for kind, spec in OPERATOR_KINDS.items()))
        plane.kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield plane


@pytest.fixture
def template(tmp_path):
    """Renders the chart with these values."""

    def render(values, namespace="default", release="quadriga"):
        (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
        options = ("-n", namespace, "-f", tmp_path / "values.yaml")
        return helm(tmp_path, "template", release, CHART, *options)

    return render
