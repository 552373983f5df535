"""Registers the commands, and turns errors into one line and an exit status."""

import sys

import typer

from quadriga.cli.calling import calling
from quadriga.cli.commands import jobs, model, run, tokens, workers
from quadriga.cli.commands.coordinator import backup, coordinator
from quadriga.cli.commands.profile import profile
from quadriga.cli.commands.secure import secure
from quadriga.cli.commands.tokenize import tokenize
from quadriga.cli.commands.worker import worker
from quadriga.cli.local.children import ChildDiedError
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
app.command()(calling(jobs.submit))
app.command()(calling(jobs.status))
app.command()(calling(jobs.wait))
app.command()(calling(jobs.watch))
app.command()(calling(jobs.logs))
app.command()(calling(jobs.metrics))
app.command()(calling(jobs.cancel))
app.command()(calling(run.resume))
app.command()(calling(jobs.delete))
app.command("list")(calling(jobs.list_jobs))
app.command()(calling(model.explain))
app.command()(calling(profile))
app.command()(model.sample)
app.command()(model.evaluate)
app.command()(model.export)
app.command()(tokenize)
app.command()(calling(workers.workers))
app.command()(calling(workers.drain))
app.command()(coordinator)
app.command()(backup)
app.command()(worker)
app.command()(secure)
app.add_typer(tokens.app, name="tokens")
app.command()(calling(tokens.whoami))


def main() -> None:
    try:
        app(prog_name="quadriga")
    except (InputError, CoordinatorError) as error:
        note(str(error))
        sys.exit(EXIT_BAD_INPUT)
    except ChildDiedError as error:
        note(str(error))
        sys.exit(EXIT_JOB_UNFINISHED)
