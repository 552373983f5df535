"""Reads a `Mixture`, by asking each of its sources for its own rows of a microbatch."""

from typing import Any

import jax
import numpy as np

from quadriga.train.core.mixture import Mixture
from quadriga.train.data import ragged
from quadriga.train.data.fields import Fields, HostBatch
from quadriga.train.data.position import Mixing
from quadriga.train.data.shuffle import Indices
from quadriga.train.data.sources.base import ReadRequest, Source
from quadriga.train.data.structure import Structure

_EXAMPLES_COMPARED = 16


class MixtureSource(Source):
    """Its `Mixture` holds opened sources. An index is a row times their count, plus a source."""

    precedence = 100

    def __init__(self, data: Mixture, fields: Fields) -> None:
        super().__init__(data, fields)
        self.shares = data.shares
        self.members = {name: data.sources[name] for name in self.shares}
        members = self.members.values()
        for name in (name for name, member in self.members.items() if member.is_rollout):
            fields.refuse(f"has a Rollout as {name!r}. Mix its prompts inside one Rollout instead.")
        if all(member.size for member in members):
            self.size = sum(member.size or 0 for member in members)
        self.wants = frozenset().union(*(member.wants for member in members))
        self.runs_user_code = any(member.runs_user_code for member in members)
        self._names = list(self.members)
        self.samples: dict[str, HostBatch] = {}
        self._dtypes: dict[str, np.dtype] = {}

    @staticmethod
    def matches(data: Any) -> bool:
        return isinstance(data, Mixture)

    @property
    def fields(self) -> Structure:
        return self.members[self._names[0]].fields

    @property
    def is_in_memory(self) -> bool:
        return all(member.is_in_memory for member in self.members.values())

    def locate(self, index: int) -> tuple[str | None, int]:
        row, number = divmod(index, len(self._names))
        return self._names[number], row

    def training_indices(self, seed: int, start: int, count: int, mixing: Mixing) -> Indices:
        sources = mixing.interleaving.sources_at(start - mixing.since, count)
        consumed, rows = mixing.consumed_by(start), np.empty(count, np.int64)
        for name, places in self._places(sources).items():
            own = mixing.seed(name, seed), consumed[mixing.key(name)], len(places), Mixing()
            rows[places] = self.members[name].training_indices(*own)
        return rows * len(self._names) + sources

    def read(self, request: ReadRequest) -> HostBatch:
        if not self._dtypes:
            self._compare_sources(request)
        rows, sources = np.divmod(request.indices, len(self._names))
        consumed, by_source = request.mixing.consumed_by(request.start), self._places(sources)
        parts = []
        for name, places in by_source.items():
            start = consumed[request.mixing.key(name)]
            parts.append(self._read_from(name, request, rows[places], start))
            self._check_alike(name, parts[-1])
        order = np.argsort(np.concatenate(list(by_source.values())))
        return self._fields.narrowed(
            {
                field: column[order].astype(np.result_type(column, self._dtypes[field]), copy=False)
                for field, column in ragged.concatenate(parts).items()
            }
        )

    def _places(self, sources: Indices) -> dict[str, Indices]:
        return {self._names[n]: np.flatnonzero(sources == n) for n in np.unique(sources)}

    def _read_from(self, name: str, request: ReadRequest, rows: Indices, start: int) -> HostBatch:
        """Each source has random draws of its own, which go by its own place."""
        member, mixing, arguments = self.members[name], request.mixing, request.arguments
        if "rng" in member.wants:
            rng = jax.random.fold_in(arguments["rng"], mixing.salt(name))
            arguments = {**arguments, "rng": rng}
        seed = mixing.seed(name, request.seed)
        return member.read(ReadRequest(rows, seed, request.random_stream, start, arguments))

    def _compare_sources(self, request: ReadRequest) -> None:
        """Reads a little of each source, since a rare one might first be due days into the job."""
        for name, member in self.members.items():
            rows = member.training_indices(request.seed, 0, _EXAMPLES_COMPARED, Mixing())
            self.samples[name] = self._read_from(name, request, rows, 0)
            self._check_alike(name, self.samples[name])
        dtypes = {}
        for field in self.samples[self._names[0]]:
            found = {name: sample[field].dtype for name, sample in self.samples.items()}
            whole = [name for name, dtype in found.items() if dtype.kind in "biu"]
            for other in (name for name in found if whole and name not in whole):
                self._fields.refuse(
                    f"has {found[whole[0]]} in the field {field!r} of {whole[0]!r}, but "
                    f"{found[other]} in that of {other!r}. Convert one with .astype()."
                )
            dtypes[field] = np.result_type(*found.values())
        self._dtypes = dtypes

    def _check_alike(self, name: str, batch: HostBatch) -> None:
        first = self._names[0]
        expected, found = _shapes(self.samples[first]), _shapes(batch)
        if expected.keys() != found.keys():
            self._fields.refuse(
                f"has the fields {', '.join(expected)} in {first!r}, but {', '.join(found)} in "
                f"{name!r}. Give all sources the same fields."
            )
        for field, shape in expected.items():
            if None not in (shape, found[field]) and shape != found[field]:
                self._fields.refuse(
                    f"has examples of shape {shape} in the field {field!r} of {first!r}, but "
                    f"{found[field]} in that of {name!r}. Give them one shape, or set "
                    "Task(lengths=...) if they differ only in length."
                )


def _shapes(batch: HostBatch) -> dict[str, str | None]:
    """Describes one example of each field. It is None if all are empty, which fits any shape."""
    lengths = ragged.lengths_in(batch)

    def describe(name: str) -> str | None:
        axes = list(map(str, batch[name].shape[1:]))
        if name not in lengths:
            return f"[{', '.join(axes)}]"
        return f"[{', '.join(['length', *axes[1:]])}]" if lengths[name].any() else None

    return {name: describe(name) for name in batch if name not in map(ragged.lengths_name, lengths)}
