import math

import jax

from quadriga.train.run.job_digest import job_digest, source_digest
from quadriga.wire.jobs.spec import parse_spec


def test_the_software_code_settings_and_devices_each_change_the_digest():
    def digest(software="1.0", bundle="a", devices=1, **keys):
        spec = parse_spec({"task": "lm", "steps": 5, "batch_size": 2} | keys)
        return job_digest(software, bundle, spec, jax.devices()[:devices])

    assert digest() == digest(name="trial", steps=9, seed=1, optimizer={"learning_rate": 0.5})
    changes = [{}, {"software": "1.1"}, {"bundle": "b"}, {"batch_size": 3}, {"args": {"width": 8}}]
    changes += [{"devices": 2}, {"optimizer": {"name": "sgd"}}]
    assert len({digest(**change) for change in changes}) == len(changes)


def test_edited_code_has_another_digest_and_none_in_a_process_that_imported_it_before(tmp_path):
    file = tmp_path / "step.py"
    file.write_text("rate = 1")
    before = source_digest([tmp_path], imported_at=math.inf)
    imported_at = file.stat().st_ctime
    file.write_text("rate = 2")
    assert source_digest([tmp_path], imported_at=math.inf) not in (before, None)
    assert source_digest([tmp_path], imported_at) is None
