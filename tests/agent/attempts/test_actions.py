from hypothesis import given, settings
from hypothesis import strategies as st

from quadriga.agent.attempts.actions import (
    Action,
    AttemptKey,
    AttemptState,
    Stage,
    busy_devices,
    next_actions,
)
from quadriga.v1.trainer_pb2 import Assignment

OLD, NEW = AttemptKey("job", 1), AttemptKey("job", 2)


def local(stage, *devices):
    return AttemptState(stage, frozenset(devices))


def test_an_assignment_is_admitted_once():
    assert next_actions({NEW: Assignment()}, {}, [], draining=False) == {NEW: Action.ADMIT}
    assert next_actions({NEW: Assignment()}, {NEW: local(Stage.GONE, 0)}, [], draining=False) == {}
    assert next_actions({NEW: Assignment()}, {}, [NEW], draining=False) == {}


def test_a_new_attempt_starts_when_the_old_one_is_gone_and_not_when_it_is_killed():
    def next_to(stage):
        trainers = {OLD: local(stage, 0, 1), NEW: local(Stage.WAITING, 1)}
        return next_actions({NEW: Assignment()}, trainers, [], draining=False)

    assert next_to(Stage.RUNNING) == {OLD: Action.KILL}
    assert next_to(Stage.DYING) == {}
    assert next_to(Stage.GONE) == {NEW: Action.START}


def test_a_trainer_is_asked_to_stop_once_and_killed_if_it_is_then_withdrawn():
    stop = {OLD: Assignment(stop=True)}
    assert next_actions(stop, {OLD: local(Stage.RUNNING, 0)}, [], draining=False) == {
        OLD: Action.STOP
    }
    assert next_actions(stop, {OLD: local(Stage.STOPPING, 0)}, [], draining=False) == {}
    assert next_actions({}, {OLD: local(Stage.STOPPING, 0)}, [], draining=False) == {
        OLD: Action.KILL
    }


keys = st.builds(AttemptKey, st.sampled_from("abc"), st.integers(1, 2))
trainers = st.builds(
    AttemptState, st.sampled_from(Stage), st.frozensets(st.integers(0, 3), min_size=1)
)


@settings(deadline=None, derandomize=True)
@given(st.dictionaries(keys, trainers), st.booleans())
def test_no_device_is_given_twice_whatever_the_coordinator_says(trainers, draining):
    actions = next_actions(dict.fromkeys(trainers, Assignment()), trainers, [], draining=draining)
    started = [trainers[key] for key, action in actions.items() if action == Action.START]
    devices = [*busy_devices(trainers), *(d for trainer in started for d in trainer.devices)]
    assert len(devices) == len(set(devices))
    assert not (draining and started)
