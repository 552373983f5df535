import pytest

from quadriga.cli.local.resources import fit
from quadriga.cli.slurm.allocation import Allocation, SlurmJob, nodes_by_gpus, srun_environment
from quadriga.cli.slurm.service import devices_of
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import parse_spec

SHOWN = """\
JobId=7 JobName=sweep JobState=FAILED
   JobState=RUNNING Reason=None Dependency=(null)
   Requeue=1 Restarts=2 BatchFlag=1 Reboot=0 ExitCode=0:0
   RunTime=01:00:05 TimeLimit=1-02:00:00 TimeMin=N/A
   PreemptEligibleTime=2027-01-01T08:16:32 PreemptTime=None
   JOB_GRES=gpu:11
     Nodes=a[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:a100:4(IDX:0-3)
     Nodes=b1 CPU_IDs=0-1,4-5 Mem=0 GRES=gpu:1g.5gb:1(IDX:0),gpu:3g.20gb:2(IDX:1,3),nvme:9(CNT:9)
     Nodes=a5 CPU_IDs=2-5 Mem=0 GRES=gpu:4(IDX:0,2,4,6)
     Nodes=c1 CPU_IDs=2 Mem=0 GRES=
   Comment=TimeLimit=00:00:01
"""


def test_a_job_is_read_from_scontrol_whatever_its_name_and_comment_say():
    assert SlurmJob.parse(SHOWN) == SlurmJob(
        is_running=True, restarts=2, limit_seconds=26 * 3600, used_seconds=3605
    )
    assert SlurmJob.parse(SHOWN.replace("1-02:00:00", "UNLIMITED")).limit_seconds is None
    assert not SlurmJob.parse(SHOWN.replace("BatchFlag=1", "BatchFlag=0")).can_requeue


def test_each_nodes_gpus_are_counted_over_all_their_types():
    assert nodes_by_gpus(SHOWN) == {4: "a[1-2],a5", 3: "b1", 0: "c1"}


def test_an_arrays_task_is_named_so_that_a_requeue_spares_the_others():
    environ = {"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}
    assert Allocation.find(environ).id == "7_0"
    assert Allocation.find({}) is None


def test_the_shell_of_salloc_is_no_step_of_the_users():
    environ = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "1"}
    assert Allocation.find(environ | {"SLURM_STEP_ID": "4294967290"}).step_tasks == 0
    assert Allocation.find(environ | {"SLURM_STEP_ID": "0"}).step_tasks == 1


def test_the_users_task_layout_does_not_reach_our_srun():
    kept = {"SLURM_JOB_ID": "7", "SLURM_CONF": "/etc/slurm.conf", "HF_TOKEN": "x"}
    layout = ("SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_NODE", "SRUN_CPUS_PER_TASK")
    assert srun_environment(kept | dict.fromkeys(layout, "2")) == kept


@pytest.mark.parametrize(("visible", "keeps_to_node"), [("0,1", False), ("1", True), ("", True)])
def test_gpus_that_the_user_has_chosen_on_one_node_are_kept(visible, keeps_to_node):
    environ = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "SLURMD_NODENAME": "n1"}
    environ |= {"SLURM_GPUS_ON_NODE": "2", "CUDA_VISIBLE_DEVICES": visible}
    assert Allocation.find(environ).keeps_to_node is keeps_to_node


def nodes(*offers):
    return {
        f"n{index}": [
            {"platform": "cpu" if kind == "cpu" else "gpu", "kind": kind, "devices": count}
        ]
        for index, (kind, count) in enumerate(offers)
    }


@pytest.mark.parametrize(
    ("offers", "devices"),
    [
        ([("H100", 4), ("H100", 4)], 8),
        ([("H100", 4), ("H100", 3)], 6),
        ([("H100", 4), ("H100", 1)], 4),
        ([("H100", 4), ("A100", 4)], 4),
    ],
)
def test_a_job_takes_equally_many_gpus_of_one_kind_on_its_nodes(offers, devices):
    spec = parse_spec({"task": "task.py:build", "steps": 1, "batch_size": 24})
    assert fit(spec, devices_of(nodes(*offers), are_chosen=True)).devices == devices


def test_nodes_with_and_without_gpus_are_refused():
    with pytest.raises(InputError, match="n0 has gpu devices, n1 has cpu devices"):
        devices_of(nodes(("H100", 4), ("cpu", 8)), are_chosen=True)
