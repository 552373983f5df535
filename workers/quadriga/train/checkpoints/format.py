"""A checkpoint's manifest, which is written last and makes it whole."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any

from quadriga.train.checkpoints.parts import Checksums, DamagedCheckpointError
from quadriga.train.checkpoints.tiling import Tiling, Tilings
from quadriga.train.data.position import Position, position_after
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.stored_precision import with_own_precision, with_stored_precision
from quadriga.wire.storage import Folder

FORMAT_VERSION = 2
MANIFEST = "quadriga.json"


@dataclass(frozen=True)
class Manifest:
    step: int
    time: float
    job: dict[str, Any]
    """The job with every default resolved."""
    microbatch_size: int
    shuffle_version: int
    model_keys: dict[str, list[Any]]
    """Each model leaf's place in nested dicts. A key is text, a number or a list for a tuple."""
    metadata: dict[str, Any]
    evaluation: dict[str, float]
    """The evaluation at this step, if there was one."""
    data: dict[str, Any] = field(default_factory=dict)
    """The identity of the training data, from `continuity/data_identity.py`."""
    tilings: Tilings = field(default_factory=dict)
    checksums: Checksums = field(default_factory=dict)
    programs: dict[str, str] = field(default_factory=dict)
    """Digests of what the task computes. `fit` records them, since it has no code to compare."""
    evaluated_step: int = 0
    """The step itself, if its evaluation was completed and gave no numbers."""
    early_stopping: dict[str, Any] = field(default_factory=dict)
    """The `Patience` of `run/early_stopping.py`, if the job has one."""
    origin: dict[str, Any] = field(default_factory=dict)
    """The place in the data that the job counts from, if that is not the start of plain data."""
    streams: dict[str, Any] = field(default_factory=dict)
    """The place in each training stream, from `data/streams/places.py`."""
    init_from: str = ""
    """The checkpoint whose weights a `fit` began with. For a job, the coordinator knows it."""
    weights_fingerprint: str = ""
    """That of the task's `weights`, if the checkpoint leaves its frozen leaves to them."""
    first_model: dict[str, Any] = field(default_factory=dict)
    """For `Precomputed` data, the weights that the job started from, as a `FirstModel`."""
    copies: list[str] = field(default_factory=list)
    """The leaves that keep others' first values, which only the job itself has a use for."""

    @property
    def position(self) -> Position:
        """The place in the data after this step, which any job that goes on starts from."""
        return position_after(self.step, self.job["batch_size"], self.origin)

    @property
    def array_names(self) -> Collection[str] | None:
        """The model's leaves that are arrays, or None if the checkpoint does not hold them all."""
        return None if self.weights_fingerprint else self.tilings["model"].keys()

    def left_out(self, names: Collection[str]) -> set[str]:
        """Those of a model's arrays that the checkpoint leaves to its task's `weights`."""
        if not self.weights_fingerprint:
            return set()
        return (self.model_keys.keys() & names) - self.tilings["model"].keys()


_FIELDS = {known.name for known in fields(Manifest)}
_LATER_FIELDS = (
    "programs",
    "streams",
    "origin",
    "early_stopping",
    "evaluated_step",
    "init_from",
    "weights_fingerprint",
    "first_model",
    "copies",
)


def commit(folder: Folder, manifest: Manifest) -> None:
    body = json.loads(json.dumps(vars(manifest), default=repr))
    body["job"] = with_stored_precision(body["job"])
    if manifest.evaluation or manifest.evaluated_step != manifest.step:
        body["evaluated_step"] = 0  # It would tell nothing that `evaluation` does not.
    # Workers of an older version refuse a key that they do not know.
    for key in _LATER_FIELDS:
        if not body[key]:
            del body[key]
    content = {"format_version": FORMAT_VERSION, "manifest": body}
    folder.write(MANIFEST, json.dumps(content | {"sha256": _digest(content)}).encode())


def read_manifest(folder: Folder) -> Manifest:
    """Reads and verifies a manifest. Raises FileNotFoundError if there is none."""
    try:
        content = dict(json.loads(folder.read(MANIFEST)))
        is_intact = content.pop("sha256") == _digest(content)
    except (ValueError, KeyError, TypeError):
        is_intact = False
    if not is_intact:
        raise DamagedCheckpointError(f"{folder.url} is damaged: {MANIFEST} fails its checksum.")
    if content["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{folder.url} has format version {content['format_version']}, and this Quadriga "
            f"reads version {FORMAT_VERSION}. Upgrade it."
        )
    body: Any = {key: value for key, value in content["manifest"].items() if key in _FIELDS}
    tilings = {
        field: {name: _tiling(*listed) for name, listed in named.items()}
        for field, named in body["tilings"].items()
    }
    return Manifest(**body | {"tilings": tilings, "job": with_own_precision(body["job"])})


def _tiling(shape: list[int], dtype: str, block_shape: list[int], writers: list[int]) -> Tiling:
    return Tiling(tuple(shape), dtype, tuple(block_shape), tuple(writers))


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
