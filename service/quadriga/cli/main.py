"""Registers the commands, and turns errors into one line and an exit status."""

import importlib
import io
import sys

import typer

from quadriga.cli.children import ChildDiedError
from quadriga.cli.connection import with_target_options
from quadriga.cli.terminal.output import EXIT_BAD_INPUT, EXIT_JOB_UNFINISHED, note
from quadriga.client import CoordinatorError, InputError

# The commands in each module of `commands`, in the order of --help.
_COMMANDS = {
    "run": "run",
    "resume": "resume",
    "fork": "fork",
    "ui": "ui",
    "jobs": "submit status wait watch logs metrics cancel delete list profile",
    "media": "media",
    "diff": "diff",
    "model": "check explain sample evaluate export",
    "tokenize": "tokenize",
    "workers": "workers drain worker",
    "coordinator": "coordinator backup",
    "access": "secure whoami tokens",
    "grants": "grants",
}
_MODULES = {name: module for module, names in _COMMANDS.items() for name in names.split()}


def make_app(first_argument: str = "") -> typer.Typer:
    """Loads only the command that is asked for, to start sooner, or else all of them."""
    app = typer.Typer(
        help="Distributed training for JAX. Start with: quadriga run job.yaml",
        callback=lambda: None,  # Without one, a single command would need no name.
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in [first_argument] if first_argument in _MODULES else _MODULES:
        module = importlib.import_module(f"quadriga.cli.commands.{_MODULES[name]}")
        command = getattr(module, "list_jobs" if name == "list" else name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(with_target_options(command))
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Results may quote the user's data, in characters that this locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        make_app(*sys.argv[1:2])(prog_name="quadriga")
    except (InputError, CoordinatorError) as error:
        note(str(error))
        sys.exit(EXIT_BAD_INPUT)
    except ChildDiedError as error:
        note(str(error))
        sys.exit(EXIT_JOB_UNFINISHED)
