"""The client commands against a real coordinator, with a scripted worker."""

import json
import math
import re
import signal
import subprocess
import sys
from dataclasses import dataclass

import pytest

from quadriga.cli.commands import model
from quadriga.cli.main import main
from quadriga.v1 import job_pb2
from quadriga.wire.errors import InputError
from tests.support.files import write_files
from tests.support.service.cluster import QUADRIGA, Cluster, dead_address
from tests.support.service.scripted_worker import ScriptedWorker

JOB = {"task": "lm", "steps": 10, "batch_size": 4, "name": "[bold]mine[/] :smile:"}
TRACEBACK = 'Traceback (most recent call last):\n  File "task.py", line 3\nValueError: no \x1b[2J'


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    def json_lines(self):
        return [json.loads(line, parse_constant=pytest.fail) for line in self.stdout.splitlines()]

    def json(self):
        (value,) = self.json_lines()
        return value


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), "--worker-timeout", 600) as cluster:
        yield cluster


@pytest.fixture
def quadriga(cluster, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("QUADRIGA_COORDINATOR", cluster.address)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it.

    def quadriga(*arguments):
        monkeypatch.setattr(sys, "argv", ["quadriga", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return Result(exit.value.code, *capsys.readouterr())

    return quadriga


@pytest.fixture
def running(cluster):
    worker = ScriptedWorker(cluster.address)
    job = cluster.client.submit(JOB | {"resources": worker.resources})
    worker.start()
    return job.id, worker


@pytest.fixture
def job_file(tmp_path):
    text = "{task: lm, steps: 10, batch_size: 4, resources: {platform: tpu}}"
    return write_files(tmp_path / "job", {"job.yaml": text}) / "job.yaml"


def test_a_job_is_submitted_says_why_it_waits_and_is_cancelled_and_resumed(quadriga, job_file):
    id = quadriga("submit", job_file, "--set", "steps=20", "--set", "priority=9").stdout.strip()
    job = quadriga("status", id, "--json").json()
    fixed = {"id": id, "name": "job", "state": "QUEUED", "step": 0, "metrics": {}, "attempts": []}
    assert job.items() >= (fixed | {"checkpoint": None, "error": None, "steps": 20}).items()
    assert f"{job['wait_reason']} Place 1 in line." in quadriga("status", id).stdout
    waited = quadriga("wait", id, "--timeout", 0)
    assert (waited.status, waited.stderr) == (124, f"Job {id} has not ended after 0 s.\n")

    cancelled = quadriga("cancel", id, "--json")
    assert (cancelled.status, cancelled.json()["state"]) == (0, "CANCELLED")
    assert quadriga("wait", id).status == 1
    assert quadriga("list", "--state", "cancelled", "--limit", 1, "--json").json()[0]["id"] == id

    changes = ("--steps", 30, "--devices", 2, "--set", "parallelism.strategy=fsdp")
    resumed = quadriga("resume", id, *changes, "--json").json()
    assert resumed["spec"]["parallelism"]["strategy"] == "fsdp"
    assert (resumed["state"], resumed["steps"]) == ("QUEUED", 30)
    assert resumed["spec"]["resources"].items() >= {"devices": 2, "platform": "tpu"}.items()


def test_whoever_waits_for_an_unhealthy_worker_is_told_the_cause(quadriga, cluster):
    worker, cause = ScriptedWorker(cluster.address), "Quadriga cannot import its libraries."
    worker.fall_ill(cause)
    id = cluster.client.submit(JOB | {"resources": worker.resources}).id
    assert cause in quadriga("status", id).stdout
    for command in ("wait", "watch"):
        assert quadriga(command, id, "--timeout", 0).stderr.count(cause) == 1
    quadriga("cancel", id)


def test_explain_starts_from_the_checkpoint_that_init_from_took(quadriga, cluster, monkeypatch):
    def refuse(module, request, *_):
        raise InputError(request["job"]["init_from"])

    monkeypatch.setattr(model, "_run", refuse)
    worker = ScriptedWorker(cluster.address)
    id = cluster.client.submit(JOB | {"resources": worker.resources, "init_from": "/base"}).id
    worker.start(init_from="/base/step-2")
    worker.train([1])
    assert quadriga("explain", id, "--step", 1).stderr.endswith("\n/base/step-2\n")


def test_submit_and_status_name_the_jobs_web_page_apart_from_their_results(quadriga, job_file):
    submitted = quadriga("submit", job_file)
    [id] = submitted.stdout.split()
    assert re.fullmatch(rf"Web page: http://127.0.0.1:\d+/#/jobs/{id}\n", submitted.stderr)
    assert quadriga("status", id).stderr == submitted.stderr
    quadriga("cancel", id)


def test_a_finished_job_is_shown_by_wait_watch_list_and_metrics(quadriga, running):
    id, worker = running
    worker.train(range(1, 11), accuracy=0.5)
    worker.save(10)
    worker.exit("SUCCEEDED")
    waited = quadriga("wait", id, "--json")
    assert (waited.status, waited.json()["checkpoint"]) == (0, "/checkpoints/10")
    assert quadriga("watch", id, "--json").json_lines()[-1] == waited.json()
    watched = quadriga("watch", id)
    assert watched.stderr == "step 10/10  loss 0.1\n"
    assert "accuracy 0.5" in watched.stdout
    assert quadriga("list").stdout.splitlines()[1].endswith(JOB["name"])
    history = quadriga("metrics", id, "--json").json_lines()
    assert [(row["step"], row["loss"]) for row in history] == [(n, 1 / n) for n in range(1, 11)]
    table = quadriga("metrics", id, "--points", 2).stdout.splitlines()
    assert (table[0].split()[:3], table[-1].split()[:3]) == (
        ["step", "loss", "accuracy"],
        ["10", "0.1", "0.5"],
    )


def test_status_explains_attempts_events_the_noise_scale_and_the_error(quadriga, running):
    id, worker = running
    worker.train([1])
    worker.exit("CRASHED", "The trainer was killed by SIGKILL.")
    worker.start()
    worker.train([1, 2], grad_noise_scale=850.0)
    spike = job_pb2.JobEvent(kind="JOB_EVENT_KIND_LOSS_SPIKE", step=2, message="The loss rose.")
    worker.report(job_event=spike)
    worker.exit("FAILED", TRACEBACK)
    assert quadriga("wait", id, "--json").json()["error"] == TRACEBACK

    shown = quadriga("status", id)
    assert shown.status == 0
    for text in [
        f"({JOB['name']}): FAILED at step 2/10",
        "crashed. The trainer was killed by SIGKILL.",
        "failed. ValueError: no",
        "step 2, loss spike: The loss rose.",
        "4 examples in microbatches of 2",
        "JAX's default: float32",
        "about 850 examples: the batch size beyond which more devices stop paying",
        'File "task.py", line 3',
    ]:
        assert text in shown.stdout
    assert "\x1b" not in shown.stdout


def test_numbers_that_are_not_finite_are_null_in_json_and_named_in_text(quadriga, running):
    id, worker = running
    worker.train([1], loss=math.nan, grad_norm=math.inf, grad_noise_scale=math.inf)
    nulls = {"loss": None, "grad_norm": None}.items()
    assert quadriga("status", id, "--json").json()["metrics"].items() >= nulls
    assert quadriga("metrics", id, "--json").json().items() >= nulls
    assert "loss nan  grad_norm inf" in quadriga("status", id).stdout


def test_a_log_cannot_drive_the_terminal_and_is_exact_in_json(quadriga, running):
    id, worker = running
    worker.print("[red]é\x1b]0;title\x07")
    assert quadriga("logs", id).stdout == "[red]é\\x1b]0;title\\x07\n"
    assert quadriga("logs", id, "--json").json()["text"] == "[red]é\x1b]0;title\x07"


def test_workers_are_listed_with_their_jobs_and_drained(quadriga, running):
    id, worker = running
    listed = next(w for w in quadriga("workers", "--json").json() if w["id"] == worker.id)
    assert (listed["jobs"], listed["free_devices"]) == ({id: [0]}, 1)
    assert "DRAINING" in quadriga("drain", worker.id).stdout
    assert quadriga("drain", worker.id, "--undo", "--json").json()["state"] == "READY"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("status absent --json", "absent"),
        ("watch absent", "absent"),
        ("drain absent", "absent"),
        ("list --state runing", "Did you mean 'running'?"),
        ("list --coordinator nowhere", "Use HOST:PORT"),
        ("list --home {folder}", "has kept no jobs"),
        ("resume any --cpu-devices 2", "need a --home"),
        ("submit {job} --set stepz=1", "job.yaml: Unknown key 'stepz'"),
        ("run {folder}/absent.yaml", "absent.yaml: No such file"),
        ("run {job} --set task=task.py:build", "job.yaml: task names task.py"),
        ("run {job} --set secrets=NOT_EXPORTED", "needs the secret NOT_EXPORTED"),
        ("run {job} --set resources.labels.zone=a", "local workers have no labels"),
        ("run {job} --history {folder}", "Cannot write the history"),
        ("run {job} --home {job}", "as a home"),
    ],
)
def test_bad_input_is_one_line_and_status_2(quadriga, job_file, tmp_path, arguments, message):
    words = [word.format(job=job_file, folder=job_file.parent) for word in arguments.split()]
    result = quadriga(*words)
    assert (result.status, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert not (tmp_path / "user").exists()


def test_an_unreachable_coordinator_is_one_line_and_status_2(cluster):
    with dead_address() as dead:
        command = cluster.start("list", "--coordinator", dead).finish(2)
    assert command.stderr.startswith(f"No coordinator answers at {dead}.")
    assert command.stderr.count("\n") == 1


def test_ctrl_c_ends_a_watch_quietly_and_leaves_the_job_running(cluster, running):
    id, worker = running
    watch = cluster.command("watch", id)
    watch.wait_for(lambda: watch.stderr, "its first line")
    watch.popen.send_signal(signal.SIGINT)
    assert watch.finish(130).stderr.strip() == f"Attempt 1 runs on 1 device of {worker.id}."
    assert cluster.client.job(id).status().state == "RUNNING"


def test_a_closed_pipe_gives_no_traceback(cluster, running):
    id, worker = running
    worker.train(range(1, 5001))
    command = [*QUADRIGA, "metrics", id, "--json", "--coordinator", cluster.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["step"] == 1
        process.stdout.close()
        assert process.stderr.read() == b""


def test_client_commands_load_no_heavy_package():
    code = "import sys; from quadriga.cli.main import make_app; make_app(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jax", "numpy", "sqlalchemy", "rich", "yaml", "pathspec"} & set(loaded)


@pytest.fixture
def sweep(quadriga, cluster, tmp_path):
    """The id of a sweep of three trials that take turns, and a worker that only they can use."""
    worker = ScriptedWorker(cluster.address)
    section = {"parameters": {"args.width": [8, 16, 32]}, "metric": "loss", "max_running": 1}
    keys = JOB | {"resources": worker.resources, "sweep": section}
    folder = write_files(tmp_path / "sweep", {"job.json": json.dumps(keys)})
    return quadriga("submit", folder / "job.json").stdout.strip(), worker


def run_trial(worker, outcome, loss=1.0, detail=""):
    worker.assignment = None  # The next attempt is another job's first.
    worker.start()
    worker.train([10], loss=loss)
    worker.save(10)
    worker.exit(outcome, detail)


def test_a_sweep_outlasts_a_failed_trial_and_names_its_best(quadriga, sweep):
    id, worker = sweep
    assert quadriga("wait", id, "--timeout", 0).status == 124
    run_trial(worker, "SUCCEEDED", loss=2.0)
    run_trial(worker, "FAILED", detail=TRACEBACK)
    run_trial(worker, "SUCCEEDED", loss=0.5)

    waited = quadriga("wait", id[:8], "--json")
    ended, best = waited.json(), waited.json()["best"]
    assert (waited.status, ended["id"], ended["state"]) == (0, id, "SUCCEEDED")
    assert [job["trial"]["number"] for job in ended["trials"]] == [3, 1, 2]
    widths = [job["parameters"]["args.width"] for job in ended["trials"]]
    assert widths == [job["spec"]["args"]["width"] for job in ended["trials"]]
    assert sorted(widths) == [8, 16, 32]
    assert best == ended["trials"][0] == quadriga("status", best["id"], "--json").json()
    assert quadriga("watch", id, "--json").json() == ended
    for command in ("status", "watch"):
        text = quadriga(command, id).stdout
        assert "Trial 2 failed: ValueError: no \\x1b[2J\n" in text
        assert (
            f"Best: trial 3, job {best['id']}, with loss 0.5\n  args.width  {widths[0]}\n" in text
        )
        assert "/checkpoints/10" in text

    for command in (["logs"], ["metrics"], ["fork"], ["explain", "--step", 1]):
        refused = quadriga(*command, id)
        assert refused.status == 2
        assert f"best trial is job {best['id']}" in refused.stderr
    assert "a sweep's best trial" in quadriga("export", id, "folder").stderr
    assert id in quadriga("list").stdout
    assert best["id"] not in quadriga("list").stdout
    assert best["id"] in quadriga("list", "--trials").stdout
    assert quadriga("list", "--sweeps", "--limit", 1, "--json").json()[0]["id"] == id

    assert len(quadriga("delete", id, "--json").json()["trials"]) == 3
    assert quadriga("status", id).status == quadriga("status", best["id"]).status == 2


def test_a_sweep_is_cancelled_and_resumed_as_it_was(quadriga, job_file):
    id = quadriga("submit", job_file, "--set", "sweep.parameters.seed=[1, 2]").stdout.strip()
    assert quadriga("cancel", id, "--json").json()["state"] == "CANCELLED"
    assert quadriga("wait", id).status == 1
    assert "continues as it was" in quadriga("resume", id, "--steps", 20).stderr
    assert quadriga("resume", id, "--json").json()["state"] in ("QUEUED", "RUNNING")
    quadriga("cancel", id)
