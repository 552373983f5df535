import pytest

from quadriga.cli.slurm.allocation import Allocation
from quadriga.cli.slurm.controller import SlurmError, confirm, find_nodes

BUSY = "echo Unable to contact slurm controller >&2; exit 1"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(script):
        for name in ("scontrol", "sinfo", "srun"):
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
            (tmp_path / name).chmod(0o700)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    return install


@pytest.mark.parametrize(
    "script",
    ["echo JobId=7; echo JobState=TIMEOUT", "echo error: Invalid job id specified >&2; exit 1"],
)
def test_a_job_that_has_ended_is_no_allocation(install, script):
    install(script)
    assert confirm(Allocation("7")) is None


def test_without_slurms_commands_the_run_keeps_to_its_node_and_says_so(install, capsys):
    assert [node.name for node in find_nodes(confirm(Allocation("7")))] == ["n1"]
    assert "no `srun`" in capsys.readouterr().err


def test_only_a_job_of_one_node_starts_without_the_controller(install, monkeypatch):
    install(BUSY)
    with pytest.raises(SlurmError, match="Unable to contact"):
        confirm(Allocation("7"))
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "1")
    assert [node.name for node in find_nodes(confirm(Allocation("7")))] == ["n1"]
