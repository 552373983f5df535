"""What Slurm has given this command, as its environment and `scontrol show job` tell it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# srun reads these as options. They describe the tasks that the user asked for, not our one a node.
_TASK_VARIABLES = re.compile(
    r"SRUN_|SLURM_(NTASKS|NPROCS|NNODES|CPUS_PER_|CPU_BIND|GPUS|GPU_BIND|GRES|TRES_|MEM_|HINT"
    r"|DISTRIBUTION|EXACT|EXCLUSIVE|LABELIO|STD\w+MODE|UNBUFFEREDIO|HOSTFILE|STEP)"
)
# Slurm numbers its own steps, such as the shell of `salloc`, from here.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Allocation:
    id: str
    """How scontrol names this job alone. The plain id of an array's last task names all tasks."""
    restarts: int = 0
    step_tasks: int = 0
    """How often `srun` has started this command. It is 0 without `srun`."""
    task: int = 0
    keeps_to_node: bool = False
    """Whether the run uses only the resources that this process has, and so needs no srun."""

    @classmethod
    def find(cls, environ: Mapping[str, str]) -> "Allocation | None":
        if not (id := environ.get("SLURM_JOB_ID")):
            return None
        if array_task := environ.get("SLURM_ARRAY_TASK_ID"):
            id = f"{environ.get('SLURM_ARRAY_JOB_ID', id)}_{array_task}"
        is_in_step = 0 <= int(environ.get("SLURM_STEP_ID") or -1) < _FIRST_SPECIAL_STEP
        step_tasks = int(environ.get("SLURM_STEP_NUM_TASKS") or 1) if is_in_step else 0
        return cls(
            id,
            restarts=int(environ.get("SLURM_RESTART_COUNT") or 0),
            step_tasks=step_tasks,
            task=int(environ.get("SLURM_PROCID") or 0) if is_in_step else 0,
            keeps_to_node=step_tasks == 1 or (is_only_node(environ) and _has_chosen_gpus(environ)),
        )


@dataclass(frozen=True)
class SlurmJob:
    """The job as Slurm's controller sees it now."""

    is_running: bool
    has_timed_out: bool = False
    is_preempted: bool = False
    can_requeue: bool = True
    restarts: int = 0
    limit_seconds: int | None = None
    used_seconds: int = 0

    @classmethod
    def parse(cls, shown: str) -> "SlurmJob":
        # The first line has the job's name, and later ones its comment. Both may hold anything.
        fields = dict(reversed(re.findall(r"(\S+?)=(\S*)", shown.partition("\n")[2])))
        state = fields.get("JobState")
        return cls(
            is_running=state in ("RUNNING", "SUSPENDED", "CONFIGURING", "RESIZING", "SIGNALING"),
            has_timed_out=state == "TIMEOUT" or fields.get("Reason") == "TimeLimit",
            is_preempted=fields.get("PreemptTime", "None") != "None",
            can_requeue=fields.get("Requeue") == "1" and fields.get("BatchFlag", "0") != "0",
            restarts=int(fields.get("Restarts", 0)),
            limit_seconds=_seconds(fields.get("TimeLimit", "")),
            used_seconds=_seconds(fields.get("RunTime", "")) or 0,
        )


def is_only_node(environ: Mapping[str, str]) -> bool:
    return environ.get("SLURM_JOB_NUM_NODES") == "1" and "SLURMD_NODENAME" in environ


def nodes_by_gpus(shown: str) -> dict[int, str]:
    """Reads `scontrol show job --details`, and returns a list of nodes for each count of GPUs."""
    groups: dict[int, list[str]] = {}
    first_component = shown.partition("\nJobId=")[0]
    for nodes, resources in re.findall(
        r"^ +Nodes=(\S+) CPU_IDs=.*GRES=(\S*)", first_component, re.M
    ):
        counts = re.findall(r"(?:^|,)gpu(?::[^:,(]+)?(?::|\(CNT:)(\d+)(?=[(),]|$)", resources)
        groups.setdefault(sum(map(int, counts)), []).append(nodes)
    return {gpus: ",".join(nodes) for gpus, nodes in groups.items()}


def srun_commands(gpus: Mapping[str, int], nodes: Sequence[str]) -> list[list[str]]:
    """Returns what starts one task on each of `nodes`, with all the job's CPUs and GPUs there.

    Left to itself, a step takes only --gpus-per-task of them, or spreads --gpus unevenly. And Slurm
    refuses a step a count for each node that not all of the job's nodes have.
    """
    if len(counts := set(gpus.values())) > 1:
        return [_srun([name], f"--gpus={gpus[name]}" if gpus[name] else None) for name in nodes]
    return [_srun(nodes, f"--gres=gpu:{count}" if count else None) for count in counts]


def srun_environment(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if not _TASK_VARIABLES.match(name)}


def _has_chosen_gpus(environ: Mapping[str, str]) -> bool:
    """Tells whether the user has narrowed CUDA_VISIBLE_DEVICES, which srun would undo."""
    if (visible := environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return False
    return len(visible.replace(",", " ").split()) < int(environ.get("SLURM_GPUS_ON_NODE") or 0)


def _srun(nodes: Sequence[str], gpus: str | None) -> list[str]:
    return [
        *("srun", "--job-name=quadriga", f"--nodelist={','.join(nodes)}"),
        *(f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", "--ntasks-per-node=1"),
        *("--whole", "--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL"),
        *("--kill-on-bad-exit=1", "--wait=0", *filter(None, [gpus])),
    ]


def _seconds(text: str) -> int | None:
    """Reads [DAYS-]HOURS:MINUTES:SECONDS. Anything else, such as UNLIMITED, is None."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", text)):
        return None
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
