"""A real agent on a host where no job can start."""

import importlib.metadata
import os

import pytest

from quadriga.agent.host.disk import why_full
from tests.agent.attempts.test_attempts import pack
from tests.support.broken_library import ERROR
from tests.support.infrastructure.small_disk import mounted
from tests.support.service.agent_process import LAUNCHED
from tests.support.waiting import wait_until


@pytest.fixture
def disk(tmp_path):
    with mounted(tmp_path / "disk") as disk:
        yield disk


def reason(coordinator):
    return coordinator.requests[-1].unhealthy_reason if coordinator.requests else ""


def test_libraries_that_cannot_be_imported_are_reported_once_and_tried_again_when_reinstalled(
    coordinator, start_agent, installed, tmp_path
):
    broken = f"print(end='x', file=open('{tmp_path}/imports', 'a')); raise AttributeError('no Box')"
    agent = start_agent(trainer_command=LAUNCHED, env=installed(broken))
    said = wait_until(lambda: reason(coordinator), "the worker to say why it takes no job")
    assert "AttributeError: no Box (at " in said
    assert f"flax {importlib.metadata.version('flax')}" in said
    refused = coordinator.assign("")
    assert (refused.outcome(), said in refused.detail()) == ("HOST_FAULT", True)
    assert (tmp_path / "imports").read_text() == "x"

    installed("")
    wait_until(lambda: not reason(coordinator), "the worker to notice the repair")
    assert coordinator.assign("").outcome() == "SUCCEEDED"
    assert agent.stderr.count("Taking no jobs") == 1


def test_a_failed_import_is_blamed_on_the_jobs_env_only_if_the_host_does_without(
    coordinator, start_agent, installed
):
    env = installed("import os; int(os.getenv('THREADS', 1))")
    start_agent(trainer_command=LAUNCHED, env=env, keep_spare=False)
    spec = {"env": {"THREADS": "many"}}
    own_fault = coordinator.assign("", spec=spec)
    assert (own_fault.outcome(), reason(coordinator)) == ("FAILED", "")
    assert "ValueError: invalid literal" in own_fault.detail()

    installed()
    hosts_fault = coordinator.assign("", spec=spec)
    assert hosts_fault.outcome() == "HOST_FAULT"
    assert ERROR in hosts_fault.detail()
    assert ERROR in reason(coordinator)


def test_a_native_crash_is_the_hosts_fault_only_if_the_imports_alone_cause_it(
    coordinator, start_agent, installed
):
    crash = "import resource, os; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()"
    start_agent(trainer_command=LAUNCHED, env=installed(""), keep_spare=False)
    assert (coordinator.assign(crash).outcome(), reason(coordinator)) == ("CRASHED", "")
    installed(crash)
    assert coordinator.assign("").outcome() == "HOST_FAULT"
    assert "SIGABRT" in reason(coordinator)
    assert "library.py" in reason(coordinator)


def test_a_hang_at_import_ends_at_the_jobs_bound_and_shows_where_it_is(
    coordinator, start_agent, installed, tmp_path
):
    stuck = f"import time\ndef stuck(): open('{tmp_path}/stuck', 'w'); time.sleep(600)\nstuck()"
    start_agent(trainer_command=LAUNCHED, env=installed(stuck))
    wait_until((tmp_path / "stuck").exists, "the spare to hang")
    trainer = coordinator.assign("", spec={"start_timeout_seconds": 0.25})
    assert "start_timeout_seconds" in trainer.wait_for("stalled").advice
    assert any("in stuck" in line for line in trainer.log)


def test_a_full_disk_is_named_until_it_has_room_and_keeps_nothing_half_written(
    coordinator, start_agent, disk, tmp_path
):
    home = disk.path / "home"
    start_agent(home=str(home))
    victim = coordinator.assign(
        f"wait_for('{tmp_path}/full'); leave('FAILED', 'OSError: No space left on device')"
    )
    victim.told("pid")
    disk.fill()
    (tmp_path / "full").touch()
    assert victim.outcome() == "HOST_FAULT"
    assert f"The disk that holds {home} is full" in reason(coordinator)
    digest = coordinator.store(pack(tmp_path, "text"))
    assert coordinator.assign("", bundle_digest=digest).outcome() == "HOST_FAULT"

    disk.free()
    wait_until(lambda: not reason(coordinator), "the worker to notice the room")
    too_large = coordinator.store(pack(tmp_path, os.urandom(9 * 2**20).hex()))
    assert coordinator.assign("", bundle_digest=too_large).outcome() == "HOST_FAULT"
    assert (list(home.glob("*/*")), reason(coordinator)) == ([], "")
    assert coordinator.assign("", bundle_digest=digest).outcome() == "SUCCEEDED"


def test_a_job_that_fills_the_disk_with_its_own_files_is_itself_at_fault(
    coordinator, start_agent, disk
):
    start_agent(home=str(disk.path / "home"))
    hog = coordinator.assign(
        "try: Path('big').write_bytes(bytes(2**24))\nexcept OSError as e: leave('FAILED', str(e))"
    )
    assert hog.outcome() == "FAILED"
    # The worker's health travels in another call than the outcome, and may arrive after it.
    wait_until(lambda: not reason(coordinator), "the worker to report its room")


def test_a_disk_without_inodes_is_full_too(tmp_path):
    with mounted(tmp_path / "disk", "size=8m,nr_inodes=2") as disk:
        assert why_full(disk.path) == ""
        (disk.path / "last").touch()
        assert "is full (No space left on device)" in why_full(disk.path)


@pytest.mark.parametrize(
    "ending", ["leave('HOST_FAULT', {!r})", "print({!r}, flush=True); os.abort()"]
)
def test_a_broken_gpu_is_the_hosts_fault_and_takes_no_further_job(coordinator, start_agent, ending):
    start_agent()
    error = "INTERNAL: CUDA_ERROR_ECC_UNCORRECTABLE: uncorrectable ECC error encountered"
    assert coordinator.assign(f"leave('FAILED', {error!r})").outcome() == "FAILED"
    assert coordinator.assign(ending.format(error)).outcome() == "HOST_FAULT"
    said = wait_until(lambda: reason(coordinator), "the worker to say why it takes no job")
    assert "CUDA_ERROR_ECC_UNCORRECTABLE. Reset or replace the GPU" in said
    assert coordinator.assign("").outcome() == "HOST_FAULT"
