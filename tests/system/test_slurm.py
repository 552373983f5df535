"""`quadriga run` and the files of deploy/slurm, on a real Slurm of two nodes."""

import itertools
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from quadriga.cli.slurm.allocation import nodes_by_gpus, srun_commands
from tests.support.infrastructure import slurm as real_slurm
from tests.support.service.secured import make_credentials
from tests.support.training.tiny_job import read_history
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

DEPLOY = Path(__file__).parents[2] / "deploy/slurm"
STEPS = 1000
# While the brake is on, this job crawls, and saves only when it is stopped.
LONG = [f"steps={STEPS}", "args.brake_after=0", f"checkpoint.every={STEPS}", f"eval_every={STEPS}"]
OPTIONS = [word for key in LONG for word in ("--set", key)]
FETCH = """
import sys, urllib.request
print(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sys.argv[1]).read())
"""


@pytest.fixture(scope="module")
def slurm():
    with real_slurm.running() as slurm:
        yield slurm


class User:
    """Someone on the login node, with a home directory and a job folder."""

    def __init__(self, slurm, folder):
        self.slurm, self.folder = slurm, folder
        self.options = {"cwd": folder, "env": {"HOME": str(folder)}}

    def sbatch(self, *arguments, **env):
        env = self.options["env"] | env
        return self.slurm.sbatch(*arguments, cwd=self.folder, env=env)

    def run(self, *command, check=True):
        return self.slurm.run(*command, check=check, **self.options)

    def ask(self, *arguments):
        return json.loads(self.run("quadriga", *arguments, "--json").stdout)

    def serve(self, *arguments):
        return self.slurm.start(
            "quadriga", *arguments, "--json", stdout=subprocess.PIPE, **self.options
        )

    def output(self, id):
        file = self.folder / f"slurm-{id}.out"
        return file.read_text() if file.exists() else ""

    def wait_for_output(self, id, pattern):
        def printed():
            return re.findall(pattern, self.output(id), re.DOTALL)

        try:
            return wait_until(printed, repr(pattern), timeout=180, poll_seconds=0.1)[0]
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.output(id)}") from None

    def wait_for_step(self, id, after=0):
        def has_trained():
            return any(int(step) > after for step in re.findall(r"step (\d+)/", self.output(id)))

        wait_until(has_trained, f"a step after {after}", timeout=180, poll_seconds=0.1)


@pytest.fixture
def user(slurm, tmp_path):
    yield User(slurm, tmp_path)
    slurm.run("scancel", "--user=root")


def processes_of(folder):
    found = psutil.process_iter(["cmdline"])
    return [process for process in found if str(folder) in " ".join(process.info["cmdline"] or ())]


def assert_no_step_was_lost(job):
    for earlier, later in itertools.pairwise(job["attempts"]):
        assert max(later["restored_step"], 0) == earlier["last_step"], job["attempts"]


