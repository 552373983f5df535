import asyncio
import math
from types import SimpleNamespace

import pytest

from quadriga.coordinator.leader import SMALL_CLUSTER_SIZE, Leader
from quadriga.coordinator.utilization import MEMORY_SECONDS, Utilization

IDLE, BUSY = Utilization(0, 0), Utilization(0, 0, cores=1)


def after(utilization, seconds, cores, readings):
    for _ in range(readings):
        each = seconds / readings
        now, used = utilization.seconds + each, utilization.processor_seconds + cores * each
        utilization = utilization.at(now, used)
    return utilization


@pytest.mark.parametrize("readings", [1, 7])
def test_the_average_does_not_depend_on_how_often_it_is_read(readings):
    assert after(IDLE, MEMORY_SECONDS, 1, readings).cores == pytest.approx(1 - 1 / math.e)


def test_a_burst_is_not_busy_but_a_steady_load_is_until_it_ends():
    assert not after(IDLE, 0.2, 1, 2).is_busy
    loaded = after(IDLE, 2, 0.9, 20)
    assert loaded.is_busy
    assert not after(loaded, 0.3, 0, 3).is_busy


def leader_of(queued, utilization):
    leader = Leader(SimpleNamespace(workers={}, queue=range(queued)), *[None] * 5)
    leader._utilization = utilization
    return leader


@pytest.mark.parametrize(
    ("queued", "utilization", "waits"),
    [
        (SMALL_CLUSTER_SIZE, BUSY, False),
        (SMALL_CLUSTER_SIZE + 1, IDLE, False),
        (SMALL_CLUSTER_SIZE + 1, BUSY, True),
    ],
)
def test_work_gives_way_only_while_a_large_cluster_is_busy(queued, utilization, waits):
    async def check():
        leader = leader_of(queued, utilization)
        waiting = asyncio.create_task(leader.give_way(math.inf))
        await asyncio.sleep(0)
        assert waiting.done() != waits
        leader._utilization = IDLE
        await asyncio.wait_for(waiting, 30)

    asyncio.run(check())


def test_work_goes_on_even_if_the_coordinator_stays_busy():
    leader = leader_of(SMALL_CLUSTER_SIZE + 1, BUSY)
    assert asyncio.run(asyncio.wait_for(leader.give_way(0.01), 30)) is None
