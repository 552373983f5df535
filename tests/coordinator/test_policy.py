import pytest

from quadriga.coordinator.scheduler.plan import Quotas
from quadriga.coordinator.settings import Policy, parse_policy
from quadriga.wire.errors import InputError


def parse(quotas=(), max_queued_jobs=None, retention_days=None, **others):
    return parse_policy(
        quotas=quotas, max_queued_jobs=max_queued_jobs, retention_days=retention_days, **others
    )


def test_by_default_nobody_has_a_quota_and_nothing_expires():
    assert parse() == Policy(Quotas(), max_queued_jobs=20_000, retention_seconds=None)


def test_quotas_may_be_repeated_or_listed():
    assert parse(["ada=16, bo = 0,", "8"]).quotas == Quotas({"ada": 16, "bo": 0}, default=8)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"quotas": ["ada"]}, "Use USER=DEVICES"),
        ({"quotas": ["ada=-1"]}, "Use USER=DEVICES"),
        ({"quotas": ["=4"]}, "Use USER=DEVICES"),
        ({"quotas": ["ada=1", "ada=2"]}, "twice for ada"),
        ({"half_life_hours": 0}, "--half-life-hours is 0"),
        ({"max_queued_jobs": 0}, "--max-queued is 0"),
        ({"retention_days": 0}, "leave it out to keep everything"),
        ({"retention_days": float("nan")}, "--retention-days is nan"),
    ],
)
def test_a_flag_that_makes_no_sense_is_refused(flags, words):
    with pytest.raises(InputError, match=words):
        parse(**flags)
