"""The dashboard of the cluster's jobs, queue, workers and devices."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from deploy.grafana.panels import (
    ON_DEVICE,
    Column,
    Line,
    Panel,
    any_of,
    board,
    curves,
    job_table,
    label_table,
    number_now,
    stacked,
    variable,
)

CHOSEN_WORKERS = 'quadriga_worker_info{worker_id=~"$workers"}'


def by_state(name: str, states: str = ".+") -> str:
    return f'max by (state) (quadriga_{name}{{state=~"{states}"}})'


def of_running_jobs(name: str) -> str:
    return f"max by (job_id, job_name) (quadriga_{name} and on (job_id) quadriga_job_devices > 0)"


def of_devices(name: str, by: str = "worker, device") -> str:
    return f'max by ({by}) (quadriga_{name}{{worker=~"$workers"}})'


def of_workers(name: str) -> str:
    named = f"quadriga_worker_{name} * on (instance) group_left (worker_id) {CHOSEN_WORKERS}"
    return f"max by (worker_id) ({named})"


def quantile(share: float, histogram: str, by: str = "le", over: str = "$__rate_interval") -> str:
    rates = f"sum by ({by}) (rate(quadriga_{histogram}_bucket[{over}]))"
    return f"histogram_quantile({share}, {rates})"


def build() -> Dashboard:
    rows = {
        "Now": _now(),
        "Capacity": _capacity(),
        "Users and sweeps": _users(),
        "Workers": _workers(),
        "Devices": _devices(),
        "Coordinator": _coordinator(),
    }
    workers = variable("workers", "Workers", "label_values(quadriga_worker_info, worker_id)")
    return board("quadriga-cluster", "cluster", [any_of(workers)], rows)


def _now() -> list[Line]:
    longest_wait = "time() - min(quadriga_queue_oldest_timestamp_seconds) or vector(0)"
    running = [
        Column("Devices", of_running_jobs("job_devices")),
        Column("Step", of_running_jobs("train_step"), "locale"),
        Column("Loss", of_running_jobs("train_loss")),
        Column("Goodput", of_running_jobs("job_goodput_ratio"), "percentunit"),
    ]
    alerts = label_table(
        "Alerts",
        'ALERTS{alertname=~"Quadriga.+", alertstate="firing"}',
        {"alertname": "Alert", "job_name": "Job", "job_id": "Id", "worker": "Worker"},
    )
    return [
        [
            number_now("Coordinator leads", "max(quadriga_leader) or vector(0)", "bool_yes_no"),
            number_now("Ready workers", by_state("workers", "ready")),
            number_now("Lost workers", by_state("workers", "lost")),
            number_now("Busy devices", by_state("devices", "busy")),
            number_now("Free devices", by_state("devices", "free")),
            number_now("Running jobs", by_state("jobs", "running")),
            number_now("Queued jobs", by_state("jobs", "queued")),
            number_now("Longest wait", longest_wait, "s"),
        ],
        [job_table("Running jobs", running), alerts.no_value("none")],
    ]


def _capacity() -> list[Line]:
    counts = {
        "Jobs": by_state("jobs", "queued|running"),
        "Devices": by_state("devices"),
        "Workers": by_state("workers"),
    }
    restarts = "sum by (cause) (increase(quadriga_job_restarts_total[1h]))"
    waits = {
        "median": quantile(0.5, "queue_wait_seconds", over="1h"),
        "95th percentile": quantile(0.95, "queue_wait_seconds", over="1h"),
    }
    return [
        [
            stacked(curves(title, {"{{state}}": query})).decimals(0)
            for title, query in counts.items()
        ],
        [
            curves("Wait in the queue, over an hour", waits, "s").min(0),
            stacked(curves("Restarts, over an hour", {"{{cause}}": restarts})).decimals(0),
        ],
    ]


def _users() -> list[Line]:
    def by_user(name: str) -> dict[str, str]:
        return {"{{user}}": f"max by (user) (quadriga_user_{name})"}

    usage = curves(
        "Recent device time",
        by_user("recent_device_seconds"),
        "s",
        about="Among jobs of one priority, those of the user with the least go first.",
    )
    return [
        [stacked(curves("Devices by user", by_user("devices"))).decimals(0), usage.min(0)],
        [
            stacked(curves("Queued jobs by user", by_user("queued_jobs"))).decimals(0),
            stacked(curves("Sweeps", {"{{state}}": by_state("sweeps")})).decimals(0),
        ],
    ]


def _workers() -> list[Line]:
    headings = {
        "worker_id": "Worker",
        "instance": "Address",
        "device_kind": "Devices",
        "jax_version": "JAX",
    }
    backlog = curves(
        "Events that wait for the coordinator",
        {"{{worker_id}}": of_workers("unsent_events")},
        "short",
        about="It grows while a worker is cut off, and training goes on.",
    )
    return [[label_table("Workers", CHOSEN_WORKERS, headings), backlog.min(0)]]


def _devices() -> list[Line]:
    def share(title: str, query: str, about: str = "") -> Panel:
        return curves(title, {ON_DEVICE: query}, "percentunit", about).min(0).max(1)

    def of_boards(name: str) -> str:
        """Sums over each worker's boards, counting a board once for all its MIG instances."""
        return f"sum by (worker) ({of_devices(name, 'worker, uuid')})"

    arrays = " / ".join(of_devices(f"device_memory_{part}_bytes") for part in ("in_use", "limit"))
    reserved = " / ".join(of_devices(f"gpu_memory_{part}_bytes") for part in ("used", "total"))
    power = {
        "{{worker}}": of_boards("gpu_power_watts"),
        "{{worker}} limit": of_boards("gpu_power_limit_watts"),
    }
    return [
        [
            share("GPU utilisation", of_devices("gpu_utilization_ratio")),
            share("Memory in use", arrays, "Trainers' arrays over their limit, on GPUs and TPUs."),
            share("GPU memory reserved", reserved, "JAX reserves most of it when a job starts."),
        ],
        [
            curves(
                "GPU temperature", {ON_DEVICE: of_devices("gpu_temperature_celsius")}, "celsius"
            ),
            curves("GPU power", power, "watt").min(0),
        ],
    ]


def _coordinator() -> list[Line]:
    calls = "sum by (code) (rate(quadriga_rpc_duration_seconds_count[$__rate_interval]))"
    latency = {"{{method}}": quantile(0.99, "rpc_duration_seconds", "le, method")}
    passes = {"99th percentile": quantile(0.99, "scheduling_pass_seconds")}
    return [
        [
            curves("Calls", {"{{code}}": calls}, "reqps").min(0),
            curves("Time to answer, 99th percentile", latency, "s").min(0),
            curves("Scheduling pass", passes, "s").min(0),
        ]
    ]
