"""The command that saves a job's images and texts."""

from pathlib import Path
from typing import Annotated

import typer

from quadriga.cli.connection import ClusterOrHome
from quadriga.cli.options import AsJson, JobId
from quadriga.cli.terminal.output import note, show, show_json
from quadriga.wire.errors import InputError


def media(
    target: ClusterOrHome,
    id: JobId,
    output: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for them.")],
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="Only this one, such as eval/samples.")
    ] = "",
    step: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=2**62, help="Only those of this step.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Save the images and texts of a job's evaluations as files, and print their paths."""
    # Files of an earlier call might be of steps that a rollback has voided since.
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"--output {output} is not an empty folder. Name a new one.")
    path = None
    with target.connect() as client:
        for item in client.find_job(id).iter_media(name=name, step=step):
            try:
                path = item.save(output)
            except OSError as error:
                raise InputError(f"Cannot write in {output}: {error.strerror}.") from None
            if as_json:
                show_json({"step": item.step, "name": item.name, "path": str(path)})
            else:
                show(str(path))
    if not path:
        which = f" named {name!r}" * bool(name) + f" at step {step}" * bool(step)
        note(f"Job {id} has no images or texts{which}. They come from its task's on_eval.")
