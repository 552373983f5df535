import json
from pathlib import Path

from quadriga.train.checkpoints.data_identity import change_since, is_complete
from tests.released.make_data_identities import plans

SAVED = json.loads(Path(__file__).with_name("data_identities.json").read_text())


def test_data_that_the_release_recorded_is_recognized_and_a_change_is_noticed():
    same, changed = plans(), plans(label=1)
    for name, saved in SAVED.items():
        assert change_since(saved, same[name]) == ""
        assert change_since(saved, changed[name]) == "it has other values in 'y'"
        assert not is_complete(saved)
