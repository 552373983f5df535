"""Writes the file that --history names: every step's metrics, as JSON lines."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from quadriga.cli.terminal.output import to_json
from quadriga.client import Client, CoordinatorError, Job, Sweep
from quadriga.wire.errors import InputError


def check_writable(history: Path | None) -> None:
    """Raises InputError for a file that cannot be written, before any time goes into training."""
    if history:
        with _explaining_write_errors(history):
            history.parent.mkdir(parents=True, exist_ok=True)
            history.open("a").close()


def write_history(job: Job, history: Path | None) -> None:
    if history:
        with _explaining_write_errors(history):
            write_atomically(history, (f"{to_json(row)}\n" for row in job.iter_metrics()))


def write_sweep_history(client: Client, sweep: Sweep, history: Path | None) -> None:
    """Writes one trial after the other. Each line says which `trial` and `job` it is of."""
    if history:
        trials = sorted((job.trial.number, job.id) for job in sweep.status().trials if job.trial)
        rows = (
            {"trial": number, "job": id} | row
            for number, id in trials
            for row in client.job(id).iter_metrics()
        )
        with _explaining_write_errors(history):
            write_atomically(history, (f"{to_json(row)}\n" for row in rows))


def write_atomically(path: Path, lines: Iterable[str]) -> None:
    """Leaves the file as it was, unless every line could be both fetched and written."""
    target = path.resolve()
    # A pipe or a device cannot be replaced, nor can a file in a folder that is not ours.
    is_replaced = target.is_file() and not path.absolute().is_relative_to("/dev")
    is_replaced &= os.access(target.parent, os.W_OK)
    beside = target.parent if is_replaced else None
    with tempfile.TemporaryDirectory(prefix=".history-", dir=beside) as folder:
        partial = Path(folder, "partial")
        with partial.open("w") as file:
            file.writelines(lines)
        if is_replaced:
            shutil.copymode(target, partial)
            shutil.move(partial, target)
        else:
            with partial.open() as whole, path.open("w") as file:
                shutil.copyfileobj(whole, file)


@contextlib.contextmanager
def _explaining_write_errors(history: Path) -> Iterator[None]:
    try:
        yield
    except CoordinatorError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write the history to {history}: {error.strerror}.") from None
