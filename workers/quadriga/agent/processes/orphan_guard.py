"""A small process that outlives its agent just long enough to kill the agent's trainers.

The agent writes the trainers' process groups to the guard's standard input, a line for each
change. However the agent ends, the kernel closes that pipe.
"""

import sys

from quadriga.agent.processes.descendants import kill_descendants


def main(mark_prefix: str, started_after: str) -> None:
    group_ids: list[int] = []
    for line in sys.stdin:
        group_ids = [int(word) for word in line.split()]
    kill_descendants(group_ids, mark_prefix, float(started_after))


if __name__ == "__main__":
    main(*sys.argv[1:])
