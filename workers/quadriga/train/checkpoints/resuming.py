"""Lets the hosts of a gang agree on the checkpoint to resume from."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from quadriga.train.checkpoints.format import read_manifest
from quadriga.train.checkpoints.parts import DamagedCheckpointError, UnreadableCheckpointError
from quadriga.train.checkpoints.policy import CheckpointId
from quadriga.train.checkpoints.reading import Contents
from quadriga.train.checkpoints.store import CheckpointStore, StorageError, StoredCheckpoint
from quadriga.train.core.arrays import SavedState
from quadriga.train.core.errors import TrainingError
from quadriga.train.core.gang import Gang
from quadriga.wire.mounts import check_mounted
from quadriga.wire.storage import Folder

START_OVER_ADVICE = (
    "To start over, submit the job again, give `quadriga run` --start-over, or give `fit` another "
    "folder."
)
_SHARE_ADVICE = (
    "All workers must see the same checkpoint location: mount it at one path on every host, "
    "or start the coordinator with --checkpoints gs://... or s3://..."
)

OnDamage = Callable[[int, str], None]
"""Is told the step of a checkpoint that cannot be used, and why."""


class Restored(NamedTuple):
    stored: StoredCheckpoint
    state: SavedState


@contextlib.contextmanager
def reading(folder: Folder) -> Iterator[None]:
    """Turns failed reads into StorageError, so that they are retried and not blamed on the job."""
    try:
        yield
    except (UnreadableCheckpointError, DamagedCheckpointError) as error:
        raise StorageError(str(error)) from error
    except OSError as error:
        raise StorageError(f"The checkpoints in {folder.url} cannot be used: {error}") from error


def claim_together(
    store: CheckpointStore, gang: Gang, *, has_trained: bool, is_fit: bool = False
) -> None:
    """The leader claims the folder, and every rank proves that it sees the same place."""
    root = store.root
    if gang.is_leader:
        if not has_trained:
            if root.is_local:
                check_mounted(Path(root.url))
            # If the folder for all jobs is missing, nobody chose to share it, so it is private.
            root.create(parent_mode=0o777 if is_fit else 0o700)
        elif not root.names():
            raise StorageError(
                f"This worker finds nothing in {root.url}, where the job has trained before. Is it "
                f"mounted? {_SHARE_ADVICE} {START_OVER_ADVICE}"
            )
        store.claim.make()
    store.claim = dataclasses.replace(store.claim, nonce=gang.gather(store.claim.nonce)[0][0])
    sees_claim = gang.gather(store.claim.is_visible())
    blind = [str(rank) for rank, (sees,) in enumerate(sees_claim) if not sees]
    if blind:
        raise StorageError(
            f"The worker of rank {', '.join(blind)} does not see what rank 0 wrote to "
            f"{root.url}. {_SHARE_ADVICE}"
        )


def newest_sound(
    store: CheckpointStore, gang: Gang, reported: CheckpointId | None, on_damage: OnDamage
) -> Restored | None:
    """Finds the newest checkpoint in which no rank finds its share of the parts damaged.

    Returns None only for a job that never had a checkpoint.
    """
    if gang.is_leader:
        store.survey(reported)
    restored = None
    while not restored and (stored := _proposal(store, gang)):
        contents, found = Contents(stored.folder, stored.manifest), ""
        try:
            contents.verify(gang.rank, gang.size)
        except DamagedCheckpointError as error:
            found = str(error)
        if damage := gang.first_text(found):
            store.found_damage(stored.id, damage)
        else:
            restored = Restored(stored, contents.state())
    if not restored and (refusal := gang.first_text(_why_not_start_over(store))):
        raise TrainingError(refusal)
    if not restored and gang.gather(len(store.removed))[0][0]:
        raise StorageError(
            f"The job had checkpoints in {store.root.url}, and none is there. Put them back, and "
            f"resume. {START_OVER_ADVICE}"
        )
    if gang.is_leader:
        store.record_survey()
        for id_, damage in sorted(store.damage.items(), reverse=True):
            on_damage(id_.step, f"{damage} It is set aside.")
        for id_ in store.removed:
            if restored and id_ > restored.stored.id:
                on_damage(id_.step, f"{id_.name} was removed, so the job goes on from before it.")
    return restored


def _proposal(store: CheckpointStore, gang: Gang) -> StoredCheckpoint | None:
    own = store.candidate() if gang.is_leader else None
    id_ = CheckpointId(*gang.gather(*(own.id if own else (0, 0)))[0])
    if gang.is_leader or not id_.step:
        return own
    folder = store.root / id_.name
    return StoredCheckpoint(id_, folder, read_manifest(folder))


def _why_not_start_over(store: CheckpointStore) -> str:
    if not store.damage and not store.set_aside:
        return ""
    newest = store.damage[max(store.damage)] if store.damage else "All are set aside as damaged."
    return (
        f"No checkpoint in {store.root.url} is sound. {newest} Nothing was changed: put a copy "
        f"back, and resume. {START_OVER_ADVICE}"
    )
