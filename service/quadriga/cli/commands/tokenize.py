"""The `tokenize` command. The child process `quadriga.corpus` does the work."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from quadriga.cli.children import PYTHON_MODULE, Child, ChildDiedError
from quadriga.cli.options import AsJson
from quadriga.cli.terminal.output import note, show_result, table
from quadriga.cli.terminal.progress import PLAIN_INTERVAL_SECONDS
from quadriga.wire.errors import InputError

_NAMED_FILES = 5
_LAYOUTS = {
    "text": "running text",
    "documents": "documents",
    "answers": "prompts with answers",
    "chats": "chats",
}


def tokenize(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...", help="Text, JSON, Parquet or CSV: files, folders or globs."
        ),
    ],
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="DIR", help="The folder to write, for args.data.")
    ],
    tokenizer: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="char, byte, a Hugging Face name, a tokenizer.json, or the folder of a tokenizer "
            "or of shards.",
        ),
    ] = "char",
    text_field: Annotated[
        str | None, typer.Option(metavar="NAME", help="The field or column to read. Default: text.")
    ] = None,
    prompt_field: Annotated[
        str | None, typer.Option(metavar="NAME", help="Given, not learned. Default: prompt.")
    ] = None,
    completion_field: Annotated[
        str | None, typer.Option(metavar="NAME", help="The answer to learn. Default: completion.")
    ] = None,
    chat_template: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A .jinja file or a model. Default: the tokenizer's."),
    ] = None,
    eval_share: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", help="How much to hold out. Default: 0.1, up to 10 million tokens."
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Drop the shards that DIR has, and start again.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Turn text into token shards for `task: lm`. If it is stopped, run it again to go on."""
    if out.parts[:1] in (("gs:",), ("s3:",)):
        raise InputError("--out is a bucket. Write to a folder, and then copy that to the bucket.")
    request = {
        "patterns": inputs,
        "folder": str(out.expanduser()),
        "tokenizer": tokenizer,
        "fields": [text_field, prompt_field, completion_field],
        "chat_template": chat_template,
        "eval_share": eval_share,
        "overwrite": overwrite,
    }
    # In a session of its own, Ctrl-C reaches only this process, and the child exits with it.
    child = Child([*PYTHON_MODULE, "quadriga.corpus"], start_new_session=True)
    with _progress_bar() as draw:
        summary = child.call(request, draw)
    if summary is None:
        raise ChildDiedError(
            f"Tokenizing ended with status {child.returncode}. The same command goes on from there."
        )
    if passed_over := summary["passed_over"]:
        more = len(passed_over) - _NAMED_FILES
        named = ", ".join(passed_over[:_NAMED_FILES]) + (f" and {more:,} more" if more > 0 else "")
        note(f"Passed over, as not data by its name: {named}")
    show_result(summary, as_json, _summary_text)


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[int, int, int], None]]:
    """Yields a function that draws a bar on a terminal, or else prints a line now and then."""
    # Imported here because rich takes longer to load than most commands take to run.
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    shown_at = time.monotonic()

    def draw(bytes_read: int, total_bytes: int, tokens: int) -> None:
        nonlocal shown_at
        text = f"{bytes_read / 1e6:,.0f} of {total_bytes / 1e6:,.0f} MB, {tokens:,} tokens"
        bar.update(task, description=text, completed=bytes_read, total=total_bytes)
        if bar.disable and time.monotonic() - shown_at >= PLAIN_INTERVAL_SECONDS:
            shown_at = time.monotonic()
            note(text)

    bar = Progress(console=console, transient=True, disable=not console.is_interactive)
    task = bar.add_task("Preparing", total=None)
    with contextlib.nullcontext() if bar.disable else bar:
        yield draw


def _summary_text(summary: Mapping[str, Any]) -> str:
    end = summary["end_of_text"]
    blank = "with nothing to learn" if summary["layout"] == "chats" else "blank"
    left_out = {blank: summary["blank_records"], "repeated headers": summary["repeated_headers"]}
    rows = {
        "Wrote": summary["folder"],
        "Tokenizer": f"{summary['tokenizer']}, vocabulary {summary['vocabulary_size']:,}, "
        + ("no end-of-text added" if end is None else f"end-of-text {end}"),
        "Files": f"{summary['files']:,}",
        "Content": f"{summary['documents']:,} {_LAYOUTS[summary['layout']]}",
        "Left out": ", ".join(f"{count:,} {kind}" for kind, count in left_out.items() if count),
        "Tokens": f"{summary['tokens']:,}, of which {summary['eval_tokens']:,} are held out",
        "Resumed": summary["reused_tokens"] and f"after {summary['reused_tokens']:,} tokens",
    }
    return table((name, value) for name, value in rows.items() if value)
