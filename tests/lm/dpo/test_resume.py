import jax
import pytest
from jax._src import compiler

from quadriga.lm.dpo import build
from tests.support.language_models import assert_trees_close
from tests.support.preferences import as_chat, text_pairs
from tests.support.training import quick_compiles
from tests.support.training.small_tasks import train, without_times

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimized")]


def test_a_job_that_goes_on_with_other_devices_ends_with_the_same_bits(
    write, base, tmp_path, monkeypatch
):
    """The first part takes 12 of the 20 pairs, so the second needs the first weights again."""
    monkeypatch.setattr(compiler, "backend_compile_and_load", quick_compiles._compile_once)
    chats = write(map(as_chat, text_pairs()))
    task = build(chats, pretrained=base, lora={"rank": 2}, dropout=0.1, eval_pairs=0)
    keys = {"deterministic": True, "microbatch_size": 2, "batch_size": 6}
    whole = train(task, steps=4, **keys)
    train(task, steps=2, devices=2, checkpoints=tmp_path / "job", **keys)
    resumed = train(task, steps=4, checkpoints=tmp_path / "job", **keys)
    assert_trees_close(*(jax.tree.leaves(run.model.blocks) for run in (resumed, whole)), 0)
    for ours, theirs in zip(*(without_times(r.history) for r in (resumed, whole)), strict=True):
        assert ours == theirs
