import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from quadriga.lm import generate
from quadriga.lm.model.config import LoraConfig
from quadriga.lm.sampler import generate as batching
from quadriga.lm.sampler import weights
from quadriga.train.core.arithmetic import Arithmetic, in_job
from quadriga.train.core.precision import computing_in
from quadriga.wire.errors import InputError
from tests.support.language_models import random_model, tiny_config

VOCABULARY = 48
PROMPTS = [np.random.default_rng(n).integers(0, VOCABULARY, n).tolist() for n in (1, 37, 5)]
KEY = jax.random.key(7)
KEYS = jax.random.split(KEY, len(PROMPTS))
SAMPLING = {"max_new_tokens": 16, "completions": 2, "stop_tokens": range(3), "temperature": 2.0}


def model_of(architecture="llama", **changes):
    """Its biases are small, since large ones would make one token the likeliest everywhere."""
    config = tiny_config(architecture, vocabulary_size=VOCABULARY, context=48, **changes)
    model = random_model(config)
    return jax.tree.map_with_path(lambda path, x: x / 8 if "bias" in str(path) else x, model)


@pytest.fixture(scope="module")
def model():
    return model_of(layers=1)


@pytest.fixture(scope="module")
def sampled(model):
    return generate(model, PROMPTS, KEYS, **SAMPLING)


def on_devices(model, count, *, sharded=False):
    mesh = Mesh(np.array(jax.devices()[:count]), ("any",))

    def place(x):
        is_split = sharded and len(x) % count == 0
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec("any" if is_split else None)))

    return jax.tree.map(place, model)


def assert_greedy(model, found, *, tolerance=1e-4, vocabulary_size=None):
    """Each token must be the likeliest in a whole pass without a cache."""
    texts = [prompt + new for prompt, (new,) in zip(PROMPTS, found.tolist(), strict=True)]
    rows = np.array([np.pad(text, (0, 48 - len(text))) for text in texts])
    logits = np.asarray(jax.jit(lambda model: model(rows))(model))[..., :vocabulary_size]
    for prompt, text, own in zip(PROMPTS, texts, logits, strict=True):
        assert len(text) == min(len(prompt) + 16, 48)
        before = own[len(prompt) - 1 : len(text) - 1]
        chosen = before[np.arange(len(before)), text[len(prompt) :]]
        np.testing.assert_allclose(chosen, before.max(axis=1), atol=tolerance)
    assert len(np.unique(found.tokens)) > 4


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {"lora": LoraConfig(rank=2, alpha=1), "scan": True}),
        slow("gpt2", {"tie_embeddings": False}),
        slow("modern", {}),
    ],
)
def test_the_cache_gives_the_likeliest_tokens_of_whole_passes(architecture, changes):
    model = model_of(architecture, **changes)
    found = generate(model, PROMPTS, max_new_tokens=16, temperature=0, vocabulary_size=40)
    assert_greedy(model, found, vocabulary_size=40)
    assert not found.stopped.any()


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_stack_that_is_not_copied_gives_them_too(platform, monkeypatch):
    model = model_of(scan=True, lora=LoraConfig(rank=2, alpha=1), tie_embeddings=False)
    monkeypatch.setattr(weights, "_MOST_COPIED_BYTES", 0)
    monkeypatch.setattr(batching.ModelDevices, "platform", platform)
    monkeypatch.setattr("quadriga.lm.sampler.devices.compiler_options", lambda *_: {})
    assert_greedy(model, generate(model, PROMPTS, max_new_tokens=16, temperature=0))


@pytest.mark.slow
def test_a_bfloat16_base_computes_in_the_job_s_precision():
    wide = model_of(lora=LoraConfig(rank=2, alpha=1))
    model = jax.tree.map_with_path(
        lambda path, x: x if "lora" in str(path) else x.astype(jnp.bfloat16), wide
    )
    rounded = jax.tree.map(np.float32, model)
    assert_greedy(rounded, generate(model, PROMPTS, max_new_tokens=16, temperature=0))
    with in_job(Arithmetic("bfloat16")):
        coarse = generate(model, PROMPTS, max_new_tokens=16, temperature=0)
    with computing_in("bfloat16"):
        assert_greedy(rounded, coarse, tolerance=0.1)


