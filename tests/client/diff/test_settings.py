from quadriga.client.diff.settings import Lineage, compare_settings, compare_versions
from quadriga.client.records import job_status
from quadriga.v1.job_pb2 import Job
from quadriga.v1.job_service_pb2 import LineageLeg

KEYS = {"task": "lm", "steps": 100, "batch_size": 8}


def leg(after_step=0, devices=1, versions=None, device_kind="", **keys):
    spec = KEYS | {"resources": {"devices": devices}, "microbatch_size": 8 // devices} | keys
    return LineageLeg(after_step=after_step, spec=spec, versions=versions, device_kind=device_kind)


def lineage(*legs, **keys):
    return Lineage(job_status(Job(id="j", spec=KEYS | keys, step=50 if legs else 0)), legs)


def plain(differences):
    return {
        found.key: tuple({s.first_step: s.value for s in side} for side in (found.a, found.b))
        for found in differences
    }


def test_settings_are_those_that_made_each_step_and_those_still_to_come():
    resized = leg(device_kind="H100"), leg(20, devices=2, deterministic=True, device_kind="H100")
    resumed = lineage(*resized, deterministic=True, precision="bfloat16", name="other")
    assert plain(compare_settings(lineage(leg(device_kind="cpu")), resumed)) == {
        "deterministic": ({1: False}, {1: False, 21: True}),
        "microbatch_size": ({1: 8}, {1: 8, 21: 4}),
        "precision": ({1: None}, {1: None, 51: "bfloat16"}),
        "resources.devices": ({1: 1}, {1: 1, 21: 2}),
        "device kind": ({1: "cpu"}, {1: "H100"}),
    }


def test_a_job_that_has_not_run_is_compared_by_what_it_asks_for():
    assert compare_settings(lineage(leg(devices=2, device_kind="cpu")), lineage()) == []


def test_the_schedules_length_counts_only_if_the_rate_follows_one():
    def keys(schedule):
        a, b = (lineage(optimizer={"schedule": schedule, "schedule_steps": n}) for n in (5, 9))
        return list(plain(compare_settings(a, b)))

    assert (keys("constant"), keys("cosine")) == ([], ["optimizer.schedule_steps"])


def test_args_keep_their_types_and_env_its_secrets():
    a = lineage(args_json='{"n": 4, "same": [1]}', env={"KEY": "hunter2", "SAME": "x"})
    b = lineage(args_json='{"n": 4.0, "same": [1]}', env={"KEY": "hunter3", "SAME": "x", "B": ""})
    assert plain(compare_settings(a, b)) == {
        "args.n": ({1: 4}, {1: 4.0}),
        "env.B": ({1: None}, {1: "#1"}),
        "env.KEY": ({1: "#1"}, {1: "#2"}),
    }


def test_versions_show_an_upgrade_but_not_an_attempt_that_imported_less():
    a = lineage(leg(versions={"jax": "1", "pillow": "9", "torch": "2"}))
    b = lineage(leg(versions={"jax": "1", "pillow": "9"}), leg(20, versions={"jax": "2"}))
    found = compare_versions(a, b)
    assert plain(found.differences) == {"jax": ({1: "1"}, {1: "1", 21: "2"})}
    assert (found.only_a, found.only_b, found.not_recorded) == (["torch"], [], [])
    assert compare_versions(a, lineage(leg())).not_recorded == ["j"]