def test_a_job_goes_on_through_preemption_and_the_time_limit_and_stops_at_scancel(
    slurm, user, tiny
):
    history = user.folder / "history.jsonl"
    arguments = [tiny.hold().file, *OPTIONS, "--cpu-devices=1", f"--history={history}"]
    id = user.sbatch(DEPLOY / "train.sbatch", *arguments, QUADRIGA_SLURM_SAVE_SECONDS="30")
    home = Path(user.wait_for_output(id, r"quadriga ui --home (\S+)"))
    user.wait_for_step(id)
    (job,) = user.ask("list", "--home", home)
    assert job["attempts"][0]["workers"] == {"slurm-0": [0], "slurm-1": [0]}
    assert "On n1, slurm-0" in user.output(id)
    assert "On n2, slurm-1" in user.output(id)

    # Only the owner's files open the run, and they do so for the web page too.
    live = json.loads((home / "slurm/live.json").read_text())
    assert live["grpc"].startswith("192.0.2.1:")
    stranger = user.run("quadriga", "list", "--coordinator", live["grpc"], check=False)
    assert stranger.returncode == 2
    assert "TLS" in stranger.stderr
    tokens = [file.read_text() for file in home.glob("slurm/*/*/token")]
    command_lines = " ".join(" ".join(process.info["cmdline"]) for process in processes_of(home))
    assert tokens
    assert not any(token in command_lines + user.output(id) for token in tokens)
    assert not any(path.stat().st_mode & 0o077 for path in [home, *home.glob("slurm/**/token")])
    with user.serve("ui") as ui:
        url = json.loads(ui.stdout.readline())["url"]
        try:
            assert job["id"] in user.run(sys.executable, "-c", FETCH, f"{url}api/jobs").stdout
        finally:
            psutil.Process(ui.pid).children()[0].terminate()

    # Slurm preempts it, and meanwhile the user goes on editing.
    user.sbatch("--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    user.wait_for_output(id, f"Slurm has requeued its job {id}")
    job_text = tiny.file.read_text()
    tiny.file.write_text("not: [a job")
    slurm.wait_for(id, "PENDING")
    slurm.run("scontrol", "update", f"JobId={id}", "TimeLimit=1")
    slurm.release(id)

    # The next allocation is too short, and asks for another.
    user.wait_for_output(id, f"near its time limit.*Requeued Slurm job {id}")
    slurm.wait_for(id, "PENDING")
    slurm.run("scontrol", "update", f"JobId={id}", "TimeLimit=60")
    step = user.ask("status", job["id"], "--home", home)["step"]
    slurm.release(id)

    user.wait_for_step(id, after=step)
    slurm.run("scancel", id)
    assert slurm.wait_for(id, "CANCELLED")["Restarts"] == "2"
    assert f"Slurm job {id} was ended, so it is not requeued" in user.output(id)
    wait_until(lambda: not processes_of(home), "the end of the run's processes")
    assert not list(home.glob("slurm/credentials-*"))

    # The same command finds the same home, even behind an srun.
    tiny.file.write_text(job_text)
    tiny.release()
    again = user.sbatch("--ntasks=3", f"--wrap=srun quadriga run {' '.join(map(str, arguments))}")
    assert slurm.wait_for(again, "COMPLETED", "FAILED")["ExitCode"] == "0:0", user.output(again)
    assert "srun has started this command 3 times" in user.output(again)

    slurm.run("scontrol", "requeue", again)
    slurm.release(again)
    user.wait_for_output(again, "had succeeded before")
    assert slurm.wait_for(again, "COMPLETED", "FAILED")["ExitCode"] == "0:0"
    (job,) = user.ask("list", "--home", home)
    assert (job["state"], job["user"]) == ("SUCCEEDED", None)
    assert len(job["attempts"]) >= 3
    assert_no_step_was_lost(job)
    assert [row["step"] for row in read_history(history)] == list(range(1, STEPS + 1))


def test_a_job_that_never_gets_to_save_is_requeued_only_once(slurm, user, tiny):
    id = user.sbatch(DEPLOY / "train.sbatch", tiny.file, QUADRIGA_SLURM_SAVE_SECONDS="1e6")
    user.wait_for_output(id, f"Requeued Slurm job {id}")
    slurm.release(id)
    assert slurm.wait_for(id, "FAILED")["Restarts"] == "1"
    assert "has saved no new step in 2 allocations in a row" in user.output(id)


def test_a_plain_kill_does_not_requeue_the_script(slurm, user, tiny):
    id = user.sbatch(f"--wrap=quadriga run {tiny.hold().file}; true")
    user.wait_for_output(id, "For the web page")
    (run,) = [one for one in processes_of(tiny.file) if "run" in one.info["cmdline"]]
    run.terminate()
    assert slurm.wait_for(id, "COMPLETED", "PENDING")["Restarts"] == "0"
    assert "was sent a `kill`" in user.output(id)


@pytest.mark.parametrize("option", ["--home", "--checkpoints"])
def test_a_folder_that_a_node_does_not_see_is_refused(slurm, user, tiny, option):
    run = ("quadriga", "run", tiny.file, option, slurm.node_local / option[2:])
    done = user.run("salloc", "--nodes=2", *run, check=False)
    assert done.returncode == 2
    assert f"The node n2 does not see the files in {run[-1]}. Give a {option}" in done.stderr


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--ntasks-per-node=3", "--gpus-per-task=1", "--cpus-per-task=2"], ["3 6", "3 6"]),
        (["--gpus=7", "--cpus-per-task=5"], ["3 5", "4 5"]),
        (["--gpus-per-node=2", "--exclusive"], ["4 16", "4 24"]),
    ],
)
def test_each_nodes_task_has_all_the_gpus_and_cpus_that_the_job_has_there(
    slurm, user, options, expected
):
    id = user.sbatch("--nodes=2", *options, "--wrap=sleep infinity")
    slurm.wait_for(id, "RUNNING")
    groups = nodes_by_gpus(slurm.run("scontrol", "--details", "show", "job", id).stdout)
    gpus = {
        node: count
        for count, names in groups.items()
        for node in slurm.run("scontrol", "show", "hostnames", names).stdout.split()
    }
    show = (f"--jobid={id}", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES $SLURM_CPUS_ON_NODE")
    shown = "".join(slurm.run(*srun, *show).stdout for srun in srun_commands(gpus, [*gpus]))
    found = [f"{len(ids.split(','))} {cpus}" for ids, cpus in map(str.split, shown.splitlines())]
    assert sorted(found) == expected


def test_a_lent_node_trains_for_a_standing_cluster_and_drains_before_its_limit(slurm, user, tiny):
    credentials = make_credentials(user.folder / "credentials")
    serving = ["--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--home", user.folder / "head"]
    with user.serve("coordinator", *serving, "--credentials", credentials / "coordinator") as head:
        try:
            cluster = ["--coordinator", json.loads(head.stdout.readline())["grpc"], "--credentials"]
            (temporary := user.folder / "tmp").mkdir()
            worker = [*cluster, credentials / "worker", "--no-spare"]
            id = user.sbatch(DEPLOY / "worker.sbatch", *worker, TMPDIR=str(temporary))
            cluster.append(credentials / "user")
            job_id = user.ask("submit", tiny.hold().file, *OPTIONS, *cluster)["id"]

            def status():
                return user.ask("status", job_id, *cluster)

            user.wait_for_output(id, "Started attempt 1")
            wait_until(lambda: status()["step"], "a step", timeout=180, poll_seconds=2)
            slurm.run("scontrol", "update", f"JobId={id}", "TimeLimit=3")
            assert slurm.wait_for(id, "COMPLETED", "FAILED")["ExitCode"] == "0:0", user.output(id)
            job = status()
        finally:
            psutil.Process(head.pid).children()[0].terminate()
    (attempt,) = job["attempts"]
    assert re.fullmatch(rf"n[12]-{id}", *attempt["workers"])
    assert (job["state"], job["checkpoint_step"]) == ("QUEUED", attempt["last_step"])
    assert not list(temporary.iterdir())


def test_a_sweep_on_one_node_outlives_its_worker_and_goes_on_after_a_warning(slurm, user, tiny):
    sweep = [
        "--set=sweep.parameters.optimizer.learning_rate=[0.001,0.02]",
        "--set=sweep.stop_early=false",
    ]
    arguments = [
        tiny.hold().file,
        *OPTIONS,
        "--set=steps=300",
        *sweep,
        "--cpu-devices=1",
        "--http=127.0.0.1:8000",
    ]
    # As most scripts are: without exec, --requeue or --signal.
    id = user.sbatch(f"--wrap=quadriga run {shlex.join(map(str, arguments))}")
    sweep_id = user.wait_for_output(id, r"Submitted sweep (\w+)")
    (home,) = user.folder.glob(".quadriga/runs/*")
    assert (
        sweep_id in user.run(sys.executable, "-c", FETCH, "http://127.0.0.1:8000/api/jobs").stdout
    )
    (agent,) = [one for one in processes_of(home) if "quadriga.agent" in one.info["cmdline"]]
    agent.kill()
    user.wait_for_output(id, "Starting a worker again. Worker slurm-0 on n. was killed by SIGKILL")

    def trials():
        return user.ask("status", sweep_id, "--home", home)["trials"]

    wait_until(lambda: any(trial["step"] for trial in trials()), "a step", 180, poll_seconds=2)
    slurm.run("scancel", "--signal=USR2", id)
    user.wait_for_output(id, f"Requeued Slurm job {id}")
    tiny.release()
    slurm.release(id)
    assert slurm.wait_for(id, "COMPLETED", "FAILED")["ExitCode"] == "0:0", user.output(id)
    best, other = trials()
    assert best["parameters"] == {"optimizer.learning_rate": 0.02}
    assert (best["step"], other["step"]) == (300, 300)
    assert any(trial["attempts"][-1]["restored_step"] for trial in (best, other))
