"""The dashboard of one job's training."""

from grafana_foundation_sdk.builders.dashboard import AnnotationQuery, Dashboard

from deploy.grafana.panels import (
    ON_DEVICE,
    PROMETHEUS,
    Line,
    board,
    curves,
    job_variable,
    logarithmic,
    number,
    stacked,
)


def of_job(name: str, by: str = "job_id") -> str:
    """Queries the job's series without `instance`, so that a curve continues after a failover."""
    return f'max by ({by}) (quadriga_{name}{{job_id="$job_id"}})'


def build() -> Dashboard:
    rows = {
        "Now": _now(),
        "Learning": _learning(),
        "Gradients": _gradients(),
        "Speed": _speed(),
        "Failures and checkpoints": _failures(),
        "Hosts and devices": _hosts(),
    }
    attempts = (
        AnnotationQuery()
        .name("Attempts")
        .datasource(PROMETHEUS)
        .enable(True)
        .icon_color("orange")
        .expr(f"1000 * {of_job('attempt_start_timestamp_seconds')}")
        .use_value_for_time(True)
        .title_format("An attempt started")
    )
    job = job_variable("job_id", "Job")
    return board("quadriga-training", "one job", [job], rows).annotation(attempts)


def _now() -> list[Line]:
    step, target = of_job("train_step"), of_job("train_target_step")
    rate = of_job("train_steps_per_second")
    return [
        [
            number("Step", step),
            number("Done", f"{step} / {target}", "percentunit"),
            number(
                "Time left", f"({target} - {step}) / ({rate} > 0) or {step} - {target} == 0", "s"
            ),
            number("Loss", of_job("train_loss"), "none"),
            number("Devices", of_job("job_devices")),
            number("Goodput", of_job("job_goodput_ratio"), "percentunit"),
            number("Restarts", f"sum({of_job('job_restarts_total', 'cause')})"),
            number("Saved step", of_job("checkpoint_step")),
        ]
    ]


def _learning() -> list[Line]:
    loss = {"training": of_job("train_loss"), "evaluation": of_job("eval_loss")}
    perplexity = {"training": of_job("train_perplexity"), "evaluation": of_job("eval_perplexity")}
    own = {"{{name}}": of_job("train_aux", "name"), "eval/{{name}}": of_job("eval_aux", "name")}
    return [
        [curves("Loss", loss), logarithmic(curves("Perplexity", perplexity, "short"))],
        [
            curves("Learning rate", {"rate": of_job("train_learning_rate")}, "sci").decimals(1),
            curves("The task's own metrics", own),
        ],
    ]


def _gradients() -> list[Line]:
    norm = curves(
        "Gradient norm",
        {"newest": of_job("train_grad_norm"), "last minute's peak": of_job("train_grad_norm_max")},
        about="Before clipping. The peak covers every step, also those between two scrapes.",
    )
    layers = curves(
        "Gradient norm by layer", {"{{layer}}": of_job("train_layer_grad_norm", "layer")}
    )
    updates = curves(
        "Update over weight, by layer",
        {"{{layer}}": of_job("train_layer_update_ratio", "layer")},
        "sci",
        about="A layer far from the others learns too fast or too slowly.",
    )
    noise = curves(
        "Gradient noise scale",
        {"examples": of_job("train_grad_noise_scale")},
        "short",
        about="The batch size beyond which more devices stop paying. Absent with one microbatch.",
    )
    clipped = curves("Clipped steps", {"share": of_job("train_clipped_ratio")}, "percentunit")
    bad_steps = {
        "skipped": of_job("train_skipped_steps_total"),
        "{{kind}} spikes": of_job("train_spikes_total", "kind"),
    }
    return [
        [logarithmic(norm), logarithmic(layers)],
        [logarithmic(noise), logarithmic(updates.decimals(0))],
        [
            curves("Parameter norm", {"norm": of_job("train_param_norm")}),
            clipped.min(0).max(1),
            curves("Bad steps so far", bad_steps).min(0).decimals(0),
        ],
    ]


def _speed() -> list[Line]:
    throughput = {
        "tokens": of_job("train_tokens_per_second"),
        "examples": of_job("train_examples_per_second"),
    }
    spent = curves(
        "Where the time went",
        {"{{use}}": of_job("job_spent_seconds", "use")},
        "s",
        about="Since the job first started. Goodput is the share of steps.",
    )
    efficiency = curves(
        "Goodput and MFU",
        {"goodput": of_job("job_goodput_ratio"), "MFU": of_job("train_mfu_ratio")},
        "percentunit",
        about="MFU, model FLOP/s over the devices' peak, is absent where the peak is not known.",
    )
    return [
        [
            curves("Throughput per second", throughput, "short").min(0),
            efficiency.min(0).max(1),
            stacked(spent),
        ]
    ]


def _failures() -> list[Line]:
    restarts = curves("Restarts so far", {"{{cause}}": of_job("job_restarts_total", "cause")})
    steps = {"trained": of_job("train_step"), "saved": of_job("checkpoint_step")}
    checkpoint = {
        "age": f"time() - {of_job('checkpoint_timestamp_seconds')}",
        "time to save": of_job("checkpoint_duration_seconds"),
    }
    return [
        [
            stacked(restarts).decimals(0),
            curves("Steps", steps, "short", about="A failure costs the gap between the two."),
            curves("Newest checkpoint", checkpoint, "s").min(0),
        ]
    ]


def _hosts() -> list[Line]:
    waits = 'rate(quadriga_host_data_wait_seconds_total{job_id="$job_id"}[$__rate_interval])'
    probe = curves(
        "Time for a fixed computation",
        {"{{worker}}": of_job("host_probe_seconds", "worker")},
        "s",
        about="Only in a gang, whose slowest host sets the pace.",
    )
    memory = {
        ON_DEVICE: of_job("device_memory_in_use_bytes", "worker, device"),
        "peak": of_job("device_memory_peak_bytes"),
        "limit": of_job("device_memory_limit_bytes"),
    }
    utilization = {ON_DEVICE: of_job("gpu_utilization_ratio", "worker, device")}
    return [
        [
            curves(
                "Wait for data", {"{{worker}}": f"max by (worker) ({waits})"}, "percentunit"
            ).min(0),
            probe.min(0),
            curves("Device memory", memory, "bytes", about="On GPUs and TPUs.").min(0),
            curves("GPU utilisation", utilization, "percentunit").min(0).max(1),
        ]
    ]
