"""The dashboard that compares several jobs."""

from collections.abc import Sequence

from grafana_foundation_sdk.builders import timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard

from deploy.grafana.panels import (
    Column,
    Line,
    any_of,
    board,
    coloured_by_name,
    curves,
    job_table,
    job_variable,
    logarithmic,
)


def of_jobs(name: str, merge: str = "max") -> str:
    return f'{merge} by (job_id, job_name) (quadriga_{name}{{job_id=~"$jobs"}})'


def last(query: str) -> str:
    """Queries the last value in the time range, which includes jobs that have ended."""
    return f"last_over_time(({query})[$__range:])"


def overlay(title: str, name: str, unit: str = "none") -> timeseries.Panel:
    return coloured_by_name(curves(title, {"{{job_name}} {{job_id}}": of_jobs(name)}, unit))


def build() -> Dashboard:
    columns = [
        Column("Step", last(of_jobs("train_step")), "locale"),
        Column("Loss", last(of_jobs("train_loss"))),
        Column("Evaluation loss", last(of_jobs("eval_loss"))),
        Column("Devices", last(of_jobs("job_devices"))),
        Column("Goodput", last(of_jobs("job_goodput_ratio")), "percentunit"),
        Column("Restarts", last(of_jobs("job_restarts_total", "sum"))),
    ]
    learning = [
        [overlay("Loss", "train_loss"), overlay("Evaluation loss", "eval_loss")],
        [
            logarithmic(overlay("Perplexity", "train_perplexity", "short")),
            logarithmic(overlay("Evaluation perplexity", "eval_perplexity", "short")),
        ],
        [
            logarithmic(overlay("Gradient norm", "train_grad_norm")),
            logarithmic(overlay("Gradient noise scale", "train_grad_noise_scale", "short")),
            overlay("Learning rate", "train_learning_rate", "sci").decimals(1),
        ],
    ]
    speed = [
        [
            overlay("Examples per second", "train_examples_per_second", "short").min(0),
            overlay("Tokens per second", "train_tokens_per_second", "short").min(0),
        ],
        [
            overlay("MFU", "train_mfu_ratio", "percentunit").min(0).max(1),
            overlay("Goodput", "job_goodput_ratio", "percentunit").min(0).max(1),
        ],
    ]
    table = job_table("Last values", columns)
    rows: dict[str, Sequence[Line]] = {"Jobs": [[table]], "Learning": learning, "Speed": speed}
    jobs = any_of(job_variable("jobs", "Jobs"))
    return board("quadriga-comparison", "jobs compared", [jobs], rows)
