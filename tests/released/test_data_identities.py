import json
from pathlib import Path

from quadriga.train.checkpoints.continuity.data_identity import change_since, is_complete
from quadriga.train.planning.plan import make_plan
from quadriga.wire.jobs.spec import parse_spec
from tests.released.make_data_identities import JOB, tasks

SAVED = json.loads(Path(__file__).with_name("data_identities.json").read_text())


def plans(label=0):
    return {name: make_plan(task, parse_spec(JOB), 1)[0] for name, task in tasks(label).items()}


def test_data_that_the_release_recorded_is_recognized_and_a_change_is_noticed():
    same, changed = plans(), plans(label=1)
    for name, saved in SAVED.items():
        assert change_since(saved, same[name]) == ""
        assert change_since(saved, changed[name]) == "it has other values in 'y'"
        assert not is_complete(saved)
