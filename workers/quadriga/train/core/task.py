"""What a researcher hands to Quadriga. docs/researcher/tasks.md is the full contract."""

import copy
import dataclasses
import numbers
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np
import optax
from flax import linen, nnx

from quadriga.train.core.binding import parameter_names, signature_of, unfilled
from quadriga.train.core.errors import TaskError, place
from quadriga.train.core.mixture import Mixture
from quadriga.wire.errors import suggest

MOST_LENGTHS = 64
ON_EVAL_NAMES = ("model", "step", "outputs", "metrics", "rng")
_COPIERS = (dataclasses.__file__, copy.__file__)
"""The files of `replace`, which makes a Task on its caller's behalf."""


class Records(Protocol):
    """A data set with random access, as Grain, Hugging Face and PyTorch have."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


Data = Mixture | Mapping[str, Any] | Records | Iterable[Any] | Callable[..., Any]
Optimizer: TypeAlias = optax.GradientTransformation


@dataclass(frozen=True)
class Task:
    """A model, a loss and data.

    Attributes:
        init: Maps a random key to an NNX module, Linen variables or any other pytree.
        loss: Takes by name `batch`, any of its fields, `rng`, `train` and `step`; the one
            parameter left over receives the model. Returns a loss, `(loss, aux)` or
            `(loss, aux, new_state)`.
        train_data: Arrays in a dict or tuple, a data set or a stream of examples, or a function
            that takes by name `step`, `indices`, `rng` and `model`, and returns one microbatch.
        eval_data: The same, for evaluation.
        eval_size: How many examples to evaluate. A function or an endless stream needs it.
        optimizer: Any Optax transformation, in place of the job's. Or several, by globs as in
            `freeze`; a parameter goes to the first that matches it.
        after_update: Maps `(model, step)` to the model, after each update.
        axis_name: The axis of the loss's own collectives. Default: the one that it names.
        read_threads: The most batches that a slow source reads at once.
        tokens_per_example: Turns throughput into tokens per second.
        metadata: JSON values that every checkpoint records.
        weights: Gives some or all of the model's leaves, by name or nested, in place of the values
            from `init`. It is called at a fresh start, and a host reads only its own blocks.
        data_fingerprint: A text that changes when the data does. Checkpoints record it.
        flops_per_example: The FLOPs of the forward and backward pass, for MFU. Default: counted.
        data_change: Takes the `data_fingerprint` and `metadata` that a checkpoint recorded, and
            says how the data differs from then, or "" if it does not. Default: compare the texts.
        check_metadata: Takes the `metadata` of a checkpoint that the job is about to resume or
            start from, and raises if its weights mean something else to this task.
        resumed_as: Takes the `metadata` of the checkpoint that the job resumes, and gives another
            task to go on with, or None for this one.
        eval_sets: Further evaluation data by name. The set "a" reports `eval/a/loss` and so on.
        on_eval: Runs on the first host after each evaluation. Takes by name `model`, `step`,
            `outputs`, `metrics` and `rng`, and returns a dict of numbers, `Image`s and `Text`s.
        lengths: Ragged fields are padded to the smallest of these that fits the step, and each
            gets a mask, `NAME_mask`.
        freeze: Globs of the leaves that are never trained, beside those of the job's `freeze`.
        weights_fingerprint: A text that changes when `weights` do. With it, checkpoints leave out
            the leaves in `freeze`: a resume takes them from `weights`, if the text is the same.
        weights_dtype: The type that a built-in task's `weights` gives, which `check` does not open.
            Its model casts each weight where it is used, so frozen ones are handed out in this.
        copies: Frozen leaves, each with the leaf that it starts as, if `weights` or `init_from`
            give that one. They keep the model that a job began with, and `init_from` skips them.
        eval_at_start: Evaluates before the first step too, and reports it as `eval/initial/...`.
        preview: Gives one training example for `quadriga check` to print, as a list of texts, each
            paired with whether it is learned.
    """

    init: Callable[[jax.Array], Any]
    loss: Callable[..., Any]
    train_data: Data
    eval_data: Data | None = None
    eval_size: int | None = None
    optimizer: Optimizer | Mapping[str, Optimizer] | None = None
    after_update: Callable[[Any, jax.Array], Any] | None = None
    axis_name: str | None = None
    read_threads: int = 8
    tokens_per_example: int | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    weights: Callable[[], Any] | None = None
    data_fingerprint: str | None = None
    flops_per_example: float | None = None
    data_change: Callable[[str, Mapping[str, Any]], str] | None = None
    check_metadata: Callable[[Mapping[str, Any]], None] | None = None
    resumed_as: Callable[[Mapping[str, Any]], "Task | None"] | None = None
    eval_sets: Mapping[str, Data] | None = None
    on_eval: Callable[..., Mapping[str, Any] | None] | None = None
    lengths: Sequence[int] | None = None
    freeze: Sequence[str] = ()
    weights_fingerprint: str | None = None
    weights_dtype: Any = None
    copies: Mapping[str, str] = field(default_factory=dict)
    eval_at_start: bool = False
    preview: Callable[[], Sequence[tuple[str, bool]]] | None = None
    defined_at: str = field(default="", init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Errors about the data have no line of their own, so they name this one.
        callers = reversed(traceback.extract_stack(limit=6)[:-2])
        caller = next(frame for frame in callers if frame.filename not in _COPIERS)
        object.__setattr__(self, "defined_at", place(caller.filename, caller.lineno))
        if isinstance(self.lengths, np.ndarray | jax.Array):
            object.__setattr__(self, "lengths", self.lengths.tolist())
        if mistake := self._mistake():
            raise TaskError(f"{self.defined_at}: {mistake}")

    @property
    def evaluates(self) -> bool:
        return bool(self.all_eval_sets) or self.on_eval is not None

    @property
    def all_eval_sets(self) -> dict[str, Data]:
        """`eval_sets`, after `eval_data` as the set whose name is empty."""
        return {
            **({} if self.eval_data is None else {"": self.eval_data}),
            **(self.eval_sets or {}),
        }

    def on_eval_takes(self, name: str) -> bool:
        return self.on_eval is not None and name in parameter_names(self.on_eval)

    def data_at(self, label: str) -> Any:
        """The data that errors call `label`: "train_data", or what `eval_label` gives."""
        sets = {eval_label(name): data for name, data in self.all_eval_sets.items()}
        return self.train_data if label == "train_data" else sets[label]

    def _mistake(self) -> str | None:
        """Describes a mistake that would otherwise surface far from the user's own lines."""
        if isinstance(self.init, nnx.Module | linen.Module) or not _takes(self.init, 1):
            return (
                "init must be a function of one random key that makes the model, such as "
                "lambda rng: Net(rngs=nnx.Rngs(rng)), lambda rng: net.init(rng, example) or "
                "lambda key: Net(key=key)."
            )
        if not callable(self.loss):
            return f"loss is a {type(self.loss).__name__}. Pass the function, without calling it."
        if self.lengths is not None and not _are_lengths(self.lengths):
            return (
                f"lengths must be 1 to {MOST_LENGTHS} whole numbers above 0, such as "
                "(64, 128, 256). The step is compiled for each."
            )
        if not isinstance(self.freeze, list | tuple) or set(map(type, self.freeze)) - {str}:
            return 'freeze must be a list of globs, such as ["encoder", "*/bias"].'
        if not isinstance(self.copies, Mapping):
            return 'copies must be a dict of leaves\' names, such as {"teacher/w": "student/w"}.'
        if not isinstance(self.eval_sets, Mapping | None):
            return 'eval_sets must be a dict of data by name, such as {"news": ..., "code": ...}.'
        for name in self.eval_sets or ():
            if not (isinstance(name, str) and name and name.isprintable()) or "/" in name:
                return f"eval_sets has the name {name!r}. Use one line of text without a slash."
        if self.on_eval is not None and not callable(self.on_eval):
            return "on_eval must be a function. Pass it without calling it."
        for name in unfilled(self.on_eval, ON_EVAL_NAMES) if self.on_eval else ():
            return (
                f"on_eval has a parameter {name!r} that Quadriga cannot fill. "
                f"{suggest(name, ON_EVAL_NAMES)}"
            )
        if self.after_update is not None and not _takes(self.after_update, 2):
            return "after_update must be a function of (model, step) that returns the model."
        if self.optimizer is not None and not _is_optimizer(self.optimizer):
            return (
                "optimizer must be an Optax transformation, such as optax.adam(1e-3), or a dict "
                "of them by globs, such as {'head': optax.adam(1e-3), '*': optax.sgd(1e-4)}."
            )
        if self.weights is not None and not _takes(self.weights, 0):
            return "weights must be a function that returns the arrays, such as lambda: arrays."
        if self.preview is not None and not _takes(self.preview, 0):
            return "preview must be a function, such as lambda: [('Q: ', False), ('A', True)]."
        if self.weights_fingerprint and not self.weights:
            return "weights_fingerprint needs `weights` that give the leaves in `freeze`."
        if self.weights_fingerprint and self.after_update:
            return "after_update may change frozen leaves, so remove weights_fingerprint."
        return None


def _is_optimizer(given: Any) -> bool:
    by_glob = given if isinstance(given, Mapping) else {"*": given}
    return bool(by_glob) and all(type(g) is str and hasattr(o, "init") for g, o in by_glob.items())


def eval_label(name: str) -> str:
    """How the Task's author wrote the evaluation set of this name."""
    return f"eval_sets[{name!r}]" if name else "eval_data"


def _are_lengths(lengths: Any) -> bool:
    if not isinstance(lengths, Sequence) or not 1 <= len(lengths) <= MOST_LENGTHS:
        return False
    return all(isinstance(length, numbers.Integral) and int(length) > 0 for length in lengths)


def _takes(function: Any, arguments: int) -> bool:
    try:
        signature_of(function, follow_wrapped=False).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:  # It has no signature to go by.
        pass
    return True
