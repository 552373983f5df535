"""What decays and what Muon takes for a matrix, from traces alone: nothing here is compiled."""

import dataclasses
import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from quadriga.cli.terminal.model_text import check_report
from quadriga.lm.model.transformer import Transformer
from quadriga.lm.task import loss as lm_loss
from quadriga.train import Task
from quadriga.train.core.tree_paths import short_name
from quadriga.train.planning.plan import make_plan
from quadriga.train.tools.check import check
from quadriga.wire.jobs.spec import parse_spec
from tests.support.language_models import tiny_config
from tests.support.training.small_tasks import job

MUON = {"name": "muon", "weight_decay": 0.1}
DATA = {"x": np.ones((8, 5, 6), np.float32), "ids": np.zeros((8, 5), np.int32)}
ADAM = "decays, but is not Muon's"
LAYERS = 7


def plan_of(task, **keys):
    spec = parse_spec({"task": "task.py:build"} | job(optimizer=MUON, **keys))
    return make_plan(task, spec, spec.resources.devices, needs_values=False)[0]


def decaying(task, **keys):
    """Each leaf that decays, as (matrices, inputs, outputs) if Muon takes it."""
    plan, found = plan_of(task, **keys), {}
    assert plan.update_rule.guess_warning(plan.model.trained) is None
    assert not plan.model.layout.overwritten
    for name in plan.model.trained:
        role, shape = plan.update_rule.roles[name], plan.parallel.partitions[name].shape
        if matrix := role.hidden_matrix:
            inputs, outputs = (math.prod(shape[axis] for axis in side) for side in matrix)
            found[short_name(name)] = (math.prod(shape) // inputs // outputs, inputs, outputs)
        elif role.can_decay:
            found[short_name(name)] = ADAM
    return found


def times(count, expected):
    return {name: m if m is ADAM else (count * m[0], *m[1:]) for name, m in expected.items()}


def total(outputs):
    return sum(leaf.mean() for leaf in jax.tree.leaves(outputs))


def attention(name):
    return {f"{name}/{part}/kernel": (1, 6, 8) for part in ("query", "key", "value")} | {
        f"{name}/out/kernel": (1, 8, 6)
    }


FLAX = attention("attend") | {
    "dense/kernel": (1, 6, 9),
    "one/kernel": (1, 6, 1),
    "general/kernel": (1, 30, 12),
    "conv1/kernel": (1, 18, 4),
    "conv2/kernel": (1, 6, 4),
    "up/kernel": (1, 12, 4),
    "words/embedding": ADAM,
}


class NnxLayers(nnx.Module):
    def __init__(self, key):
        rngs = {"rngs": nnx.Rngs(key)}
        self.attend = nnx.MultiHeadAttention(2, 6, 8, decode=False, normalize_qk=True, **rngs)
        self.dense, self.one = nnx.Linear(6, 9, **rngs), nnx.Linear(6, 1, **rngs)
        self.general = nnx.LinearGeneral((5, 6), (3, 4), axis=(1, 2), **rngs)
        self.einsum = nnx.Einsum("bta,ahk->bthk", (6, 2, 4), (2, 4), **rngs)
        self.conv1, self.conv2 = nnx.Conv(6, 4, 3, **rngs), nnx.Conv(1, 4, (2, 3), **rngs)
        self.up = nnx.ConvTranspose(6, 4, 2, 2, transpose_kernel=True, **rngs)
        self.words = nnx.Embed(11, 6, **rngs)
        self.a, self.c = nnx.LayerNorm(6, **rngs), nnx.RMSNorm(6, **rngs)
        self.d, self.e = nnx.GroupNorm(6, 2, **rngs), nnx.PReLU()
        self.lora = nnx.LoRA(6, 2, 9, **rngs)

    def __call__(self, x, ids):
        x = self.e(self.d(self.c(self.a(x + self.words(ids)))))
        layers = self.attend, self.dense, self.one, self.general, self.einsum, self.conv1, self.up
        extra = self.conv2(x[..., None]), self.words.attend(x), self.lora(x)
        return total([[layer(x) for layer in layers], extra])


NNX = FLAX | {"einsum/kernel": (1, 6, 8), "lora/lora_a": (1, 6, 2), "lora/lora_b": (1, 2, 9)}


class LinenLayers(linen.Module):
    @linen.compact
    def __call__(self, x, ids):
        x += linen.Embed(11, 6, name="words")(ids)
        x = linen.LayerNorm(feature_axes=(1, 2), name="a")(linen.GroupNorm(2, name="c")(x))
        layers = [
            linen.MultiHeadDotProductAttention(2, qkv_features=8, name="attend"),
            linen.Dense(9, name="dense"),
            linen.Dense(1, name="one"),
            linen.DenseGeneral((3, 4), axis=(1, 2), name="general"),
            linen.Einsum((2, 4, 6), "bta,hka->bthk", name="einsum"),
            linen.Conv(4, 3, name="conv1"),
            linen.ConvTranspose(4, (2,), name="up"),
            linen.ConvLocal(4, (2,), padding="VALID", name="local"),
            linen.WeightNorm(linen.Dense(3, name="normed")),
            linen.RNN(linen.OptimizedLSTMCell(3, name="cell")),
        ]
        conv2 = linen.Conv(4, (2, 3), name="conv2")(x[..., None])
        return x * total([[layer(x) for layer in layers], conv2]), None


LINEN = (
    FLAX
    | {"einsum/kernel": (1, 6, 8), "local/kernel": (4, 12, 4), "normed/kernel": (1, 6, 3)}
    | {f"cell/i{gate}/kernel": (1, 6, 3) for gate in "ifgo"}
    | {f"cell/h{gate}/kernel": (1, 3, 3) for gate in "ifgo"}
)


def equinox_layers(key):
    return {
        "attend": eqx.nn.MultiheadAttention(2, 6, qk_size=4, use_query_bias=True, key=key),
        "dense": eqx.nn.Linear(6, 9, key=key),
        "one": eqx.nn.Linear(6, "scalar", key=key),
        "conv": eqx.nn.Conv2d(1, 4, (2, 3), key=key),
        "point": eqx.nn.Conv1d(5, 4, 1, key=key),
        "up": eqx.nn.ConvTranspose1d(5, 4, 2, key=key),
        "normed": eqx.nn.WeightNorm(eqx.nn.Linear(6, 3, key=key)),
        "cell": eqx.nn.GRUCell(6, 3, key=key),
        "words": eqx.nn.Embedding(11, 6, key=key),
        "embedded": eqx.nn.LayerNorm((5, 6)),
        "a": eqx.nn.RMSNorm(6),
        "c": eqx.nn.GroupNorm(1, 5),
    }


def call_equinox(layers, x, ids):
    def one_example(x, ids):
        x = layers["c"](layers["embedded"](x + jax.vmap(layers["words"])(ids)))
        rows = [jax.vmap(layers[name])(x) for name in ("a", "dense", "one", "normed")]
        last, _ = jax.lax.scan(lambda h, row: (layers["cell"](row, h), None), jnp.zeros(3), x)
        convolved = layers["conv"](x[None]), layers["point"](x), layers["up"](x)
        return rows, last, convolved, layers["attend"](x, x, x, inference=True)

    return total(jax.vmap(one_example)(x, ids))


EQUINOX = {
    "attend/query_proj/weight": (1, 6, 8),
    "attend/key_proj/weight": (1, 6, 8),
    "attend/value_proj/weight": (1, 6, 6),
    "attend/output_proj/weight": (1, 6, 6),
    "dense/weight": (1, 6, 9),
    "one/weight": (1, 6, 1),
    "conv/weight": (1, 6, 4),
    "point/weight": (1, 5, 4),
    "up/weight": (1, 10, 4),
    "normed/layer/weight": (1, 6, 3),
    "cell/weight_ih": (1, 6, 9),
    "cell/weight_hh": (1, 3, 9),
    "words/weight": ADAM,
}


def nnx_task(stacking):
    def init(rng):
        return nnx.vmap(NnxLayers)(jax.random.split(rng, LAYERS)) if stacking else NnxLayers(rng)

    def loss(model, x, ids):
        if stacking == "scan":
            step = nnx.remat(lambda x, layer: x * layer(x, ids))
            return nnx.scan(step, out_axes=nnx.Carry)(x, model).mean()
        return nnx.vmap(lambda layer: layer(x, ids))(model).mean() if stacking else model(x, ids)

    return Task(init, loss, DATA)


def linen_task(stacking):
    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    lift = {
        None: lambda module: module,
        "scan": functools.partial(linen.scan, in_axes=linen.broadcast, length=LAYERS, **axes),
        "vmap": functools.partial(linen.vmap, in_axes=None, axis_size=LAYERS, **axes),
    }
    model = lift[stacking](LinenLayers)()
    return Task(
        init=lambda rng: model.init(rng, *map(jnp.asarray, DATA.values())),
        loss=lambda variables, x, ids: model.apply(variables, x, ids)[0].mean(),
        train_data=DATA,
    )


def equinox_task(stacking):
    def init(rng):
        keys = jax.random.split(rng, LAYERS)
        return eqx.filter_vmap(equinox_layers)(keys) if stacking else equinox_layers(rng)

    def loss(model, x, ids):
        arrays, rest = eqx.partition(model, lambda leaf: np.ndim(leaf) > 0)

        def call(own, x):
            return call_equinox(eqx.combine(own, rest), x, ids)

        if stacking == "scan":
            return jax.lax.scan(lambda x, own: (x * call(own, x), None), x, arrays)[0].mean()
        return jax.vmap(call, (0, None))(arrays, x).mean() if stacking else call(arrays, x)

    return Task(init, loss, DATA)


LIBRARIES = {"nnx": (nnx_task, NNX), "linen": (linen_task, LINEN)}
LIBRARIES["equinox"] = (equinox_task, EQUINOX)
STACKINGS = [None, *(pytest.param(way, marks=pytest.mark.slow) for way in ("scan", "vmap"))]


@pytest.mark.parametrize("stacking", STACKINGS)
@pytest.mark.parametrize("library", LIBRARIES)
def test_stock_layers_are_the_matrices_that_they_are_and_no_norm_or_bias_decays(library, stacking):
    build, expected = LIBRARIES[library]
    assert decaying(build(stacking)) == times(LAYERS if stacking else 1, expected)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("gpt2", {}), ("llama", {"scan": True, "remat": True, "qkv_bias": True, "qk_norm": True})],
)
def test_the_language_model_decays_its_kernels_and_tables(architecture, changes):
    config, tokens = tiny_config(architecture, **changes), np.zeros((8, 6), np.int32)
    data = {"tokens": tokens, "targets": tokens, "mask": tokens == 0}
    task = Task(lambda rng: Transformer(config, nnx.Rngs(rng)), lm_loss, data)
    expected = {}
    for name, split in plan_of(task).parallel.partitions.items():
        if name.startswith("blocks") and name.endswith("kernel"):
            expected[name] = (1, *split.shape)[-3:]
        elif name.endswith(("embedding", "kernel")):
            expected[name] = ADAM
    assert decaying(task, precision="bfloat16") == expected


