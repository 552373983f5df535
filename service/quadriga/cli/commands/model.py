"""The commands that run a model on this machine, each in a child process that loads JAX."""

import enum
import functools
import operator
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from quadriga.cli.children import PYTHON_MODULE, Child, ChildDiedError
from quadriga.cli.connection import ClusterOrHome
from quadriga.cli.options import AsJson, JobFile, JobId, Overrides
from quadriga.cli.terminal import model_text, sweep_text
from quadriga.cli.terminal.consent import Trust, ask_to_run_here
from quadriga.cli.terminal.output import EXIT_BAD_INPUT, note, show, show_result
from quadriga.wire.errors import InputError, suggest
from quadriga.wire.jobs.spec import JOB_ID, JobSpec, spec_to_dict
from quadriga.wire.security.credentials import CREDENTIAL_VARIABLES

LanguageModel = Annotated[
    str,
    typer.Argument(
        metavar="CHECKPOINT", help="A checkpoint of `task: lm`, or a Hugging Face name or folder."
    ),
]
AveragedWeights = Annotated[
    bool | None,
    typer.Option("--ema/--no-ema", help="The averaged weights. Default: if the job kept any."),
]
BaseModel = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="Where a LoRA job's base model is. Default: where it was."),
]


class WeightType(enum.StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


def check(
    job_file: JobFile,
    overrides: Overrides = None,
    eager: Annotated[
        bool,
        typer.Option("--eager", help="Run one microbatch unjitted, so that breakpoint() works."),
    ] = False,
    compiles: Annotated[
        bool, typer.Option("--compile/--no-compile", help="Compile the step for XLA's own figure.")
    ] = True,
    device_memory: Annotated[
        float | None,
        typer.Option(
            metavar="GB", min=0.001, max=1e6, help="Name a setting that fits in this much."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Trace a job without training it: its parameters, memory, metrics and mistakes."""
    # Imported here so that the other commands do not pay for YAML and tar.
    from quadriga.client.submission import prepare
    from quadriga.wire.jobs.trial_specs import probes, trial_spec

    spec = prepare(job_file, overrides=overrides or ()).spec
    parameters = probes(spec.sweep)[0] if spec.sweep else {}
    job = trial_spec(spec, parameters) if spec.sweep else spec
    request: dict[str, Any] = {"job": spec_to_dict(job), "eager": eager, "compiles": compiles}
    request["device_bytes"] = device_memory and round(device_memory * 1e9)
    report = _run("quadriga.train.tools.check", request, job_file.parent, job.env, as_json)
    if spec.sweep:
        report["sweep"] = _sweep_report(spec, parameters, report)
    show_result(report, as_json, model_text.eager_report if eager else model_text.check_report)
    if spec.sweep and not as_json:
        show(f"\n{sweep_text.check_text(report['sweep'])}")


def _sweep_report(
    spec: JobSpec, checked: Mapping[str, Any], trial: Mapping[str, Any]
) -> dict[str, Any]:
    """Raises InputError if the report on a `trial` shows that nothing could rank them."""
    sweep, metrics = spec.sweep, trial.get("metrics")
    assert sweep
    # An on_eval that was not tried may yet report the metric.
    is_known = metrics and not any("on_eval was not tried" in w for w in trial["warnings"])
    if metrics and is_known and sweep.metric not in metrics:
        raise InputError(
            f"sweep.metric is {sweep.metric!r}, which the job does not report. "
            f"{suggest(sweep.metric, metrics)}"
        )
    return {
        "trials": sweep.total,
        "method": sweep.method,
        "metric": sweep.metric,
        "mode": sweep.direction,
        "stops_early": sweep.stop_early,
        "checked": checked,
    }


def explain(
    target: ClusterOrHome,
    id: JobId,
    step: Annotated[int, typer.Option(metavar="N", min=1, help="The step to look into.")],
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Replay a step on this machine, and name the examples and the layer behind it."""
    from quadriga.wire.bundles.archive import unpack

    with target.connect() as client:
        job = client.find_job(id).status()
        if step > job.step:
            raise InputError(f"Job {job.id} has only reached step {job.step}.")
        if (origin := job.forked_from) and step <= origin.step:
            raise InputError(
                f"Job {job.id} has step {step} from its parent. Use `quadriga explain {origin.id}`."
            )
        is_trusted = trust or client.is_own(job)
        bundle = client.bundle(job.bundle_digest) if job.bundle_digest else None
        recorded = client.job(job.id).iter_metrics(after_step=step - 1)
        recorded_loss = next(recorded, {}).get("loss")
    if not is_trusted:
        ask_to_run_here(job)
    request = {
        # The job started from this checkpoint, and its folder may have gained newer ones since.
        "job": job.spec | ({"init_from": job.init_from} if job.init_from else {}),
        "step": step,
        "location": job.checkpoint_location,
        "microbatch_size": job.microbatch_size,
        "devices": job.attempts[-1].devices,
        "forked_at": origin.step if origin else 0,
    }
    note(f"Replaying job {job.id} up to step {step} from the nearest checkpoint.")
    with tempfile.TemporaryDirectory() as folder:
        if bundle:
            unpack(bundle, Path(folder))
        env = job.spec.get("env", {})
        report = _run("quadriga.train.tools.explain", request, Path(folder), env, as_json)
    report["recorded_loss"] = recorded_loss
    show_result(report, as_json, model_text.explain_report)


def sample(
    invocation: typer.Context,
    checkpoint: LanguageModel,
    prompt: Annotated[
        str, typer.Option(metavar="TEXT", help="The text to continue, or a chat's first message.")
    ] = "",
    chat: Annotated[
        bool, typer.Option("--chat", help="Hold a conversation, with a message on each line.")
    ] = False,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A chat's system turn.")
    ] = None,
    chat_template: Annotated[
        str | None, typer.Option(metavar="FILE", help="As in args. Default: the model's.")
    ] = None,
    tokens: Annotated[
        int, typer.Option(metavar="N", min=1, help="Tokens to add, or the most in a reply.")
    ] = 400,
    temperature: Annotated[
        float, typer.Option(metavar="T", min=0, help="0 takes the likeliest token.")
    ] = 0.8,
    top_k: Annotated[
        int, typer.Option(metavar="K", min=0, help="Choose among the K likeliest. 0: among all.")
    ] = 0,
    top_p: Annotated[
        float,
        typer.Option(metavar="P", help="Choose among the likeliest that sum to P."),
    ] = 1.0,
    seed: Annotated[int, typer.Option(metavar="N", min=0, max=2**32 - 1)] = 0,
    base: BaseModel = None,
    as_json: AsJson = False,
) -> None:
    """Generate text from a language model's checkpoint, or chat with it."""
    if not 0 < top_p <= 1:
        raise InputError(f"--top-p is {top_p}. Use a number above 0, up to 1.")
    if not chat and (system, chat_template) != (None, None):
        raise InputError("--system and --chat-template are for a conversation. Add --chat.")
    # A chat's replies are printed as they are drawn.
    to_text = None if chat else operator.itemgetter("text")
    _run_lm_tool("quadriga.lm.tools.sample", invocation, to_text)


def evaluate(
    invocation: typer.Context,
    checkpoint: LanguageModel,
    data: Annotated[list[str], typer.Argument(metavar="DATA...", help="Whatever args.data takes.")],
    held_out: Annotated[
        bool, typer.Option("--held-out", help="Only the part that a job on DATA does not train on.")
    ] = False,
    context: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Tokens in a row. Default: the model's.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Measure about N, evenly spaced.")
    ] = None,
    ema: AveragedWeights = None,
    base: BaseModel = None,
    text_field: Annotated[str | None, typer.Option(metavar="NAME", help="As in args.")] = None,
    prompt_field: Annotated[str | None, typer.Option(metavar="NAME", help="As in args.")] = None,
    completion_field: Annotated[
        str | None, typer.Option(metavar="NAME", help="As in args.")
    ] = None,
    chat_template: Annotated[str | None, typer.Option(metavar="FILE", help="As in args.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure a language model's loss and perplexity on a data set."""
    _run_lm_tool("quadriga.lm.tools.evaluate", invocation, model_text.evaluate_report)


def export(
    invocation: typer.Context,
    checkpoint: LanguageModel,
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="A new or empty folder.")],
    ema: AveragedWeights = None,
    dtype: Annotated[WeightType, typer.Option(help="The type to store.")] = WeightType.FLOAT32,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write a LoRA job's adapters alone, for PEFT.")
    ] = False,
    base: BaseModel = None,
    as_json: AsJson = False,
) -> None:
    """Write a language model and its tokenizer as a folder that `transformers` loads."""
    to_text = functools.partial(model_text.export_report, dtype=dtype)
    _run_lm_tool("quadriga.lm.tools.export", invocation, to_text)


def _run_lm_tool(
    module: str, invocation: typer.Context, to_text: Callable[[Any], str] | None
) -> None:
    """Passes the command's parameters to the tool by name, and shows its result."""
    request = dict(invocation.params)
    as_json = request.pop("as_json")
    if JOB_ID.fullmatch(id := request["checkpoint"]) and not Path(id).exists():
        raise InputError(
            f"{id} looks like an id, and this takes a checkpoint's path. `quadriga status {id}` "
            "shows that of a job, or of a sweep's best trial."
        )
    result = _run(module, request, Path(), {}, as_json)
    if as_json or to_text:
        show_result(result, as_json, to_text or str)


def _run(
    module: str, request: Mapping[str, Any], folder: Path, env: Mapping[str, str], as_json: bool
) -> dict[str, Any]:
    """Runs a tool in `folder`, on this terminal, so that a task's breakpoint() works."""
    child = Child(
        [*PYTHON_MODULE, "quadriga.agent.processes.launcher", module],
        # A job's libraries may log or upload their environment.
        env={k: v for k, v in os.environ.items() if k not in CREDENTIAL_VARIABLES} | dict(env),
        cwd=folder,
        stdout=sys.stderr if as_json else None,
    )
    if (result := child.call(request)) is not None:
        return result
    if child.returncode == os.EX_CONFIG:
        raise typer.Exit(EXIT_BAD_INPUT)  # The launcher has said which library cannot be imported.
    raise ChildDiedError(f"The model's process ended with status {child.returncode}.")
