"""An assignment's way through a real agent."""

import os
import signal
import socket
from pathlib import Path

import grpc

from quadriga.wire.bundles import archive, files
from tests.support.service.agent_process import is_running
from tests.support.waiting import wait_until


def pack(tmp_path, text):
    (tmp_path / "job").mkdir(exist_ok=True)
    (tmp_path / "job/input.txt").write_text(text)
    return archive.archive(files.select(tmp_path / "job"))


def test_a_job_runs_once_in_a_fresh_copy_of_its_bundle(coordinator, agent, tmp_path):
    digest = coordinator.store(pack(tmp_path, "to be"))
    script = """
tell(folder=os.getcwd(), files=os.listdir(), cache=launch.compile_cache)
print(Path("input.txt").read_text()); print("or not", file=sys.stderr)
Path("litter").touch(); step(1); step(2)
"""
    first = coordinator.assign(script, bundle_digest=digest)
    assert first.outcome() == "SUCCEEDED"
    assert (first.steps, first.log) == ([1, 2], ["to be", "or not"])
    assert first.told("cache") == str(agent.home / "compile-cache")
    wait_until(lambda: not Path(first.told("folder")).exists(), "the folder to be removed")

    second = coordinator.assign(script, bundle_digest=digest)
    assert second.outcome() == "SUCCEEDED"
    assert second.told("files") == ["input.txt"]
    assert coordinator.downloads == 1
    assert first.events[-1].HasField("exited")
    assert agent.stderr.count("Started") == 2


def test_a_damaged_copy_in_the_cache_is_fetched_again(coordinator, agent, tmp_path):
    digest = coordinator.store(pack(tmp_path, "whole"))
    (agent.home / f"bundles/{digest}.tar.gz").write_bytes(pack(tmp_path, "damaged"))
    trainer = coordinator.assign("print(open('input.txt').read())", bundle_digest=digest)
    assert (trainer.outcome(), trainer.log) == ("SUCCEEDED", ["whole"])


def test_what_keeps_a_trainer_from_starting_is_blamed_on_the_job_or_the_host(coordinator, agent):
    coordinator.bundles["b" * 64] = b"other bytes than were submitted"
    for fields, outcome, words in (
        ({"bundle_digest": coordinator.store(b"no archive")}, "FAILED", ".tar.gz"),
        ({"spec": {"env": {"A": "\0"}}}, "FAILED", "env.A holds a NUL"),
        ({"spec": {"env": {"A": "x" * 3_000_000}}}, "FAILED", "env is too large"),
        ({"bundle_digest": "a" * 64}, "HOST_FAULT", "No such bundle"),
        ({"bundle_digest": "b" * 64}, "HOST_FAULT", "arrived damaged"),
        ({"bundle_digest": "../id"}, "HOST_FAULT", "no bundle's digest"),
        ({"spec": {"secrets": ["HF_TOKEN"]}}, "HOST_FAULT", "offers no secret HF_TOKEN"),
    ):
        trainer = coordinator.assign("", **fields)
        assert trainer.outcome() == outcome
        assert words in trainer.detail()
        coordinator.withdraw(trainer)


def test_a_trainer_that_cannot_be_spawned_is_the_hosts_fault(coordinator, start_agent, tmp_path):
    start_agent(trainer_command=[str(tmp_path / "missing")])
    trainer = coordinator.assign("")
    assert trainer.outcome() == "HOST_FAULT"
    assert "missing" in trainer.detail()


def test_a_download_waits_for_a_coordinator_that_is_away(coordinator, agent, tmp_path):
    digest = coordinator.store(pack(tmp_path, "text"))
    coordinator.download_refusals = [grpc.StatusCode.UNAVAILABLE] * 1000
    impatient = coordinator.assign("", bundle_digest=digest)
    patient = coordinator.assign("", bundle_digest=digest, devices=[1])
    wait_until(lambda: len(coordinator.download_refusals) <= 996, "downloads to be retried")
    coordinator.amend(impatient, stop=True)
    assert impatient.outcome() == "STOPPED"
    coordinator.download_refusals = []
    assert patient.outcome() == "SUCCEEDED"


