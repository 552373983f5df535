"""Writes the dashboards' JSON: `make dashboards`."""

from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from deploy.grafana import cluster, comparison, training

FOLDER = Path(__file__).with_name("dashboards")


def dashboard_files() -> dict[str, str]:
    """Maps each dashboard's file name to its JSON."""
    boards = {"cluster": cluster, "comparison": comparison, "training": training}
    encoder = JSONEncoder(indent=2, sort_keys=True)
    return {
        f"{name}.json": encoder.encode(module.build().build()) + "\n"
        for name, module in boards.items()
    }


if __name__ == "__main__":
    for name, text in dashboard_files().items():
        (FOLDER / name).write_text(text)
