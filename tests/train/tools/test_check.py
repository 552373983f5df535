import json
import re
import subprocess
import sys
import textwrap

import jax
import pytest

from quadriga.cli.terminal.model_text import check_report
from quadriga.train import Task, TaskError, fit
from quadriga.train.core.errors import user_traceback
from quadriga.train.run.task_loader import load_task
from quadriga.train.tools import check as check_module
from quadriga.train.tools.check import check, run_eagerly
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import parse_spec

TASK = """\
import jax, jax.numpy as jnp, numpy as np
from flax import nnx
from jax.tree_util import Partial
from quadriga.train import Mean, Task
x = np.linspace(-1, 1, 48, dtype=np.float32).reshape(16, 3)
y = x.sum(1)
data = dict(x=x, y=y)
def init(rng):
    return dict(w=jnp.zeros(3))
def loss(model, x, y):
    return jnp.mean((x @ model["w"] - y) ** 2)
def build():
    return Task(init, loss, data, eval_data=data)
{changes}
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Loads the task above, with some of its definitions replaced."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(changes="", **keys):
        (tmp_path / "mine.py").write_text(TASK.format(changes=textwrap.dedent(changes)))
        spec = parse_spec({"task": "mine.py:build", "steps": 2, "batch_size": 8} | keys)
        return load_task(spec), spec

    return load


def marked_line(tmp_path):
    lines = (tmp_path / "mine.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith("# here"))


MISTAKES = {
    "a loss that is not a scalar": (
        """
        def loss(model, x, y):
            error = x @ model["w"] - y
            return (  # here
                error**2
            )
        """,
        r"has shape \(8,\).*\.mean\(\)",
    ),
    "two candidates for the model": (
        """
        def loss(model, inputs, y):  # here
            return 0.0
        """,
        r"model, inputs\. Leave one.*\(x, y\)",
    ),
    "no candidate for the model": (
        """
        def loss(x, y):  # here
            return 0.0
        """,
        "no parameter of the loss is left to receive the model. Add one",
    ),
    "integer parameters in a tree": (
        """
        def init(rng):
            return dict(w=jnp.array([1, 2, 3]))  # here
        """,
        "w is int32.*floating point",
    ),
    "an integer nnx.Param": (
        """
        def init(rng):
            return nnx.Dict(v=nnx.Param(jnp.ones(3)), w=nnx.Param(jnp.arange(3)))  # here
        """,
        "w is int32.*floating point",
    ),
    "a field that does not exist": (
        """
        def loss(model, batch):
            targets = batch["ys"]  # here
            return 0.0
        """,
        "no numeric field 'ys'.*Did you mean 'y'",
    ),
    "fields of unequal length": (
        """
        def build():
            return Task(init, loss, dict(x=x, y=y[:15]))  # here
        """,
        "x has 16 rows, y has 15 rows. Give every field",
    ),
    "a nested field with a constant": (
        """
        def build():
            return Task(init, loss, dict(x=dict(left=x, right=1), y=y))  # here
        """,
        "a dict in the field 'x' that lacks a value",
    ),
    "a Python if on a traced value": (
        """
        def loss(model, x, y):
            error = jnp.mean(x @ model["w"] - y)
            if error > 0:  # here
                return error
            return -error
        """,
        "Python `if`.*jnp.where",
    ),
    "a Python number from a traced value": (
        """
        def loss(model, x, y):
            error = jnp.mean(x @ model["w"] - y)
            return error, dict(error=float(error))  # here
        """,
        r"Drop float\(\)",
    ),
    "NumPy on a traced value": (
        """
        def loss(model, x, y):
            error = np.square(x @ model["w"] - y)  # here
            return error.mean()
        """,
        "jax.numpy",
    ),
    "an aux that is not numeric": (
        """
        def loss(model, x, y):
            return jnp.mean(x @ model["w"]), dict(note="fine")  # here
        """,
        "'note' is a str, which is not numeric. Return numbers",
    ),
    "an aux with a built-in name": (
        """
        def loss(model, x, y):
            return jnp.mean(x @ model["w"]), dict(grad_norm=1.0)  # here
        """,
        "'grad_norm' belongs to a built-in metric. Rename",
    ),
    "an aux with a very long name": (
        """
        def loss(model, x, y):
            return jnp.mean(x @ model["w"]), dict([("n" * 300, 1.0)])  # here
        """,
        "is over 251 characters. Rename",
    ),
    "an aux with too many values": (
        """
        def loss(model, x, y):
            return jnp.mean(x @ model["w"]), [1.0] * 1001  # here
        """,
        "aux has 1,001 values, and may have 1,000",
    ),
    "a bare array in an NNX container": (
        """
        def init(rng):
            layer = nnx.Linear(3, 1, rngs=nnx.Rngs(rng))
            model = nnx.Sequential(layer, Partial(jnp.add, jnp.ones(1)))  # here
            return model
        """,
        r"nnx\.data\(Partial",
    ),
    "a fixed size that the rest of the evaluation data does not have": (
        """
        def loss(model, x, y):  # here
            return jnp.mean(x.reshape(8, 3) @ model["w"])
        def build():
            return Task(init, loss, data, eval_data=data, eval_size=11)
        """,
        r"(?s)last 3 examples of eval_data.*eval_size=8",
    ),
    "a mistake that only evaluation meets": (
        """
        def loss(model, x, y, train):
            error = (x @ model["w"] - y) ** 2
            return error.mean() if train else error  # here
        """,
        "must be a scalar",
    ),
}


@pytest.mark.parametrize("run", ["check", "trainer"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_with_its_line_and_its_fix(job, tmp_path, mistake, run):
    changes, fix = MISTAKES[mistake]
    task, spec = job(changes)
    with pytest.raises(InputError) as raised:
        if run == "check":
            check(task, spec)
        else:
            fit(task, steps=2, batch_size=8, resources={"devices": 1})
    message = user_traceback(raised.value)
    assert message.startswith(f"mine.py:{marked_line(tmp_path)}: ")
    assert re.search(fix, message)
    assert not re.search("Tracer|site-packages|Traceback|jaxpr", message)


def test_the_tasks_own_exception_keeps_only_the_users_frames(job):
    task, spec = job("def loss(model, x, y):\n    return jnp.dot(x.T, model['w']).mean()")
    with pytest.raises(TypeError) as raised:
        check(task, spec)
    frames = re.findall(r'File "(.*?)"', user_traceback(raised.value))
    assert frames[-1].endswith("mine.py")
    assert not [frame for frame in frames if re.search("/(jax|quadriga/train)/", frame)]


def test_the_report_says_what_trains_what_it_takes_and_what_it_measures(job):
    changes = """
        def init(rng):
            return dict(w=jnp.zeros(3), old=jnp.ones(5), idle=jnp.ones(7))
        def loss(model, x, y):
            return Mean((x @ model["w"] + model["old"].sum() - y) ** 2), dict(size=y)
    """
    report = check(*job(changes, freeze=["old"], resources={"devices": 64}, batch_size=128))
    roles = {leaf["name"]: (leaf["role"], leaf["shape"]) for leaf in report["parameters"]}
    assert roles == {"w": ("trained", [3]), "old": ("frozen", [5]), "idle": ("no gradient", [7])}
    assert (report["devices"], report["microbatch_size"]) == (64, 2)
    memory = report["bytes_per_device"]
    assert (memory["model"], memory["gradients"], memory["batch"]) == (15 * 4, 3 * 4, 2 * 4 * 4)
    assert memory["optimizer"] == 2 * 3 * 4 + 4
    assert {"loss", "size", "grad_norm/w", "grad_noise_scale", "eval/size"} < {*report["metrics"]}
    (warning,) = report["warnings"]
    assert "no gradient reaches idle," in warning


@pytest.mark.parametrize(
    ("returned", "is_mean"),
    [
        ("error.mean()", True),
        ("error.mean() + 0.1 * jnp.sum(model['w'] ** 2) + 1", True),
        ("(error + jax.random.normal(rng, error.shape) * 0.01).mean()", True),
        ("jnp.sqrt(error.mean())", False),
    ],
)
def test_a_plain_loss_that_is_not_a_mean_is_pointed_out(job, returned, is_mean):
    changes = f"""
        def loss(model, x, y, rng):
            error = (x @ model["w"] - y) ** 2
            return {returned}
    """
    warnings = check(*job(changes))["warnings"]
    assert ["not a mean" in warning for warning in warnings] == ([] if is_mean else [True])


def test_a_loss_that_draws_with_keys_of_its_own_is_not_taken_for_no_mean(job):
    changes = """
        def loss(model, x, y, step):
            noise = jax.random.uniform(jax.random.fold_in(jax.random.key(3), step), y.shape)
            strata = (noise + jnp.arange(len(y))) / len(y)
            return ((x @ model["w"] - y) ** 2 * (1 + strata / 4)).mean()
    """
    assert check(*job(changes))["warnings"] == []


def test_integers_beside_the_floats_are_pointed_out(job):
    changes = "def init(rng):\n    return dict(w=jnp.zeros(3), b=0, ids=jnp.arange(2))"
    (warning,) = check(*job(changes))["warnings"]
    assert "integer leaves are not trained: ids, b." in warning


def test_a_train_state_is_told_that_its_optimizer_is_not_used(job):
    changes = """
        import optax
        from flax.training.train_state import TrainState
        def init(rng):
            state = TrainState.create(apply_fn=None, params=jnp.zeros(3), tx=optax.adam(0.1))
            return {"state": state}
        def loss(model, x, y):
            return ((x @ model["state"].params - y) ** 2).mean()
    """
    (warning,) = check(*job(changes))["warnings"]
    assert "TrainState, whose `tx`" in warning


def test_sums_in_aux_are_pointed_out(job):
    changes = """
        from quadriga.train import Sum
        def loss(model, x, y):
            error = (x @ model["w"] - y) ** 2
            sums = {"near": (error < 1).sum(), "count": len(x)}
            others = {"mean": error.sum() / len(x), "total": Sum(error), "size": model["w"].sum()}
            return error.mean(), sums | others | {"worst": error.max(), "each": error}
    """
    (warning,) = check(*job(changes))["warnings"]
    assert "aux has sums over the examples: count, near." in warning


def test_a_model_too_large_for_this_machine_is_checked_by_its_shapes(job):
    changes = """
        def init(rng):
            return dict(w=jax.random.normal(rng, (3, 2**18, 2**18)))
        def loss(model, x, y):
            return jnp.mean(x @ model["w"].sum((1, 2)))
    """
    assert check_module.LARGEST_INITIALISED_MODEL < 3 * 2**36
    assert check(*job(changes))["bytes_per_device"]["model"] == 4 * 3 * 2**36


def test_the_eager_run_gives_the_loss_real_values(job):
    changes = """
        @jax.jit
        def loss(model, x, y):
            assert np.asarray(model["w"]).tolist() == [0, 0, 0]
            return 2.5, dict(rows=float(len(np.asarray(x))))
    """
    assert run_eagerly(*job(changes, microbatch_size=4))["values"] == {"loss": 2.5, "rows": 4}


def quadriga_check(tmp_path, *options, keys=""):
    (tmp_path / "job.yaml").write_text("{task: 'mine.py:build', steps: 2, batch_size: 8}")
    command = [sys.executable, "-m", "quadriga.cli", "check", tmp_path / "job.yaml", *options]
    return subprocess.run(command, input=keys, capture_output=True, text=True, cwd="/")


def test_the_command_stops_at_a_breakpoint_and_keeps_its_json_apart(job, tmp_path):
    job("def loss(model, x, y):\n    breakpoint()\n    return 1.0")
    finished = quadriga_check(tmp_path, "--eager", "--json", keys="p model['w'] + 7\nc\n")
    assert "[7., 7., 7.]" in finished.stderr
    assert json.loads(finished.stdout)["values"] == {"loss": 1.0}


def test_the_command_prints_a_table_and_refuses_a_batch_that_does_not_divide(job, tmp_path):
    job()
    assert re.search(r"w +float32\[3\] +trained +replicated", quadriga_check(tmp_path).stdout)
    refused = quadriga_check(tmp_path, "--set", "resources.devices=3")
    assert refused.returncode == 2
    assert "batch_size 8 does not divide among 3 devices. Use 6 or 9" in refused.stderr


@pytest.mark.parametrize("module", ["absent", "absent.tasks", "json.absent", "./mine"])
def test_a_module_that_cannot_be_found_gets_one_line(job, module):
    with pytest.raises(InputError, match=f"module {module} is neither installed nor in the job"):
        job(task=f"{module}:build")


def test_a_missing_import_of_the_tasks_own_module_keeps_its_name(job, tmp_path):
    (tmp_path / "needy.py").write_text("import absent")
    with pytest.raises(ModuleNotFoundError, match="absent"):
        job(task="needy:build")


def test_a_missing_import_fails_with_its_line_and_advice_on_images(job):
    with pytest.raises(ModuleNotFoundError) as raised:
        job("import absent")
    *_, line, error, advice = user_traceback(raised.value).splitlines()
    assert line.strip() == "import absent"
    assert error == "ModuleNotFoundError: No module named 'absent'"
    assert re.search(r"add it to their image.*--label image=NAME.*labels: {image: NAME}", advice)


def test_a_syntax_error_is_named_with_its_line(job, tmp_path):
    with pytest.raises(InputError) as raised:
        job("def build(:  # here")
    assert str(raised.value).startswith(f"mine.py:{marked_line(tmp_path)}: invalid syntax")


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ("nnx.Linear(3, 1, rngs=nnx.Rngs(0)), loss, data", "init must be a function of one"),
        ("init(None), loss, data", "init must be a function of one"),
        ("lambda: init(None), loss, data", "init must be a function of one"),
        ("init, 0.5, data", "loss is a float"),
        ("init, loss, data, after_update=lambda model: model", r"function of \(model, step\)"),
        ("init, loss, data, optimizer=optax.adam", r"such as optax\.adam\(1e-3\)"),
    ],
)
def test_a_field_of_the_wrong_kind_is_refused_where_the_task_is_made(job, tmp_path, arguments, fix):
    with pytest.raises(InputError, match=fix) as raised:
        job(f"import optax\ndef build():\n    return Task({arguments})  # here")
    assert str(raised.value).startswith(f"mine.py:{marked_line(tmp_path)}: ")


@pytest.mark.parametrize("wrap", ["jax.jit", "nnx.jit", "Partial"])
def test_a_wrapped_init_is_of_the_right_kind(job, wrap):
    assert check(*job(f"init = {wrap}(init)"))["parameters"][0]["trained"]


def test_fit_refuses_the_function_that_makes_a_task():
    with pytest.raises(InputError, match=r"fit\(build\(\)"):
        fit(lambda: None, steps=1, batch_size=1)


def test_a_loss_that_is_a_sum_is_refused_under_fsdp_too(job):
    summed = """
        def loss(model, x, y):
            return jnp.sum((x @ model["w"] - y) ** 2)
        """
    with pytest.raises(TaskError, match=r"mine.py:\d+: the loss is a sum.*\.mean\(\)"):
        check(*job(summed, parallelism={"strategy": "fsdp"}))


def test_a_kernel_that_needs_an_accelerator_leaves_out_only_xlas_figure(job):
    with_kernel = """
        from jax.experimental import pallas
        def copy(source, target):
            target[...] = source[...]
        def loss(model, x, y):
            x = pallas.pallas_call(copy, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
            return jnp.mean((x @ model["w"] - y) ** 2)
        """
    report = check(*job(with_kernel, resources={"platform": "gpu"}), jax.devices()[:1])
    assert report["parameters"]
    assert "xla_bytes_per_device" not in report
    assert "does not compile for this host's CPU" in report["warnings"][0]


def test_init_from_is_opened_compared_with_the_model_and_used_eagerly(job, tmp_path):
    solved = "def init(rng): return dict(w=jnp.ones(3))"
    fit(job(solved)[0], steps=1, batch_size=8, checkpoints=tmp_path / "base")
    keys = {"init_from": str(tmp_path / "base")}
    assert run_eagerly(*job(**keys))["values"]["loss"] < 1e-3
    assert not check(*job(**keys))["warnings"]
    with pytest.raises(TaskError, match=r"init_from .* do not fit this model: b was absent"):
        check(*job("def init(rng): return dict(w=jnp.ones(3), b=0.0)", **keys))
    with pytest.raises(InputError, match=r"init_from: .* is not a checkpoint"):
        check(*job(init_from=str(tmp_path)))
    assert "does not look up" in check(*job(init_from="3f9c2a7be014"))["warnings"][0]


def test_a_frozen_weight_that_is_given_narrow_counts_in_its_own_type(job):
    changes = """
    def build():
        init = lambda rng: dict(w=jnp.zeros(3), base=jnp.zeros(3))
        loss = lambda model, x, y: jnp.mean((x @ (model["w"] + model["base"]) - y) ** 2)
        return Task(init, loss, data, weights=lambda: dict(base=np.ones(3, jnp.bfloat16)))
    """
    report = check(*job(changes, freeze=["base"]))
    assert [leaf["dtype"] for leaf in report["parameters"]] == ["bfloat16", "float32"]
    assert report["bytes_per_device"]["model"] == 3 * 2 + 3 * 4


def test_a_tasks_preview_is_printed_with_what_is_learned_marked():
    def report(*parts):
        task = Task(
            lambda rng: {"w": jax.numpy.ones(())},
            lambda model, x: (model["w"] * x).mean(),
            {"x": jax.numpy.ones(4)},
            preview=lambda: parts,
        )
        return check_report(check(task, parse_spec({"task": "a:b", "steps": 1, "batch_size": 4})))

    shown = report(("Q: 2 + 2\nA:", False), (" 4", True), ("!" * 5000, False))
    assert "learned in [[ ]]:\n  Q: 2 + 2\n  A:[[ 4]]!!" in shown
    assert "!! (3,000 more characters) !!" in shown
    assert "One record" not in report()
    with pytest.raises(TaskError, match="preview must return pairs"):
        report("Q: 2 + 2")
