"""Refuses a swept argument that the task does not have, without running any of its code."""

import ast
import warnings
from collections.abc import Collection
from pathlib import Path

from quadriga.wire.errors import InputError, suggest
from quadriga.wire.jobs.spec import JobSpec

_SHARED = (
    "data eval_data prompt_field tokenizer architecture layers heads width context dropout "
    "pretrained kv_heads head_size mlp_width rope_theta tie_embeddings scan remat sliding_window "
    "lora adapter chat_template"
)
# A client may lack the workers' libraries, so it cannot import these tasks to ask them.
BUILT_IN_ARGUMENTS = {
    "lm": f"{_SHARED} eval_tokens text_field completion_field".split(),
    "dpo": f"{_SHARED} beta loss eval_pairs chosen_field rejected_field".split(),
    "grpo": (
        f"{_SHARED} reward generations max_new_tokens temperature top_k top_p beta stop "
        "reward_weights eval_prompts"
    ).split(),
}


def check_swept_arguments(spec: JobSpec, folder: Path | None) -> None:
    """Raises InputError. It passes whatever only running the task could tell."""
    swept = spec.sweep.parameters if spec.sweep else {}
    paths = [key for key in swept if key.startswith("args.")]
    if not paths or "task" in swept or (known := _arguments(spec.task, folder)) is None:
        return
    for path in paths:
        if (name := path.split(".")[1]) not in known:
            raise InputError(
                f"sweep.parameters has {path}, but the task {spec.task} has no argument "
                f"{name!r}. {suggest(name, known) if known else 'It takes none.'}"
            )


def _arguments(task: str, folder: Path | None) -> Collection[str] | None:
    source, _, name = task.rpartition(":")
    if not folder or not source.endswith(".py"):
        return BUILT_IN_ARGUMENTS.get(task)
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse((folder / source).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None
    # The name may mean something else in the end, if it is bound in more than one place.
    bindings = [node for node in ast.walk(module) if _binds(node, name)]
    match bindings:
        case [ast.FunctionDef(decorator_list=[], args=ast.arguments(kwarg=None) as found) as only]:
            if only in module.body:
                return [argument.arg for argument in (*found.args, *found.kwonlyargs)]
    return None


def _binds(node: ast.AST, name: str) -> bool:
    match node:
        case ast.Name(id=bound, ctx=ast.Store()):
            return bound == name
        case ast.FunctionDef(name=bound) | ast.ClassDef(name=bound):
            return bound == name
        case ast.alias():
            return (node.asname or node.name) == name
    return False
