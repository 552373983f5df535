"""Formats the results of `check`, `explain`, `evaluate` and `export` as text."""

import itertools
import math
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from quadriga.cli.terminal.job_text import count, number
from quadriga.cli.terminal.output import table
from quadriga.wire import metric_names

Report = Mapping[str, Any]

_MOST_PARAMETERS = 200
_MOST_EXAMPLES = 10
_MOST_PREVIEWED_CHARACTERS = 2000


def check_report(report: Report) -> str:
    leaves, memory = report["parameters"], report["bytes_per_device"]
    trained = sum(math.prod(leaf["shape"]) for leaf in leaves if leaf["trained"])
    others = sum(math.prod(leaf["shape"]) for leaf in leaves) - trained
    sizes = [(use, _size(size)) for use, size in {**memory, "total": sum(memory.values())}.items()]
    sections = [
        _parameter_table(leaves, report.get("from_init")) + _more(leaves, _MOST_PARAMETERS),
        f"{trained:,} numbers are trained and {others:,} are not. "
        f"{count(report['devices'], 'device')}, microbatches of {report['microbatch_size']}.",
        _data_report(report),
        *_padding(report.get("padding")),
        *_preview(report["preview"]),
        "Memory per device (activations before fusion, so on the high side):\n"
        + table(sizes, "  "),
    ]
    if figures := report.get("xla_bytes_per_device"):
        sections.append(
            f"XLA's own figure, compiled for {report['compiled_for']}: {_size(figures['total'])} a "
            f"device, of which {_size(figures['arguments'])} are the state and the batch."
        )
    metrics = ", ".join(_folded(report["metrics"]))
    sections.append(textwrap.fill(f"Metrics: {metrics}", 100, subsequent_indent="  "))
    sections += [f"Warning: {warning}" for warning in report["warnings"]]
    return "\n\n".join(sections)


def _data_report(report: Report) -> str:
    passes = f", which are {report['epochs']:,.4g} epochs of the data" if report["epochs"] else ""
    rows = [
        (
            source["name"],
            f"{100 * source['share']:.4g}%",
            f"{source['examples']:,}" if source["examples"] else "-",
            f"{source['taken']:,}",
            f"{source['epochs']:,.4g}" if source["examples"] else "-",
        )
        for source in report["sources"]
    ]
    sources = rows and table([("SOURCE", "SHARE", "EXAMPLES", "TAKEN", "EPOCHS"), *rows], "  ")
    return "\n".join(filter(None, [f"Steps: {report['steps']:,}{passes}.", sources or ""]))


def _padding(padding: Report | None) -> Iterator[str]:
    if padding:
        fields, lengths = (", ".join(map(str, padding[key])) for key in ("fields", "lengths"))
        held_out = "".join(f" {label}: {own}." for label, own in padding["evaluation"].items())
        yield (
            f"Padded fields: {fields}. Lengths: {lengths}.{held_out} "
            "The memory below is that of the longest."
        )


def _preview(parts: Sequence[Report]) -> Iterator[str]:
    if parts:
        texts = [(_abridged(part["text"]), part["learned"]) for part in parts]
        marked = "".join(f"[[{text}]]" if learned else text for text, learned in texts)
        legend = ", with what is learned in [[ ]]" if any(learned for _, learned in texts) else ""
        yield f"One record{legend}:\n{textwrap.indent(marked.rstrip(), '  ')}"


def _abridged(text: str) -> str:
    half, hidden = _MOST_PREVIEWED_CHARACTERS // 2, len(text) - _MOST_PREVIEWED_CHARACTERS
    return f"{text[:half]} ({hidden:,} more characters) {text[-half:]}" if hidden > half else text


def _parameter_table(leaves: Sequence[Report], from_init: Sequence[str] | None) -> str:
    """Lists the parameters, with a further column for each feature that sets some apart."""
    columns: dict[str, Callable[[Report], str]] = {
        "PARAMETER": lambda leaf: leaf["name"],
        "SHAPE": lambda leaf: f"{leaf['dtype']}{leaf['shape']}",
        "ROLE": lambda leaf: leaf["role"],
    }
    if from_init is not None:
        columns["STARTS FROM"] = lambda leaf: "init" if leaf["name"] in from_init else "weights"
    if any(leaf["optimizer"] for leaf in leaves):
        columns["OPTIMIZER"] = lambda leaf: leaf["optimizer"] or ""
    if any(leaf["decays"] for leaf in leaves):
        columns["DECAYS"] = lambda leaf: "yes" if leaf["decays"] else "no"
    if any(leaf["muon"] for leaf in leaves):
        columns["MUON"] = _muon
    columns["SHARDING"] = lambda leaf: leaf["sharding"]
    rows = [tuple(cell(leaf) for cell in columns.values()) for leaf in leaves[:_MOST_PARAMETERS]]
    return table([tuple(columns), *rows])


