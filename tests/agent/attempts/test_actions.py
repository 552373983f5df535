from hypothesis import given, settings
from hypothesis import strategies as st

from quadriga.agent.attempts.actions import Action, Key, Local, Stage, busy_devices, plan
from quadriga.v1.trainer_pb2 import Assignment

OLD, NEW = Key("job", 1), Key("job", 2)


def local(stage, *devices):
    return Local(stage, frozenset(devices))


def test_an_assignment_is_admitted_once():
    assert plan({NEW: Assignment()}, {}, [], draining=False) == {NEW: Action.ADMIT}
    assert plan({NEW: Assignment()}, {NEW: local(Stage.GONE, 0)}, [], draining=False) == {}
    assert plan({NEW: Assignment()}, {}, [NEW], draining=False) == {}


def test_a_new_attempt_starts_when_the_old_one_is_gone_and_not_when_it_is_killed():
    def next_to(stage):
        trainers = {OLD: local(stage, 0, 1), NEW: local(Stage.WAITING, 1)}
        return plan({NEW: Assignment()}, trainers, [], draining=False)

    assert next_to(Stage.RUNNING) == {OLD: Action.KILL}
    assert next_to(Stage.DYING) == {}
    assert next_to(Stage.GONE) == {NEW: Action.START}


def test_a_trainer_is_asked_to_stop_once_and_killed_if_it_is_then_withdrawn():
    stop = {OLD: Assignment(stop=True)}
    assert plan(stop, {OLD: local(Stage.RUNNING, 0)}, [], draining=False) == {OLD: Action.STOP}
    assert plan(stop, {OLD: local(Stage.STOPPING, 0)}, [], draining=False) == {}
    assert plan({}, {OLD: local(Stage.STOPPING, 0)}, [], draining=False) == {OLD: Action.KILL}


keys = st.builds(Key, st.sampled_from("abc"), st.integers(1, 2))
trainers = st.builds(Local, st.sampled_from(Stage), st.frozensets(st.integers(0, 3), min_size=1))


@settings(deadline=None, derandomize=True)
@given(st.dictionaries(keys, trainers), st.booleans())
def test_no_device_is_given_twice_whatever_the_coordinator_says(trainers, draining):
    actions = plan(dict.fromkeys(trainers, Assignment()), trainers, [], draining=draining)
    started = [trainers[key] for key, action in actions.items() if action == Action.START]
    devices = [*busy_devices(trainers), *(d for trainer in started for d in trainer.devices)]
    assert len(devices) == len(set(devices))
    assert not (draining and started)
