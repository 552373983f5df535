"""Formats the comparison of two jobs as text."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence

import typer

from quadriga.cli.terminal.job_text import number
from quadriga.cli.terminal.output import table
from quadriga.client.diff.report import (
    CodeDiff,
    Difference,
    FileChange,
    HistoryDiff,
    JobDiff,
    JobSummary,
    Parting,
    Reading,
    Span,
    Stage,
)
from quadriga.wire.errors import listed
from quadriga.wire.metric_names import layer_of
from quadriga.wire.terminal_text import escape_controls

_STAGES: dict[Stage, str] = {
    "start": "in the evaluation before it",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "update": "in the update",
    "evaluation": "in the evaluation",
}
_COLORS = {"+": "green", "-": "red", "@": "cyan"}
_FILES, _DIFF_LINES, _LINE_CHARACTERS, _VALUE_CHARACTERS, _READINGS, _SPANS = 10, 30, 160, 48, 3, 3
# A difference that is this many times all earlier ones has not grown out of them.
_JUMP = 30
_ROUNDING = 1e-5


def describe_diff(diff: JobDiff, *, full: bool = False) -> str:
    """Returns text in which a job's own is escaped, and the only controls are colours."""
    sections = {
        "Settings": _differences(diff.settings, full),
        "Code": list(_code(diff.code, full)),
        "Versions": list(_versions(diff, full)),
        "History": list(_history(diff, full)),
    }
    lines = table(_job_row(label, diff) for label in "AB").split("\n")
    for title, body in sections.items():
        heading = typer.style(title, bold=True)
        lines += ["", heading, *(f"  {line}" for line in body or ["The same."])]
    return "\n".join(lines)


def _job_row(label: str, diff: JobDiff) -> list[str]:
    job = diff.a if label == "A" else diff.b
    value = "" if job.main_value is None else f"{_text(job.main_metric)} {number(job.main_value)}"
    name = _text(job.name)
    if origin := job.forked_from:
        parent = {diff.a.id: "A", diff.b.id: "B"}.get(origin.id, origin.id)
        name += f", a fork of {parent} at step {origin.step}"
    return [label, job.id, job.state, f"{job.step}/{job.steps or '?'}", value, name]


def _differences(differences: Sequence[Difference], full: bool) -> list[str]:
    rows = [["", "A", "B"]]
    for difference in differences:
        spans = [*difference.a, *difference.b]
        texts = _values([span.value for span in spans], full)
        cut = len(difference.a)
        sides = _spans(difference.a, texts[:cut], full), _spans(difference.b, texts[cut:], full)
        rows.append([_text(difference.key), *sides])
    return table(rows).split("\n") if differences else []


