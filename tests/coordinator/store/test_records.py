import json

import msgspec
import pytest

from quadriga.coordinator.model.entities import Rank
from quadriga.coordinator.store.records import decode, encode


def test_a_record_from_before_a_field_existed_takes_its_default():
    assert decode(Rank, '{"worker_id":"a","devices":[0]}') == Rank("a", [0], is_watched=False)


def test_a_field_from_a_newer_version_is_refused_rather_than_lost_at_the_next_save():
    with pytest.raises(msgspec.ValidationError, match="later"):
        decode(Rank, '{"worker_id":"a","devices":[0],"later":1}')


def test_what_each_coordinator_rebuilds_is_not_stored():
    rank = Rank("a", [0])
    rank.is_flooding = True
    assert "is_flooding" not in json.loads(encode(rank))
    assert not decode(Rank, encode(rank)).is_flooding