def test_a_trainer_that_dies_without_a_word_is_explained(coordinator, agent):
    def run(script):
        trainer = coordinator.assign(script)
        return trainer.outcome(), trainer.detail()

    outcome, detail = run("print('last words', end=''); os.kill(os.getpid(), signal.SIGKILL)")
    assert outcome == "CRASHED"
    assert "killed by SIGKILL" in detail
    assert detail.endswith("last words")
    _, detail = run(r"print(('x' * 8000 + '\n') * 30); os._exit(3)")
    assert "exited with status 3" in detail
    assert len(detail) < 12_000
    assert "reserved for its reports" in run(r"channel.sendall(b'\1\0\0\0\xff'); hang()")[1]
    early_stop = "signal.signal(signal.SIGTERM, signal.SIG_DFL); os.kill(os.getpid(), 15); hang()"
    assert run(early_stop)[0] == "STOPPED"


def test_a_stop_lets_even_a_suspended_trainer_save(coordinator, agent):
    trainer = coordinator.assign("step(1); hang()")
    os.kill(trainer.told("pid"), signal.SIGSTOP)
    coordinator.amend(trainer, stop=True)
    assert trainer.outcome() == "STOPPED"
    assert trainer.of_kind("saved")


def test_devices_pass_on_only_when_their_holder_has_gone(coordinator, agent):
    holder = coordinator.assign("say('FAILED', 'why'); hang()", devices=[0, 1])
    pid = holder.told("pid")
    script = f"import psutil; tell(overlap=psutil.pid_exists({pid}))"
    successor = coordinator.assign(script, devices=[1])
    assert successor.told("overlap") is False
    # It lingered after its last word, which still stands.
    assert (holder.outcome(), holder.detail()) == ("FAILED", "why")
    assert not is_running(pid)


def test_a_job_sees_only_its_own_secrets_and_none_is_reported(coordinator, start_agent):
    env = {"MINE": "mine-value", "THEIRS": "theirs-value", "QUADRIGA_TOKEN": "token-value"}
    start_agent(env=env, secrets=["MINE", "THEIRS"])
    script = f"""
names = {list(env)}
tell(now=[n for n in names if n in os.environ], early=[n for n in names if n in ENV_AT_IMPORT])
text = "key " + os.environ["MINE"]
print(text); send(job_event=job_pb2.JobEvent(message=text)); leave("FAILED", text)
"""
    trainer = coordinator.assign(script, spec={"secrets": ["MINE"]})
    assert trainer.detail() == "key [redacted]"
    assert (trainer.told("now"), trainer.told("early")) == (["MINE"], [])
    assert trainer.log == ["key [redacted]"]
    assert trainer.wait_for("job_event").message == "key [redacted]"
    assert coordinator.requests[0].worker.secrets == ["MINE", "THEIRS"]
    assert not any(b"-value" in request.SerializeToString() for request in coordinator.requests)


def test_a_flood_of_output_is_rationed_and_costs_no_step(coordinator, agent):
    trainer = coordinator.assign("step(1); print('noise\\n' * 50_000, end=''); step(2)")
    assert (trainer.outcome(), trainer.steps) == ("SUCCEEDED", [1, 2])
    dropped = sum(int(line.split()[1]) for line in trainer.log if "were dropped" in line)
    assert dropped > 0
    assert dropped + trainer.log.count("noise") == 50_000


def test_rank_0_chooses_where_the_gang_meets_and_the_others_wait_for_it(coordinator, agent):
    script = "tell(meet=launch.assignment.rendezvous_address, bind=launch.rendezvous_bind_address)"
    follower = coordinator.assign(script, gang_size=2, rank=1, devices=[1])
    leader = coordinator.assign(script, gang_size=2, rank=0)
    address = leader.wait_for("rendezvous").address
    assert leader.told("meet") == leader.told("bind") == address
    host, port = address.split(":")
    assert host == "127.0.0.1"
    socket.create_server((host, int(port))).close()
    assert not follower.events
    coordinator.amend(follower, rendezvous_address=address)
    assert (follower.told("meet"), follower.told("bind")) == (address, "")
