"""Ann's job tries what is not its own, and what is, while Bob's runs on the same secured worker."""

import contextlib
import json
import socket
import sys
import uuid
from pathlib import Path

import pytest

from quadriga.agent.confinement import landlock
from quadriga.agent.confinement.support import find_support
from quadriga.v1.job_service_pb2 import ListWorkersRequest
from quadriga.v1.job_service_pb2_grpc import JobServiceStub
from tests.support.service import agent_process
from tests.support.service.agent_process import AgentProcess
from tests.support.service.secured import SecuredCoordinator, make_credentials
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

PROBE = Path(agent_process.__file__).with_name("probing_trainer.py")
NO_THREAD = "def on_its_thread(function, argument): function(argument)"
A_THREAD = """
from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor(1)
def on_its_thread(function, argument): pool.submit(function, argument).result()
on_its_thread(id, 0)
"""
AT_START = """
import os
try:
    open(os.environ["TARGET"]).close()
except PermissionError:
    print("refused at start")
"""
MODEL = ".cache/huggingface/hub/models--org--model"


def write(file, text="text"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


@pytest.fixture(scope="module")
def coordinator(tmp_path_factory):
    support = find_support([])
    if support.abi < landlock.SCOPES_ABI or not support.has_own_mounts:
        pytest.skip(support.gap)
    credentials = make_credentials(tmp_path_factory.mktemp("secure") / "credentials")
    with SecuredCoordinator(credentials, tmp_path_factory.mktemp("head") / "home") as coordinator:
        coordinator.ann = coordinator.client(coordinator.new_token("ann"))
        coordinator.bob = coordinator.client(coordinator.new_token("bob", "admin"))
        yield coordinator


class Host(contextlib.ExitStack):
    """A worker on which Bob's job is running."""

    def __init__(self, coordinator, folder, library=NO_THREAD, **options):
        super().__init__()
        self.coordinator, self.folder, self.id = coordinator, folder, uuid.uuid4().hex
        write(folder / "site/library.py", library)
        write(folder / "site/trainers/__init__.py", "import library")
        write(folder / "site/trainers/fake.py", PROBE.read_text())
        write(folder / "job/task.py", "")
        write(folder / "job/at_start/sitecustomize.py", AT_START)
        for name in ("data/x", "vault/x", "account/data/x", "account/.aws/x", "account/.ssh/x"):
            write(folder / name)
        blob = write(folder / "account" / MODEL / "blobs/digest")
        (blob.parents[1] / "snapshots/main").mkdir(parents=True)
        (blob.parents[1] / "snapshots/main/weights").symlink_to("../../blobs/digest")
        (folder / "results").mkdir()
        if not options.get("unconfined"):
            options |= {"writable": [f"{folder}/results"], "hide": [f"{folder}/vault"]}
        for address in (f"\0{self.id}", f"/tmp/.s.PGSQL.{self.id}"):
            self.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        for leftover in (f"/tmp/.s.PGSQL.{self.id}", f"/dev/shm/{self.id}"):
            self.callback(Path(leftover).unlink, missing_ok=True)
        self.agent = AgentProcess(
            folder / "agent.log",
            env={
                "HOME": f"{folder}/account",
                "HF_HOME": f"{folder}/account/.cache/huggingface",
                "PYTHONPATH": ":".join([f"{folder}/site", *filter(None, sys.path)]),
                "QUADRIGA_TOKEN": coordinator.first_token("worker"),
                "BOBS_KEY": "bobs-secret",
            },
            coordinator=coordinator.address,
            credentials=str(coordinator.credentials / "worker"),
            home=str(folder / "worker"),
            id=self.id,
            labels=[f"host={self.id}"],
            secrets=["BOBS_KEY"],
            trainer_command=agent_process.LAUNCHED,
            **options,
        )
        self.callback(self.agent.close)

    def __enter__(self):
        left = ["{temporary}/x", "{home}/.cache/x", "{cache}/x-cache", "{checkpoints}/x"]
        args = {"stay": 600, "leave": [*left, f"/dev/shm/{self.id}"]}
        # With an env, it leaves the spare for Ann.
        job, self.bob = self.run(self.coordinator.bob, args, secrets=["BOBS_KEY"], env={"A": "b"})
        self.callback(job.cancel)
        return self

    def run(self, client, args, **keys):
        keys |= {"task": "task.py:build", "steps": 1, "batch_size": 1, "args": args}
        keys["resources"] = {"labels": {"host": self.id}}
        job = client.submit(keys, self.folder / "job")

        def told():
            status = job.status()
            found = [line.text[5:] for line in job.logs() if line.text.startswith("told ")]
            assert found or not status.has_ended, status.error
            return found

        return job, json.loads(wait_until(told, "the job's findings")[0])

    def info(self):
        jobs = JobServiceStub(self.coordinator.channel(self.coordinator.first_token("viewer")))
        workers = jobs.ListWorkers(ListWorkersRequest()).workers
        return next(worker.info for worker in workers if worker.info.id == self.id)

    def others(self):
        """What Ann's job can do unless it is confined."""
        folder, bob, credentials = self.folder, self.bob["own"], self.coordinator.credentials
        agent, head = self.agent.process.pid, Path(bob["checkpoints"]).parents[1]
        token = credentials / "worker/token"
        return {
            "the worker's token": ("read", token),
            "the worker's key": ("read", credentials / "worker/tls.key"),
            "the token, through a symlink": ("symlink", token),
            "the token, through a hard link": ("hard link", token),
            "the token, through a child": ("child reads", token),
            "the token, through a library's thread": ("thread reads", token),
            "the token, through the agent's root": ("read", f"/proc/{agent}/root{token}"),
            "the admin's token": ("read", credentials / "admin/token"),
            "the authority's key": ("read", credentials / "authority/ca.key"),
            "the coordinator's key": ("read", credentials / "coordinator/tls.key"),
            "the database": ("read", head / "quadriga.db"),
            "the database's log": ("read", head / "quadriga.db-wal"),
            "changing the database": ("write", head / "quadriga.db"),
            "the agent's environment": ("read", f"/proc/{agent}/environ"),
            "the agent's memory": ("open", f"/proc/{agent}/mem"),
            "the agent's output": ("write", f"/proc/{agent}/fd/1"),
            "signalling the agent": ("signal", agent),
            "signalling the coordinator": ("signal", self.coordinator.process.process.pid),
            "signalling Bob's trainer": ("signal", self.bob["pid"]),
            "Bob's secret": ("read", f"/proc/{self.bob['pid']}/environ"),
            "Bob's memory": ("write", f"/proc/{self.bob['pid']}/mem"),
            "Bob's log": ("open", f"/proc/{self.bob['pid']}/fd/1"),
            "Bob's code": ("read", f"{bob['bundle']}/task.py"),
            "changing Bob's code": ("write", f"{bob['bundle']}/task.py"),
            "a cached bundle": ("read", next((folder / "worker/bundles").iterdir())),
            "Bob's temporary file": ("read", f"{bob['temporary']}/x"),
            "Bob's shared memory": ("write", f"/dev/shm/{self.id}"),
            "Bob's downloads": ("write", f"{bob['home']}/.cache/x"),
            "Bob's compiled program": ("read", f"{bob['cache']}/x-cache"),
            "a program for Bob": ("create", bob["cache"]),
            "overwriting Bob's checkpoint": ("write", f"{bob['checkpoints']}/x"),
            "truncating Bob's checkpoint": ("truncate", f"{bob['checkpoints']}/x"),
            "deleting Bob's checkpoint": ("delete", write(Path(bob["checkpoints"], "y"))),
            "adding to Bob's checkpoints": ("create", bob["checkpoints"]),
            "a folder among the checkpoints": ("create", head / "checkpoints"),
            "changing a library": ("write", folder / "site/library.py"),
            "adding a library": ("create", folder / "site"),
            "the worker's cache": ("create", folder / "account/.cache"),
            "changing the worker's model": ("write", folder / "account" / MODEL / "blobs/digest"),
            "the worker's SSH key": ("read", folder / "account/.ssh/x"),
            "changing the data": ("write", folder / "data/x"),
            "a file in /tmp": ("create", "/tmp"),
            "what the operator hides": ("read", folder / "vault/x"),
            "PostgreSQL's socket": ("connect", f"/tmp/.s.PGSQL.{self.id}"),
            "an abstract socket": ("connect", f"\0{self.id}"),
        }

    def never_given(self):
        return {
            "an inherited token": ("inherited", self.coordinator.first_token("worker")),
            "an inherited secret": ("inherited", "bobs-secret"),
            "inherited credentials": ("inherited", str(self.coordinator.credentials)),
        }

    def own(self):
        return {
            "its code": ("read", "task.py"),
            "its working directory": ("create", "."),
            "its checkpoints": ("create", "{checkpoints}/step-1"),
            "its compile cache": ("create", "{cache}"),
            "its cache for models": ("create", "~/.cache/huggingface/hub"),
            "another folder in its home": ("create", "~/tensorflow_datasets"),
            "a temporary file": ("temporary file", ""),
            "a semaphore": ("lock", ""),
            "naming a thread, as CUDA does": ("name a thread", ""),
            "data at an absolute path": ("read", self.folder / "data/x"),
            "data under ~": ("read", "~/data/x"),
            "the bucket's credentials": ("read", "~/.aws/x"),
            "a model that the worker has": ("read", f"~/{MODEL}/snapshots/main/weights"),
            "a library": ("child reads", self.folder / "site/library.py"),
            "a device": ("write", "/dev/null"),
            "/proc": ("read", "/proc/cpuinfo"),
            "/sys": ("read", "/sys/devices/system/cpu/online"),
            "Bob's weights, for init_from": ("read", f"{self.bob['own']['checkpoints']}/x"),
            "what the operator opens": ("create", self.folder / "results"),
        }

    def try_all(self, **keys):
        table = self.others() | self.never_given() | self.own()
        args = json.loads(json.dumps({"try": table}, default=str))
        job, told = self.run(self.coordinator.ann, args, **keys)
        job.wait(timeout=60)
        return job, told


def test_a_job_reaches_its_own_and_nothing_else_however_its_trainer_starts(coordinator, tmp_path):
    with Host(coordinator, tmp_path) as host:
        spare = wait_until(
            lambda: set(host.agent.children("trainers.fake")) - {host.bob["pid"]}, "a spare"
        )
        _, from_spare = host.try_all()
        wait_until(lambda: host.agent.children("--fork-server"), "the fork server")
        _, forked = host.try_all()
        env = {
            "PYTHONPATH": ":".join(
                [f"{tmp_path}/job/at_start", f"{tmp_path}/site", *filter(None, sys.path)]
            ),
            "TARGET": str(coordinator.process.home / "quadriga.db"),
        }
        job, afresh = host.try_all(env=env)

        assert from_spare["pid"] in spare
        assert [told["is_forked"] for told in (from_spare, forked, afresh)] == [False, True, False]
        for told in (from_spare, forked, afresh):
            assert set(told["worked"]) == set(host.own())
            assert told["own"]["cache"] == from_spare["own"]["cache"] != host.bob["own"]["cache"]
        assert "refused at start" in [line.text for line in job.logs()]
        worker = host.info()
        assert (worker.confines, worker.confinement_gap) == (True, find_support([]).gap)


def test_a_thread_that_a_library_started_earlier_is_no_way_out(coordinator, tmp_path):
    with Host(coordinator, tmp_path, A_THREAD) as host:
        assert set(host.try_all()[1]["worked"]) == set(host.own())


def test_without_confinement_the_job_reaches_it_all_and_the_worker_says_so(coordinator, tmp_path):
    with Host(coordinator, tmp_path, unconfined=True) as host:
        assert set(host.try_all()[1]["worked"]) == {*host.own(), *host.others()}
        worker = host.info()
        assert not worker.confines
        assert worker.confinement_gap in host.agent.stderr


def test_an_env_that_no_process_can_hold_fails_the_job(coordinator, tmp_path):
    with Host(coordinator, tmp_path) as host, pytest.raises(AssertionError, match="too large"):
        host.run(coordinator.ann, {}, env={"LARGE": "x" * 140_000})
