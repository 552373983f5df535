import dataclasses

import jax
import numpy as np

from quadriga.lm.task import build
from quadriga.train import Task
from quadriga.train.core.gang import Gang
from quadriga.train.run.compile_cache import open_store
from quadriga.train.run.kept_init import kept_or_computed_model
from quadriga.train.step.program_cache import ProgramCache


def test_first_weights_are_reused_only_for_the_same_job_model_and_seed(tmp_path):
    def start(job="job", width=2, seed=0):
        """Returns the weights, and whether init was called."""
        runs = []

        def init(key):
            runs.append(key)
            return {"w": jax.random.key_data(key)[1] + np.ones(width, np.float32)}

        task = Task(init, lambda w, x: x, {"x": np.ones(2)}, metadata={"lm": {"width": width}})
        programs = ProgramCache(job, Gang(jax.devices()[:1]), open_store(str(tmp_path)))
        initial = kept_or_computed_model(programs, task, seed)
        assert initial.has_values
        return initial.leaves["w"].tolist(), bool(runs)

    assert start() == ([1, 1], True)
    assert start() == ([1, 1], False)
    assert start(seed=4) == ([5, 5], True)
    assert start(seed=4, width=3) == ([5, 5, 5], True)
    assert start(seed=4, width=3, job="other code") == ([5, 5, 5], True)
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert start(seed=4, width=3) == ([5, 5, 5], True)


def test_a_transformer_that_was_kept_computes_as_the_new_one_did(tmp_path):
    (text := tmp_path / "text.txt").write_text("to be or not to be " * 20)
    sizes = {"layers": 1, "heads": 2, "width": 8, "context": 4, "dropout": 0.5}
    task = build(data=str(text), tokenizer="char", architecture="gpt2", **sizes)
    programs = ProgramCache("job", Gang(jax.devices()[:1]), open_store(str(tmp_path / "cache")))

    def program(task):
        layout, leaves, *_ = kept_or_computed_model(programs, task, 0)

        def logits(leaves, key):
            return layout.assemble(leaves, key, train=True)(np.zeros((1, 4), np.int32))

        return jax.jit(logits).lower(leaves, jax.random.key(0)).as_text()

    assert program(task) == program(dataclasses.replace(task, init=lambda _: 1 / 0))
