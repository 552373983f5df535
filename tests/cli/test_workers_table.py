from quadriga.cli.commands.workers import _table
from quadriga.client.records import worker_status
from quadriga.v1.worker_pb2 import Worker


def test_a_ready_worker_that_cannot_confine_says_so():
    info = {"id": "old", "confinement_gap": "Jobs are not confined: only Linux has Landlock."}
    worker = worker_status(Worker(info=info, state="WORKER_STATE_READY"))
    assert _table([worker]).splitlines()[1].endswith(info["confinement_gap"])
