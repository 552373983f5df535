"""Registers the commands, and turns errors into one line and an exit status."""

import sys

import typer

from quadriga.cli.children import ChildDiedError
from quadriga.cli.commands import jobs, model, run, tokens, workers
from quadriga.cli.commands.coordinator import backup, coordinator
from quadriga.cli.commands.profile import profile
from quadriga.cli.commands.secure import secure
from quadriga.cli.commands.tokenize import tokenize
from quadriga.cli.commands.worker import worker
from quadriga.cli.credentials import with_credentials
from quadriga.cli.terminal.output import EXIT_BAD_INPUT, EXIT_JOB_UNFINISHED, note
from quadriga.client import CoordinatorError, InputError

app = typer.Typer(
    help="Distributed training for JAX. Start with: quadriga run job.yaml",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(model.check)
app.command()(with_credentials(jobs.submit))
app.command()(with_credentials(jobs.status))
app.command()(with_credentials(jobs.wait))
app.command()(with_credentials(jobs.watch))
app.command()(with_credentials(jobs.logs))
app.command()(with_credentials(jobs.metrics))
app.command()(with_credentials(jobs.cancel))
app.command()(with_credentials(run.resume))
app.command()(with_credentials(jobs.delete))
app.command("list")(with_credentials(jobs.list_jobs))
app.command()(with_credentials(model.explain))
app.command()(with_credentials(profile))
app.command()(model.sample)
app.command()(model.evaluate)
app.command()(model.export)
app.command()(tokenize)
app.command()(with_credentials(workers.workers))
app.command()(with_credentials(workers.drain))
app.command()(coordinator)
app.command()(backup)
app.command()(worker)
app.command()(secure)
app.add_typer(tokens.app, name="tokens")
app.command()(with_credentials(tokens.whoami))


def main() -> None:
    try:
        app(prog_name="quadriga")
    except (InputError, CoordinatorError) as error:
        note(str(error))
        sys.exit(EXIT_BAD_INPUT)
    except ChildDiedError as error:
        note(str(error))
        sys.exit(EXIT_JOB_UNFINISHED)
