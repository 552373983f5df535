import jax
import numpy as np

from quadriga.train import Task
from quadriga.train.core.gang import Gang
from quadriga.train.run.compile_cache import open_store
from quadriga.train.run.kept_init import kept_or_computed_model
from quadriga.train.step.program_cache import ProgramCache


def test_first_weights_are_reused_only_for_the_same_job_model_and_seed(tmp_path):
    def start(job="job", width=2, seed=0):
        """Returns the weights, and whether init had to compute them."""
        runs = []

        def init(key):
            runs.append(not isinstance(key, jax.core.Tracer))
            return {"w": jax.random.key_data(key)[1] + np.ones(width, np.float32)}

        task = Task(init, lambda w, x: x, {"x": np.ones(2)}, metadata={"lm": {"width": width}})
        programs = ProgramCache(job, Gang(jax.devices()[:1]), open_store(str(tmp_path)))
        initial = kept_or_computed_model(programs, task, seed)
        assert initial.has_values
        return initial.leaves["w"].tolist(), any(runs)

    assert start() == ([1, 1], True)
    assert start() == ([1, 1], False)
    assert start(seed=4) == ([5, 5], True)
    assert start(seed=4, width=3) == ([5, 5, 5], True)
    assert start(seed=4, width=3, job="other code") == ([5, 5, 5], True)
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert start(seed=4, width=3) == ([5, 5, 5], True)
