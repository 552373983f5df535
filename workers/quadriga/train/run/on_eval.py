"""Calls a task's `on_eval`, and turns what it returns into metrics and media."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from quadriga.train.core.arithmetic import in_job
from quadriga.train.core.binding import by_name
from quadriga.train.core.errors import MissingFieldError, TaskError, explained, last_line_of
from quadriga.train.core.keys import KeyStream, stream_key
from quadriga.train.core.media import Image, Text
from quadriga.train.core.metrics import Metric
from quadriga.train.data.read_lock import READ_LOCK
from quadriga.train.models.layout import Leaves
from quadriga.train.planning.plan import Plan, arithmetic_of
from quadriga.train.run.media_messages import media_messages
from quadriga.train.step.evaluation import Measured
from quadriga.v1 import job_pb2
from quadriga.wire import metric_names as names
from quadriga.wire.errors import suggest
from quadriga.wire.media_limits import MAX_MEDIA_PER_STEP

_PREFIX = f"{names.EVAL}/"


class Evaluation(NamedTuple):
    values: dict[str, float]
    media: tuple[job_pb2.Media, ...] = ()


def call_on_eval(plan: Plan, leaves: Leaves, step: int, found: Measured) -> Evaluation:
    """Adds to what was `found`. `leaves` become `on_eval`'s own, and may be empty."""
    on_eval = plan.task.on_eval
    assert on_eval
    # The key leaves out the step, so that samples from different steps can be compared.
    rng, model_rng = jax.random.split(stream_key(plan.spec.seed, KeyStream.ON_EVAL))
    arguments = {
        "model": plan.returned_layout.assemble(leaves, model_rng, train=False) if leaves else None,
        "step": step,
        "rng": rng,
        "metrics": _Metrics(found.values),
        "outputs": _Outputs(found.outputs),
    }
    # It may draw from the global generators or use the data set, as the reads ahead do.
    with READ_LOCK.pausing_other_threads(), in_job(arithmetic_of(plan.spec)), explained():
        returned = by_name(on_eval)(arguments)
    values, shown = _Reader(on_eval).evaluation(returned, found.values)
    return Evaluation(values, tuple(media_messages(shown, step, plan.spec)))


class _Metrics(dict[str, float]):
    """The evaluation's values as the history names them. The "eval/" may be left out."""

    def __missing__(self, name: str) -> float:
        if f"{_PREFIX}{name}" not in self:
            advice = suggest(str(name), self) if self else "The task has no evaluation data."
            raise MissingFieldError(f"metrics has no {name!r}. {advice}")
        return self[f"{_PREFIX}{name}"]


class _Outputs(dict[str, Any]):
    """The collected arrays. Those of an evaluation set are at ["set"]["name"] or ["set/name"]."""

    def __missing__(self, name: str) -> Any:
        first, _, rest = str(name).partition("/")
        if rest and isinstance(self.get(first), dict):
            return _Outputs(self[first])[rest]
        advice = "Give the task eval_data, and return Collect(...) in the loss's aux."
        raise MissingFieldError(
            f"outputs has no {name!r}. {suggest(str(name), self) if self else advice}"
        )


class _Reader:
    """Checks what `on_eval` returned, and blames its last line."""

    def __init__(self, on_eval: Callable[..., Any]) -> None:
        self._on_eval = on_eval

    def evaluation(
        self, returned: Any, metrics: dict[str, float]
    ) -> tuple[dict[str, float], dict[str, Image | Text]]:
        if not isinstance(returned, Mapping | None):
            self._refuse(f"a {type(returned).__name__}. Return a dict, such as {{'auc': 0.9}}.")
        values, media = dict(metrics), dict[str, Image | Text]()
        for name, value in self._named(returned or {}, ""):
            if name in values or name in media:
                is_number = name in values and not isinstance(value, Image | Text)
                if is_number and np.array_equal(self._number(name, value), values[name], True):
                    continue  # As from `return metrics | {...}`.
                self._refuse(f"{name!r}, which this evaluation has already. Rename it.")
            if isinstance(value, Image | Text):
                media[name] = value
            else:
                values[name] = self._number(name, value)
        if (count := len(values) - len(metrics)) > names.MAX_AUX_NAMES:
            self._refuse(f"{count:,} numbers, and may return {names.MAX_AUX_NAMES:,}.")
        if len(media) > MAX_MEDIA_PER_STEP:
            self._refuse(
                f"{len(media):,} images and texts, and may return {MAX_MEDIA_PER_STEP}. "
                "One Image can show a batch."
            )
        return values, media

    def _named(self, returned: Mapping[Any, Any], parents: str) -> Iterator[tuple[str, Any]]:
        for key, value in returned.items():
            name = _PREFIX + f"{parents}{key}".removeprefix(_PREFIX)
            if name.endswith("/") or len(name) > names.MAX_NAME_CHARS or not name.isprintable():
                self._refuse(
                    f"the name {name[:40]!r}. A name is one line of 1 to "
                    f"{names.MAX_NAME_CHARS - len(_PREFIX)} printable characters."
                )
            if isinstance(value, Mapping):
                yield from self._named(value, f"{name}/")
            elif value is not None:
                yield name, value

    def _number(self, name: str, value: Any) -> float:
        value = value.compute() if isinstance(value, Metric) else value
        if not isinstance(value, int | float) and not hasattr(value, "dtype"):
            advice = "Wrap it in Text(...)." if isinstance(value, str) else _KINDS_ADVICE
            self._refuse(f"a {type(value).__name__} as {name!r}. {advice}")
        array = np.asarray(value)
        is_real = any(jnp.issubdtype(array.dtype, k) for k in (jnp.floating, jnp.integer, bool))
        if array.size != 1 or not is_real:
            self._refuse(f"{array.dtype}{list(array.shape)} as {name!r}. {_KINDS_ADVICE}")
        return float(array.item())

    def _refuse(self, what: str) -> NoReturn:
        raise TaskError(f"{last_line_of(self._on_eval)}: on_eval returns {what}")


_KINDS_ADVICE = "Return one real number, an Image(...) or a Text(...)."
