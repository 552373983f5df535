"""Finds devices for a demand without looking at every worker.

Workers that can form a gang are a pool, and a pool sorts them by how many devices they have to
offer. Whether a demand fits then depends on a few counts, however large the cluster is.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from quadriga.coordinator.model.demand import Demand, Trait
from quadriga.coordinator.model.entities import Job, Rank, Worker, WorkerKind
from quadriga.coordinator.model.tpu_runs import longest_run
from quadriga.coordinator.scheduler.plan import Allocation


class WorkerIndex:
    """A set of workers, looked up by their traits."""

    def __init__(self, workers: Iterable[Worker]) -> None:
        self.workers = {worker.id: worker for worker in workers}
        # For each worker, the sets of traits that have been looked up and that it matches.
        self.matched: defaultdict[str, tuple[frozenset[Trait], ...]] = defaultdict(tuple)
        self._matches: dict[frozenset[Trait], dict[WorkerKind, list[str]]] = {}

    def matching(self, traits: frozenset[Trait]) -> dict[WorkerKind, list[str]]:
        """Returns the ids of the workers that have all of `traits`, by kind."""
        if traits not in self._matches:
            rarest = min((self._by_trait[trait] for trait in traits), key=len, default=None)
            kinds = self._matches[traits] = defaultdict(list)
            for worker in self.workers.values() if rarest is None else rarest:
                if traits <= worker.traits:
                    kinds[worker.kind].append(worker.id)
                    self.matched[worker.id] += (traits,)
        return self._matches[traits]

    @cached_property
    def _by_trait(self) -> defaultdict[Trait, list[Worker]]:
        by_trait = defaultdict(list)
        for worker in self.workers.values():
            for trait in worker.traits:
                by_trait[trait].append(worker)
        return by_trait


class GangShape(NamedTuple):
    """A number of hosts and devices that meets a demand. The one that sorts first is the best."""

    rounds: int
    is_gang: bool
    device_count: int
    host_count: int

    @property
    def devices_each(self) -> int:
        return self.device_count // self.host_count


class WorkerPool:
    def __init__(self, kind: WorkerKind, devices_per_host: int) -> None:
        self.kind = kind
        # Only a TPU slice uses this. Its hosts are all alike.
        self._devices_per_host = devices_per_host
        # Worker ids by the devices that they offer. The inner dicts are ordered sets.
        self.offering: defaultdict[int, dict[str, None]] = defaultdict(dict)

    def with_at_least(self, devices: int) -> Iterator[str]:
        """Yields worker ids, the tightest fit first, to keep whole workers free for large jobs."""
        for count in sorted(self.offering):
            if count >= devices:
                yield from self.offering[count]

    def shapes(self, demand: Demand) -> Iterator[GangShape]:
        if self.kind.slice_id:
            hosts = self.kind.slice_hosts
            devices = hosts * self._devices_per_host
            is_whole = len(self.offering.get(self._devices_per_host, ())) == hosts
            if is_whole and demand.fewest <= devices <= demand.most and not devices % demand.tensor:
                yield GangShape(demand.rounds(devices), hosts > 1, devices, hosts)
            return
        able, is_tpu = 0, self.kind.platform == "tpu"
        for each in range(max(self.offering, default=0), 0, -1):
            able += len(self.offering.get(each, ()))
            if is_tpu and each.bit_count() > 1:
                continue
            # TPU hosts have no interconnect outside a slice.
            hosts = min(1 if is_tpu else able, demand.most // each)
            at_a_time = demand.tensor // math.gcd(demand.tensor, each)
            hosts -= hosts % at_a_time
            if hosts * each >= demand.fewest:
                rounds = demand.rounds(hosts * each)
                hosts = -(-demand.enough_for(rounds) // (each * at_a_time)) * at_a_time
                yield GangShape(rounds, hosts > 1, hosts * each, hosts)


class DeviceOffers:
    """Counts the devices that each worker offers: all its own, those free, or those free soon."""

    def __init__(self, index: WorkerIndex, by_worker: dict[str, int]) -> None:
        self._index = index
        self.by_worker = by_worker
        self.total = sum(devices for devices in by_worker.values() if devices > 0)
        self._pools: dict[frozenset[Trait], dict[WorkerKind, WorkerPool]] = {}
        # On TPU hosts, the busy devices that count as free here.
        self._released: dict[str, frozenset[int]] = {}

    def copy(self) -> "DeviceOffers":
        offers = DeviceOffers(self._index, dict(self.by_worker))
        offers._released = dict(self._released)
        return offers

    def add(self, worker_id: str, devices: int) -> None:
        """Adds devices, or takes them if negative. A worker outside the index is ignored."""
        if devices == 0 or worker_id not in self.by_worker:
            return
        before = self.by_worker[worker_id]
        after = self.by_worker[worker_id] = before + devices
        self.total += max(0, after) - max(0, before)
        for traits in self._index.matched.get(worker_id, ()):
            if traits not in self._pools:
                continue
            pool = self._pools[traits][self._index.workers[worker_id].kind]
            if before > 0:
                del pool.offering[before][worker_id]
                if not pool.offering[before]:
                    del pool.offering[before]
            if after > 0:
                pool.offering[after][worker_id] = None

    def take(self, allocation: Allocation) -> None:
        for worker_id in allocation.worker_ids:
            self.add(worker_id, -allocation.devices_each)

    def gain(self, worker_id: str, devices: Collection[int]) -> int:
        """How much more a worker offers with these busy devices than without them."""
        worker = self._index.workers.get(worker_id)
        if not (worker and worker.is_tpu):
            return len(devices)
        free = self._released.get(worker_id, frozenset()).union(worker.free_devices())
        most = longest_run(free.union(devices), worker.device_count)
        return most - longest_run(free.difference(devices), worker.device_count)

    def release(self, job: Job) -> None:
        for rank in job.attempt.ranks:
            self.add(rank.worker_id, self.gain(rank.worker_id, rank.devices))
            self._note_released(rank, frozenset.union)

    def occupy(self, job: Job) -> None:
        for rank in job.attempt.ranks:
            self.add(rank.worker_id, -self.gain(rank.worker_id, rank.devices))
            self._note_released(rank, frozenset.difference)

    def _note_released(self, rank: Rank, change: Callable[..., frozenset[int]]) -> None:
        if (worker := self._index.workers.get(rank.worker_id)) and worker.is_tpu:
            before = self._released.get(worker.id, frozenset())
            self._released[worker.id] = change(before, rank.devices)

    def can_meet(self, demand: Demand) -> bool:
        return any(next(pool.shapes(demand), None) for pool in self.pools(demand.traits).values())

    def best_shape(self, demand: Demand) -> tuple[GangShape, WorkerPool] | None:
        if self.total < demand.fewest:
            return None
        options = (
            (shape, pool)
            for pool in self.pools(demand.traits).values()
            if pool.offering
            for shape in pool.shapes(demand)
        )
        return min(options, key=lambda option: option[0], default=None)

    def fit(self, demand: Demand) -> Allocation | None:
        if not (best := self.best_shape(demand)):
            return None
        shape, pool = best
        worker_ids = list(islice(pool.with_at_least(shape.devices_each), shape.host_count))
        if pool.kind.slice_id:
            worker_ids.sort(key=lambda id_: self._index.workers[id_].info.slice.host_index)
        return Allocation(worker_ids, shape.devices_each)

    def fit_avoiding(self, demand: Demand, worker_ids: Iterable[str]) -> Allocation | None:
        """Fits the demand, and uses these workers only if it cannot be met without them."""
        if self.total < demand.fewest:
            return None
        hidden = {id_: self.by_worker.get(id_, 0) for id_ in worker_ids}
        for worker_id, devices in hidden.items():
            self.add(worker_id, -devices)
        allocation = self.fit(demand)
        for worker_id, devices in hidden.items():
            self.add(worker_id, devices)
        return self.fit(demand) if hidden and not allocation else allocation

    def pools(self, traits: frozenset[Trait]) -> dict[WorkerKind, WorkerPool]:
        if traits not in self._pools:
            pools = self._pools[traits] = {}
            for kind, worker_ids in self._index.matching(traits).items():
                devices_per_host = self._index.workers[worker_ids[0]].device_count
                pool = pools[kind] = WorkerPool(kind, devices_per_host)
                for worker_id in worker_ids:
                    if (devices := self.by_worker[worker_id]) > 0:
                        pool.offering[devices][worker_id] = None
        return self._pools[traits]
