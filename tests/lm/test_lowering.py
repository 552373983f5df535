"""The whole step, lowered for accelerators. This says nothing of results or speed on them."""

import json
import re
import warnings

import jax
import pytest

from quadriga.lm.model import cross_entropy
from quadriga.lm.task import build
from quadriga.train.analysis.fingerprint import fingerprint
from quadriga.train.core.jaxpr import all_equations, inner_jaxprs
from quadriga.train.planning.plan import make_plan
from quadriga.train.step.trainer import Trainer
from quadriga.wire.jobs.spec import parse_spec
from tests.support.training.accelerators import TPU, gpu, pretending

CONTEXT, LAYERS = 384, 2
PLATFORMS = {"cuda": gpu("9.0"), "tpu": TPU}
STRATEGIES = {
    "shard_map": (4, {}),
    "pmap": (4, {"parallelism": {"strategy": "pmap"}}),
    "deterministic": (4, {"deterministic": True}),
    "fsdp": (4, {"parallelism": {"strategy": "fsdp"}}),
    "tensor alone": (2, {"parallelism": {"tensor": 2}}),
    "fsdp and tensor": (4, {"parallelism": {"strategy": "fsdp", "tensor": 2}}),
}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "sums.jsonl"
    sums = [{"prompt": f"{n} + {n} =", "completion": f" {2 * n}"} for n in range(400)]
    path.write_text("\n".join(map(json.dumps, sums)))
    return str(path)


@pytest.fixture(autouse=True)
def skipping_prompts(monkeypatch):
    """The output layer gets the branches that it has in a large model, only fewer."""
    monkeypatch.setattr(cross_entropy, "_WORTH_A_BRANCH", {"gpu": 1, "tpu": 1})
    monkeypatch.setattr(cross_entropy, "_MOST_LENGTHS", {"gpu": 2, "tpu": 2})


def lowered_step(records, platform, strategy, device=None, **model):
    devices, keys = STRATEGIES[strategy]
    spec = parse_spec({"task": "lm", "steps": 1, "batch_size": 4, "precision": "bfloat16"} | keys)
    sizes = {"layers": LAYERS, "heads": 4, "width": 64, "context": CONTEXT}
    with pretending(device or PLATFORMS[platform]), warnings.catch_warnings(action="error"):
        plan, initial = make_plan(build(records, **sizes | model), spec, devices)
        trainer = Trainer(plan, initial, jax.devices()[:devices])
        assert "segments" in plan.data.sample
        traced = trainer.compiled_step.trace(*trainer.abstract_arguments())
        return traced, traced.lower(lowering_platforms=(platform,)).as_text()


def assert_is_fit_for(platform, program):
    calls = set(re.findall(r"custom_call @([\w$]+)", program.replace('"', "")))
    if platform == "cuda":
        assert {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"} <= calls
    else:
        assert "tpu_custom_call" in calls
    assert not [name for name in calls if re.search("Partitioning|cpu|lapack|Bias", name)]
    scattered = re.findall(r'"stablehlo.scatter".*?\}\) : .*? -> (\S+)', program, re.DOTALL)
    assert not [result for result in scattered if re.search(r"x64xb?f", result)]


@pytest.mark.slow
@pytest.mark.numeric
@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_packed_documents_with_grouped_queries_get_the_fused_kernel(records, strategy, platform):
    traced, program = lowered_step(records, platform, strategy, architecture="llama", kv_heads=2)
    assert_is_fit_for(platform, program)
    branches = (
        len(equation.params.get("branches", ())) for equation in all_equations(traced.jaxpr)
    )
    assert fingerprint(traced.jaxpr), "A restart could not tell that it has run this before."
    assert 3 in branches, "The output layer runs on the prompts too."
    assert f"{CONTEXT}x{CONTEXT}x" not in program, "It has a dense mask, or all scores."


def test_an_older_gpu_keeps_documents_apart_by_a_mask(records):
    model = {"architecture": "llama", "kv_heads": 2}
    _, program = lowered_step(records, "cuda", "tensor alone", gpu("8.0"), **model)
    assert "fmhaScaleBiasSoftmaxBackward" in program


@pytest.mark.slow
@pytest.mark.parametrize("platform", PLATFORMS)
def test_stacked_layers_with_and_without_a_window_get_the_fused_kernel(records, platform):
    model = {"architecture": "gemma3", "layers": 6, "sliding_window": 100, "kv_heads": 2}
    _, program = lowered_step(records, platform, "fsdp and tensor", scan=True, remat=True, **model)
    assert_is_fit_for(platform, program)
    assert f"{CONTEXT}x{CONTEXT}x" not in program, "It has a dense mask, or all scores."
    if platform == "cuda":
        assert set(re.findall(r"sliding_window_length\\22: (\d+)", program)) == {"0", "100"}


def kernels_in(program):
    """Counts the attention kernels that run in a step whose rows hold few documents."""
    total = 0
    for equation in program.eqns:
        if not equation.outvars:  # JAX 0.10 leaves a call without results for XLA to remove.
            continue
        if equation.primitive.name.startswith(("dot_product_attention", "pallas_call")):
            total += 1
        elif equation.primitive is not jax.lax.while_p:
            total += equation.params.get("length", 1) * sum(map(kernels_in, inner_jaxprs(equation)))
    return total


@pytest.mark.parametrize(("platform", "per_layer"), [("cuda", 2), ("tpu", 3)])
@pytest.mark.parametrize(
    "strategy", ["shard_map", pytest.param("fsdp and tensor", marks=pytest.mark.slow)]
)
def test_remat_does_not_run_attention_again(records, strategy, platform, per_layer):
    traced, program = lowered_step(records, platform, strategy, architecture="gpt2", remat=True)
    assert_is_fit_for(platform, program)
    assert kernels_in(traced.jaxpr) == LAYERS * per_layer
