import pytest

from quadriga.cli.local.service import LocalDevices
from quadriga.cli.local.sweep_choice import choose_sweep
from quadriga.cli.local.sweep_resources import fit_sweep, new_request_id
from quadriga.client.submission import named_paths, prepare
from quadriga.client.sweep_records import sweep_summary
from quadriga.v1.sweep_service_pb2 import Sweep
from quadriga.wire.jobs.spec_message import spec_to_message
from tests.support.files import write_files
from tests.support.statuses import status_of

SWEEP = {"parameters": {"args.config": ["a.json", "b.json"]}}
JOB = {"task": "task.py:build", "steps": 100, "batch_size": 12, "sweep": SWEEP}


@pytest.fixture
def folder(tmp_path):
    files = dict.fromkeys(["task.py", "model.py", "plot.py", "a.json", "b.json"], "")
    return write_files(tmp_path, files | {".gitignore": "*.json"})


@pytest.fixture
def choose(folder):
    """Chooses beside a sweep that `run` fitted to four devices, and whose first trial has begun."""
    first = prepare(JOB, folder)

    def choose(*overrides, state="CANCELLED", step=5, accumulates=True):
        fitted = fit_sweep(first.spec, LocalDevices("cpu", 1, 4), accumulates=accumulates)
        assert fitted.resources.is_sized and bool(fitted.microbatch_size) == accumulates
        earlier = Sweep(
            id="earlier",
            request_id=new_request_id(first.spec, fitted),
            state=f"JOB_STATE_{state}",
            spec=spec_to_message(fitted),
            bundle_digest=first.bundle_digest,
        )
        trial = status_of(step=step, files_read=["task.py", "model.py", "a.json"])
        now = prepare(JOB, folder, overrides)
        named = named_paths(now.spec, folder)
        return choose_sweep(
            now, named, [sweep_summary(earlier)], lambda _: [trial], lambda _: first.bundle
        )

    return choose


def test_the_same_command_continues_a_sweep_unless_it_has_succeeded(choose):
    assert choose().continued.id == choose(state="FAILED").continued.id == "earlier"
    assert choose(state="SUCCEEDED").sweep is None


@pytest.mark.parametrize(
    ("override", "difference"),
    [
        ("steps=50", "steps was 100 and is 50"),
        ("microbatch_size=6", "microbatch_size was 3 and is 6"),
        ("sweep.seed=1", "sweep.seed was 0 and is 1"),
    ],
)
def test_another_setting_makes_another_sweep(choose, override, difference):
    assert choose(override).differences == [difference]


@pytest.mark.parametrize("name", ["model.py", "b.json"])
def test_so_does_a_file_that_a_trial_has_read_or_is_yet_to_be_given(choose, folder, name):
    write_files(folder, {name: "edited"})
    assert choose().differences == [f"{name} has changed"]


def test_another_file_counts_only_until_a_trial_has_taken_a_step(choose, folder):
    write_files(folder, {"plot.py": "edited"})
    assert (choose().continued.id, choose().unread_files) == ("earlier", ["plot.py"])
    assert choose(step=0).differences == ["plot.py has changed"]


def test_a_sweep_whose_trials_could_not_accumulate_is_continued(choose):
    assert choose(accumulates=False).continued