def spectral(w, x):
    u = jax.lax.stop_gradient(jnp.ones(9) @ w.T)
    return x @ (w / jnp.linalg.norm(u @ w))


def in_a_loop(stack, x):
    return jax.lax.fori_loop(0, 2, lambda i, x: x * stack["g"][i] @ stack["w"][i], x)


def generated(p, rng):
    return jax.random.normal(rng, (8, 6)) @ p["w"][0] * p["g"][0] @ p["w"][1]


def modulated(p, x):
    kernels = p["w"] * x[:, 0, None, None, :, None]
    kernels *= jax.lax.rsqrt((kernels**2).sum((1, 2, 3), keepdims=True))

    def convolve(image, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(image, kernel, (1, 1), "SAME", None, None, layout)

    return jax.vmap(convolve)(x[:, None, None], kernels)


STACK = {"w": (2, 6, 6), "g": (2, 6)}
HAND_WRITTEN = {
    "a matrix named like a bias": ({"b": (6, 9)}, lambda p, x: x @ p["b"], {"b": (1, 6, 9)}),
    "a transposed matrix": ({"w": (9, 6)}, lambda p, x: x @ p["w"].T, {"w": (1, 6, 9)}),
    "a head": ({"head": (6, 9)}, lambda p, x: x @ p["head"], {"head": ADAM}),
    "a spectral norm": ({"w": (6, 9)}, lambda p, x: spectral(p["w"], x), {"w": (1, 6, 9)}),
    "a bias under a spectral norm": (
        {"w": (5, 6)},
        lambda p, x: x + p["w"] / jnp.linalg.norm(p["w"] @ jnp.ones(6)),
        {},
    ),
    "a modulated convolution": ({"w": (3, 3, 6, 4)}, modulated, {"w": (1, 54, 4)}),
    "multiply and sum": (
        {"w": (6, 9)},
        lambda p, x: (x[..., None] * p["w"]).sum(-2),
        {"w": (1, 6, 9)},
    ),
    "a state space's rates": (
        {"A": (6, 4)},
        lambda p, x: jnp.exp(x[..., None] * p["A"]).sum(2),
        {},
    ),
    "a scale of two axes": ({"g": (5, 6)}, lambda p, x: (x * p["g"]).sum(-1), {}),
    "a network of constants": (
        {"w": (2, 4), "bias": (1, 4), "v": (4, 6)},
        lambda p, x: x + jnp.tanh(jnp.ones((5, 2)) @ p["w"] + p["bias"]) @ p["v"],
        {"w": (1, 2, 4), "v": (1, 4, 6)},
    ),
    "an ensemble of stacks": (
        {"w": (3, 5, 6, 4)},
        lambda p, x: jax.vmap(lambda w: jnp.einsum("bta,tak->btk", x, w))(p["w"]),
        {"w": (15, 6, 4)},
    ),
    "experts in a ragged product": (
        {"w": (2, 6, 4)},
        lambda p, x: jax.lax.ragged_dot(x[0], p["w"], jnp.array([2, 3])),
        {"w": (2, 6, 4)},
    ),
    "a stack in a loop": (STACK, in_a_loop, {"w": (2, 6, 6)}),
    "a generator": (STACK, generated, {"w": (2, 6, 6)}),
    "a branch": (
        {"w": (9, 6)},
        lambda p, x: jax.lax.cond(
            x.sum() > 0, lambda: x @ p["w"].T, lambda: jnp.ones((*x.shape[:2], 9))
        ),
        {"w": (1, 6, 9)},
    ),
    "merged low-rank factors": (
        {"w": (9, 6), "a": (2, 6), "c": (9, 2)},
        lambda p, x: x @ (p["w"] + p["c"] @ p["a"]).T,
        {"w": (1, 6, 9), "a": (1, 6, 2), "c": (1, 2, 9)},
    ),
    "heads before the inputs": (
        {"w": (2, 6, 4)},
        lambda p, x: jnp.einsum("bta,hak->bthk", x, p["w"]),
        {"w": (1, 6, 8)},
    ),
    "experts that each token picks": (
        {"w": (3, 6, 4), "bias": (3, 4)},
        lambda p, x, ids: jnp.einsum("bta,btak->btk", x, p["w"][ids]) + p["bias"][ids],
        {"w": (3, 6, 4)},
    ),
    "positions and a class token": (
        {"positions": (9, 6), "token": (1, 1, 6), "w": (6, 9)},
        lambda p, x: (
            jnp.concatenate([p["token"].repeat(len(x), 0), x + p["positions"][:5]], 1) @ p["w"]
        ),
        {"positions": ADAM, "w": (1, 6, 9)},
    ),
}


def task_of(shapes, function):
    @functools.wraps(function)
    def loss(*arguments, **named):
        return function(*arguments, **named).mean()

    return Task(lambda rng: {name: jnp.ones(shape) for name, shape in shapes.items()}, loss, DATA)


@pytest.mark.parametrize("microbatch_size", [1, 8])
@pytest.mark.parametrize("case", HAND_WRITTEN)
def test_a_weight_is_known_by_its_use(case, microbatch_size):
    shapes, function, expected = HAND_WRITTEN[case]
    assert decaying(task_of(shapes, function), microbatch_size=microbatch_size) == expected


def test_weights_in_an_unknown_operation_go_by_shape_and_name_and_are_pointed_out():
    def solved(p, x):
        return jax.lax.linalg.triangular_solve(p["w"], x[0]) + p["scale"].sum()

    task = task_of({"w": (6, 6), "scale": (2, 6)}, solved)
    rule = plan_of(task).update_rule
    assert (rule.decays("w"), rule.decays("scale")) == (True, False)
    assert "whether w, scale are matrices" in rule.guess_warning(["w", "scale"])
    plain = dataclasses.replace(rule, spec=parse_spec({"task": "task.py:build"} | job()))
    assert plain.guess_warning(["w", "scale"]) is None


def test_fsdp_cuts_muons_stacks_by_layers_and_leaves_an_attention_kernel_as_it_lies():
    def attend(p, x):
        return jnp.einsum("bta,ahk->bthk", x @ p["stack"][:, 0] @ p["stack"][:, 1], p["heads"])

    task = task_of({"stack": (6, 2, 6), "heads": (6, 4, 4)}, attend)
    splits = plan_of(task, devices=2, strategy="fsdp").update_rule.partitions
    assert (splits["stack"].fsdp_axis, splits["heads"].fsdp_axis) == (1, 1)


def test_check_shows_what_decays_and_what_muon_takes():
    task = task_of(STACK | {"head": (6, 9)}, lambda p, x: in_a_loop(p, x) @ p["head"])

    def report(task, **keys):
        return check(task, parse_spec({"task": "task.py:build"} | job(**keys)))

    def rows(report):
        return [line.split() for line in check_report(report).splitlines()[:4]]

    muon = report(task, optimizer=MUON)
    found = {leaf["name"]: (leaf["decays"], leaf["muon"]) for leaf in muon["parameters"]}
    stack = {"matrices": 2, "inputs": 6, "outputs": 6}
    assert found == {"g": (False, None), "head": (False, None), "w": (True, stack)}
    header, *_, last = rows(muon)
    assert header == ["PARAMETER", "SHAPE", "ROLE", "DECAYS", "MUON", "SHARDING"]
    assert " ".join(last).endswith("trained yes 2 of 6 -> 6 replicated")

    adamw = report(task, optimizer={"weight_decay": 0.1}, freeze=["w"])
    assert [row[-2] for row in rows(adamw)] == ["DECAYS", "no", "yes", "no"]
