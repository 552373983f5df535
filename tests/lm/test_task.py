"""The built-in model under fsdp and tensor, against the same job on one device."""

import functools
import inspect
import json
import re

import jax
import pytest

from quadriga.lm import build
from quadriga.train import TaskError
from quadriga.train.run.task_loader import load_task
from quadriga.train.step.trainer import Trainer
from quadriga.wire.jobs.spec import parse_spec
from tests.support.training import reference
from tests.support.training.small_tasks import plan_for, train, without_times

FSDP, TENSOR = {"strategy": "fsdp"}, {"tensor": 2}
SIZE = {"layers": 2, "heads": 2, "width": 12, "context": 8}
KEYS = {"steps": 3, "microbatch_size": 2}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("four horses abreast, and one driver. " * 20)
    return str(path)


@functools.cache
def trained_on_one_device(text, **model):
    return train(build(text, **SIZE | model), **KEYS)


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", [FSDP, TENSOR, FSDP | TENSOR], ids=str)
@pytest.mark.parametrize(
    "model",
    [
        {"architecture": "gpt2", "dropout": 0.1},
        {"architecture": "modern", "remat": True, "context": 160},
        {"architecture": "llama", "kv_heads": 1, "scan": True, "remat": True},
    ],
    ids=lambda model: model["architecture"],
)
def test_losses_norms_and_weights_match(text, model, parallelism):
    sharded = train(build(text, **SIZE | model), devices=4, parallelism=parallelism, **KEYS)
    plain = trained_on_one_device(text, **model)
    wanted = without_times(plain.history)
    for line in wanted:
        line.pop("grad_noise_scale", None)
    reference.assert_history_matches(sharded.history, wanted, 1e-4)
    reference.assert_params_match(sharded.model, plain.model, 1e-4)
    assert sharded.metrics["eval/loss"] == pytest.approx(plain.metrics["eval/loss"], rel=1e-4)


@pytest.mark.slow
def test_long_rows_of_packed_documents_train_alike_under_fsdp_and_tensor(tmp_path):
    sums = [{"prompt": f"{n} + {n} =" * (n % 7 + 1), "completion": f" {2 * n}"} for n in range(400)]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, sums)))
    model = {"architecture": "llama", "layers": 1, "kv_heads": 1, "context": 160, "remat": True}
    task, keys = build(str(tmp_path / "sums.jsonl"), **SIZE | model), {"microbatch_size": 2}
    sharded = train(task, devices=4, parallelism=FSDP | TENSOR, steps=2, **keys)
    reference.assert_params_match(sharded.model, train(task, steps=2, **keys).model, 1e-4)


def test_under_tensor_a_llama_exchanges_activations_and_never_gathers_a_matrix(text):
    task = build(text, architecture="llama", layers=1, heads=2, width=24, mlp_width=40, context=7)
    planned = plan_for(task, devices=4, parallelism=TENSOR, batch_size=2)
    program = Trainer(*planned, jax.devices()).lower_ahead().compile().as_text()
    gathered = re.findall(r"f32\[([\d,]*)\]\S* all-gather\(", program)
    assert " all-reduce(" in program
    assert not {"24,24", "24,40", "40,24"} & set(gathered)


def test_counted_flops_agree_with_the_formula(text):
    task = build(text, architecture="llama", **SIZE)
    plan, _ = plan_for(task)
    assert (
        plan.model.trace.flops
        == task.flops_per_example * plan.parallel.microbatching.microbatch_size
    )


def test_the_models_args_are_in_the_signature_and_a_misspelt_one_gets_its_suggestion():
    assert list(inspect.signature(build).parameters)[:3] == ["data", "tokenizer", "architecture"]
    keys = {"task": "lm", "steps": 1, "batch_size": 1, "args": {"data": "x", "pretrainde": "y"}}
    with pytest.raises(TaskError, match=r"no argument 'pretrainde'.* Did you mean 'pretrained'"):
        load_task(parse_spec(keys))