def _values(values: Sequence[object], full: bool) -> list[str]:
    """Quotes texts only if that tells them apart, and cuts long ones around where they differ."""
    quoted = ["unset" if v is None else json.dumps(v, ensure_ascii=False) for v in values]
    pairs = zip(values, quoted, strict=True)
    bare = [v if isinstance(v, str) and v.strip() == v != "" else text for v, text in pairs]
    texts = list(map(_text, bare if len(set(bare)) == len(set(quoted)) else quoted))
    if full or max(map(len, texts)) <= _VALUE_CHARACTERS:
        return texts
    columns = enumerate(zip(*texts, strict=False))
    shared = next((i for i, column in columns if len(set(column)) > 1), min(map(len, texts)))
    start = max(0, shared - _VALUE_CHARACTERS // 3)
    return [_cut("..." * bool(start) + text[start:], _VALUE_CHARACTERS) for text in texts]


def _spans(spans: Sequence[Span], texts: Sequence[str], full: bool) -> str:
    later = [f"{text} from step {span.first_step}" for span, text in zip(spans, texts, strict=True)]
    parts = [texts[0], *later[1:]]
    if len(parts) > _SPANS and not full:
        parts[_SPANS - 1 : -1] = ["..."]
    return ", ".join(parts)


def _code(code: CodeDiff, full: bool) -> Iterator[str]:
    if code.unavailable:
        yield _text(code.unavailable)
    shown = [file for file in code.files if file.was_read or full]
    for file in shown[: None if full else _FILES]:
        yield from _file(file, full)
    if rest := [] if full else shown[_FILES:]:
        yield f"And {_names(file.path for file in rest)}. See --full."
    if unread := [file.path for file in code.files if not (file.was_read or full)]:
        start = "Changed too, but" if shown else "What the tasks read is the same. Changed, but"
        yield f"{start} read by neither: {_names(unread)}."
    if bundles := code.bundles:
        for label, spans in (("A", bundles.a), ("B", bundles.b)):
            if len(spans) > 1:
                step = spans[-1].first_step
                yield f"{label} has had these files since step {step}, and others before."


def _file(file: FileChange, full: bool) -> Iterator[str]:
    notes = [file.change, file.note, None if file.was_read else "read by neither"]
    yield f"{_text(file.path)}: {', '.join(filter(None, notes))}"
    lines = file.diff or []
    for line in lines[: None if full else _DIFF_LINES]:
        text = escape_controls(line if full else _cut(line, _LINE_CHARACTERS))
        color = _COLORS.get(line[0])
        yield f"  {typer.style(text, fg=color) if color else text}"
    if not full and len(lines) > _DIFF_LINES:
        yield f"  ... and {len(lines) - _DIFF_LINES:,} more lines. See --full."


def _versions(diff: JobDiff, full: bool) -> Iterator[str]:
    versions = diff.versions
    for label, job in (("A", diff.a), ("B", diff.b)):
        if job.id in versions.not_recorded:
            why = "an older Quadriga ran it" if job.step else "it has taken no step"
            yield f"Not recorded for {label}: {why}."
    yield from _differences(versions.differences, full)
    if (versions.only_a or versions.only_b) and not versions.differences:
        yield "The same, of what both imported."
    for label, only in (("A", versions.only_a), ("B", versions.only_b)):
        if only:
            yield f"Only {label} imported {_names(only, full)}."


def _history(diff: JobDiff, full: bool) -> Iterator[str]:
    history = diff.history
    if history.unavailable:
        yield _text(history.unavailable)
    elif not history.compared_steps:
        yield "They have no step in common."
    elif history.first_beyond:
        yield from _parted(history, history.first_beyond, full)
    else:
        yield from _not_parted(history)
        for label, job in (("A", diff.a), ("B", diff.b)):
            if job.step > history.last_step:
                yield f"{label} goes on to step {job.step}."
    for label, job, only in (("A", diff.a, history.only_a), ("B", diff.b, history.only_b)):
        layers = {name: layer for name in only if (layer := layer_of(name))}
        layers = {name: layer for name, layer in layers.items() if layer not in history.layers}
        if others := [name for name in only if name not in layers]:
            yield f"Only {label} has {_names(others, full)}."
        if layers:
            yield f"Only {label} has norms of {_names(dict.fromkeys(layers.values()), full)}."
        yield from _rollbacks(label, job)


def _not_parted(history: HistoryDiff) -> Iterator[str]:
    steps = f"steps 1 to {history.last_step}"
    if missing := history.last_step - history.compared_steps:
        steps += f", but for {missing:,} that one of them lacks"
    if not (inexact := history.first_inexact):
        yield f"Identical, bit for bit, in {steps}."
        return
    yield f"Within the tolerance of {_share(history.tolerance)} in {steps}."
    yield f"{_onset(inexact)} That grows to {_share(history.largest_before)} at most."


def _parted(history: HistoryDiff, parting: Parting, full: bool) -> Iterator[str]:
    yield typer.style(f"They part at step {parting.step}, {_STAGES[parting.stage]}.", bold=True)
    in_layer = history.first_in_layer
    is_at_once = bool(in_layer and in_layer.step == parting.step)
    whole = [reading for reading in parting.readings if not reading.layer]
    of_layers = in_layer.readings if in_layer and is_at_once else []
    yield from _readings(parting, whole, of_layers, full=full)
    if in_layer:
        yield _layers_text(in_layer, history.layers)
        if not is_at_once:
            yield from _readings(in_layer, in_layer.readings, full=full)
    elif history.layers:
        yield "No layer's norms are ever beyond the tolerance."
    else:
        yield "They measure no layer in common."
    inexact = history.first_inexact or parting
    if inexact.step > 1:
        yield f"Up to step {inexact.step - 1} they are identical, bit for bit."
    if inexact.step < parting.step:
        before, tolerance = _share(history.largest_before), _share(history.tolerance)
        yield _onset(inexact)
        if _largest(parting) > _JUMP * history.largest_before:
            yield f"That stays within {before}, and then jumps past the tolerance of {tolerance}."
        else:
            yield f"That grows gradually, to {before} and then past the tolerance of {tolerance}."


def _layers_text(parting: Parting, layers: Sequence[str]) -> str:
    """Names the layer that differs most, since all layers of a step are measured at once."""
    found = list(dict.fromkeys(reading.layer or "" for reading in parting.readings))
    text = f"First layer: {_text(found[0])}, at step {parting.step}."
    if len(found) == 1:
        return text + " No other differs yet." * (len(layers) > 1)
    text += f" {len(found)} of {len(layers)} differ, this one the most."
    alike = [layer for layer in layers if layer not in found]
    return f"{text} Alike: {_names(alike)}." if alike else text


def _onset(inexact: Parting) -> str:
    size = _largest(inexact)
    cause = ", as from rounding" if size <= _ROUNDING else ""
    return f"They are inexact from step {inexact.step}, by {_share(size)}{cause}."


def _readings(parting: Parting, *groups: Sequence[Reading], full: bool) -> Iterator[str]:
    rows = [["", "A", "B", "APART"]]
    for reading in (
        reading for group in groups for reading in group[: None if full else _READINGS]
    ):
        digits = 3 + max(1, math.ceil(-math.log10(min(reading.difference, 1))))
        values = (f"{value:.{min(digits, 17)}g}" for value in (reading.a, reading.b))
        rows.append([_text(reading.name), *values, _share(reading.difference)])
    yield from table(rows, "  ").split("\n")
    if parting.previous_step < parting.step - 1 and parting.stage != "start":
        name, since = _text(parting.readings[0].name), parting.previous_step + 1
        yield f"{name} is not taken at every step, so the cause may lie as early as step {since}."


def _rollbacks(label: str, job: JobSummary) -> Iterator[str]:
    if job.rolled_back_to:
        steps = listed(list(map(str, job.rolled_back_to)))
        yield f"{label} was rolled back to step {steps}. Only the last run of each step counts."


def _largest(parting: Parting) -> float:
    return max(reading.difference for reading in parting.readings)


def _share(share: float) -> str:
    if math.isinf(share):
        return "not finite"
    return f"{100 * share:.3g}%" if share >= 1e-4 or not share else f"{share:.1e}"


def _names(names: Iterable[str], full: bool = False) -> str:
    texts = list(map(_text, names))
    return ", ".join(texts) if full else listed(texts)


def _text(text: str) -> str:
    """Keeps a job's text on one line, so that it cannot pass for a line of the report."""
    return escape_controls(text).replace("\n", "\\n").replace("\t", "\\t")


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."