def _muon(leaf: Report) -> str:
    if not (muon := leaf["muon"]):
        return "no"
    stack = f"{muon['matrices']} of " if muon["matrices"] > 1 else ""
    return f"{stack}{muon['inputs']} -> {muon['outputs']}"


def eager_report(report: Report) -> str:
    values = [(name, number(value)) for name, value in report["values"].items()]
    examples = count(report["microbatch_size"], "example")
    return f"One microbatch of {examples}, unjitted:\n{table(values, '  ')}"


def explain_report(report: Report) -> str:
    start = report["replayed_from"]
    origin = f"the checkpoint of step {start}" if start else "the start"
    lines = [
        f"Step {report['step']}, replayed from {origin}: loss {number(report['loss'])}, gradient "
        f"norm {number(report['grad_norm'])}, {'skipped' if report['skipped'] else 'applied'}.",
        *_mismatch(report["loss"], report["recorded_loss"]),
        *_examples(report),
        *_layer(report),
    ]
    return "\n".join(lines)


def evaluate_report(report: Report) -> str:
    return (
        f"Loss {report['loss']:.4f}, perplexity {report['perplexity']:.3f}, on "
        f"{report['tokens']:,} tokens in a context of {report['context']:,}"
        f"{', with the averaged weights' if report['ema'] else ''}."
    )


def export_report(report: Report, dtype: str) -> str:
    size = f"{report['bytes'] / 1e6:,.1f} MB"
    return f"Wrote a {report['architecture']} in {dtype} to {report['folder']} ({size})."


def _mismatch(loss: float, recorded: float | None) -> Iterator[str]:
    if recorded is None or not (math.isfinite(loss) or math.isfinite(recorded)):
        return
    if not math.isclose(loss, recorded, rel_tol=0.02, abs_tol=1e-6):
        yield (
            f"The job itself had a loss of {number(recorded)}. Its data or devices differ from "
            "these, or it uses randomness other than `rng`, so what follows may not apply."
        )


def _examples(report: Report) -> Iterator[str]:
    examples, median = report["examples"], report["median_grad_norm"]
    if not examples and math.isfinite(median):
        yield f"None of its {report['batch_size']} examples stands out from the others."
    elif not examples:
        yield "Every example is non-finite, so look at the model or at earlier steps, not the data."
    else:
        yield (
            f"Responsible: {len(examples)} of its {report['batch_size']} examples. "
            f"The median example's gradient norm is {number(median)}."
        )
        rows = [("EXAMPLE", "LOSS", "GRADIENT NORM", "NON-FINITE FIELDS")]
        for example in examples[:_MOST_EXAMPLES]:
            loss, norm = number(example["loss"]), number(example["grad_norm"])
            name = f"{example['source'] or ''} {example['index']}".lstrip()
            rows.append((name, loss, norm, " ".join(example["non_finite_fields"])))
        yield table(rows, "  ") + _more(examples, _MOST_EXAMPLES)


def _layer(report: Report) -> Iterator[str]:
    if report["field"]:
        yield f"It enters through the field {report['field']}."
    if report["operation"]:
        yield f"It arises in the operation {report['operation']}."
    if report["layer"]:
        yield f"First layer: {report['layer']}, in the {report['pass']} pass."


def _folded(names: Sequence[str]) -> Iterator[str]:
    """Folds each long run of per-layer metric names into one entry."""
    for family, group in itertools.groupby(
        names, key=lambda name: name.rpartition("/")[0] and name.partition("/")[0]
    ):
        members = list(group)
        is_per_layer = family in metric_names.FAMILIES - {metric_names.EVAL}
        if is_per_layer and len(members) > 4:
            yield f"{family}/<{len(members)} layers>"
        else:
            yield from members


def _size(size_bytes: int) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{size_bytes / 1024**power:.4g} {units[power]}"


def _more(items: Sequence[Any], shown: int) -> str:
    return f"\n... and {len(items) - shown} more; --json lists all." if len(items) > shown else ""