def test_a_completion_ends_with_its_first_stop_token(sampled):
    assert sampled.stopped.any()
    assert not sampled.stopped.all()
    assert (sampled.tokens[:, 0] != sampled.tokens[:, 1]).any(axis=1).all()
    for index in np.ndindex(sampled.lengths.shape):
        row, length = sampled.tokens[index], sampled.lengths[index]
        assert (row[: length - 1] >= 3).all()
        assert (row[length - 1] < 3) == sampled.stopped[index]
        assert not row[length:].any()
        assert sampled.tolist()[index[0]][index[1]] == row[row >= 3].tolist()


def test_other_weights_prompts_and_temperatures_compile_nothing(model, sampled, caplog):
    other = jax.tree.map(np.negative, model)
    with jax.log_compiles():
        found = generate(other, [[1, 2]] * 3, KEYS, **SAMPLING | {"temperature": 0.5})
    assert "Compiling" not in caplog.text
    assert found.tolist() != sampled.tolist()


def test_a_completion_does_not_depend_on_its_neighbours_or_its_row(model, sampled):
    found = generate(model, [PROMPTS[2], PROMPTS[0]], KEYS[::-2], **SAMPLING, batch_size=3)
    assert found.tolist() == sampled.tolist()[::-2]


@pytest.mark.slow
def test_it_does_not_depend_on_the_number_of_completions_and_the_loop_ends_early(model, sampled):
    seen, options = [], SAMPLING | {"completions": 1, "max_new_tokens": 40}
    index = int(sampled.stopped[:, 0].argmax())
    found = generate(
        model, [PROMPTS[index]], KEYS[index][None], **options, on_tokens=lambda _, t: seen.extend(t)
    )
    assert found.tolist() == [sampled.tolist()[index][:1]]
    assert seen == found.tokens[0, 0, : found.lengths.item()].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("count", "deterministic"), [(2, False), (2, True), (1, True)])
def test_replicas_share_the_prompts(model, sampled, count, deterministic):
    found = generate(
        on_devices(model, count), PROMPTS, KEYS, **SAMPLING, deterministic=deterministic
    )
    assert found.tolist() == sampled.tolist()


@pytest.mark.slow
def test_a_sharded_model_is_never_gathered(model, sampled, monkeypatch):
    texts, program = [], batching.program

    def recording(*settings):
        def run(*arguments):
            compiled = program(*settings).lower(*arguments).compile()
            texts.append(compiled.as_text())
            return compiled(*arguments)

        return run

    monkeypatch.setattr(batching, "program", recording)
    found = generate(on_devices(model, 2, sharded=True), PROMPTS, KEYS, **SAMPLING)
    assert found.tolist() == sampled.tolist()
    gathered = re.findall(r"f32\[(\d+),(\d+)\]\S* all-gather", texts[0])
    matrices = {frozenset(x.shape) for x in jax.tree.leaves(model) if x.ndim == 2}
    assert "all-reduce" in texts[0]
    assert not matrices & {frozenset(map(int, shape)) for shape in gathered}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompts": ["text"]}, "Prompt 0 is not a list of token ids"),
        ({"prompts": [1, 2]}, "Prompt 0 is not a list of token ids"),
        ({"prompts": [[1], []]}, "Prompt 1 has 0 tokens. Give it 1 to 48"),
        ({"max_prompt_tokens": 36}, "Prompt 1 has 37 tokens. Give it 1 to 36"),
        ({"prompts": [[1, 48]]}, "has the id 48, which is outside"),
        ({"rng": None}, "needs an rng"),
        ({"rng": 3}, "rng must be one key"),
        ({"rng": KEYS[:2]}, "or 3: one a prompt"),
        ({"top_p": 0}, "top_p is 0"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"completions": 0}, "completions is 0. Use a whole number, 1 or more"),
        ({"max_new_tokens": None}, "max_new_tokens is None"),
        ({"max_prompt_tokens": 0}, "max_prompt_tokens is 0"),
        ({"top_k": 0.9}, "top_k is 0.9. Use a whole number"),
        ({"top_p": None}, "top_p is None"),
        ({"stop_tokens": [None]}, r"stop_tokens is \[None\]. Give token ids"),
        ({"stop_tokens": "12"}, "stop_tokens is '12'"),
    ],
)
def test_bad_arguments_are_named(model, changes, message):
    with pytest.raises(InputError, match=message):
        generate(model, **{"prompts": PROMPTS, "rng": KEY, "max_new_tokens": 2} | changes)
