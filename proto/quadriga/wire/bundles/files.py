"""Chooses the files of a job's folder that go into its bundle."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from pathspec import GitIgnoreSpec

from quadriga.wire.bundles.archive import HOW_TO_SHRINK, MAX_BUNDLE_FILES, unreadable
from quadriga.wire.errors import InputError
from quadriga.wire.jobs.spec import BUILT_IN_TASKS, JobSpec

_LM_FILE_ARGS = ("data", "eval_data", "tokenizer", "chat_template")
_LM_READS_BESIDE = {
    "*.bin": ("val.bin", "meta.pkl"),
    "*tokenizer*.json": ("tokenizer_config.json", "config.json", "chat_template.jinja"),
}

# The .gitignore files that apply, outermost first, each with its folder.
_Rules = tuple[tuple[Path, GitIgnoreSpec], ...]


def select(
    folder: Path | str,
    files: Sequence[str] = (),
    exclude: Iterable[Path] = (),
    named: Iterable[str] = (),
) -> dict[str, Path]:
    """Returns the files to pack, by their names in the bundle.

    `files` are patterns that narrow the choice. The `named` paths, and those that `files` spells
    out, are packed even if they are hidden or git-ignored.
    """
    root = Path(folder).resolve()
    if not root.is_dir():
        raise InputError(f"The job's folder {folder} does not exist.")
    excluded = frozenset(Path(path).resolve() for path in exclude)
    rules = _inherited_rules(root)
    chosen: dict[str, Path] = {}

    def add(paths: Iterable[Path]) -> bool:
        found = False
        for path in paths:
            chosen[path.relative_to(root).as_posix()] = path
            found = True
            if len(chosen) > MAX_BUNDLE_FILES:
                raise InputError(
                    f"{root} has more than {MAX_BUNDLE_FILES:,} files to send. {HOW_TO_SHRINK}"
                )
        return found

    try:
        if not files:
            add(_walk(root, rules, excluded))
        for pattern in files:
            if pattern.startswith("!"):
                unwanted = set(_pattern(pattern[1:]).match_files(chosen))
                chosen = {name: path for name, path in chosen.items() if name not in unwanted}
            elif not add(_matching(root, pattern, rules, excluded)):
                raise InputError(
                    f"files has {pattern!r}, which matches nothing in {root}. Wildcards skip "
                    "hidden and git-ignored files: spell those out."
                )
        for name in named:
            add(_spelled_out(root, name, excluded))
    except OSError as error:
        raise unreadable(error) from None
    return chosen


def named_paths(spec: JobSpec, folder: Path) -> list[str]:
    """Returns the paths in `folder` that the job's task and top-level args name."""
    texts = {f"args.{key}": value for key, value in spec.args.items()}
    if spec.task in BUILT_IN_TASKS:
        texts |= {f"args.{key}": _lm_files(spec.args.get(key), folder) for key in _LM_FILE_ARGS}
    texts["task"] = _source_files(spec.task, "task", folder)
    if spec.task == "grpo":
        texts["args.reward"] = _source_files(spec.args.get("reward"), "args.reward", folder)
    names = []
    for key, value in texts.items():
        for text in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(text, str) or text.startswith("/") or not _exists(folder, text):
                continue
            name = os.path.normpath(text)
            if name.split("/")[0] != "..":
                names.append(name)
            elif name != "..":
                raise InputError(
                    f"{key} names {text}, which is outside the job's folder and would not travel "
                    "with it. Move it in, link to it, or give its absolute path."
                )
    return [name for name in names if name != "."]


def _source_files(value: object, key: str, folder: Path) -> list[str]:
    """The files of the functions that `value` names, as in task.py:build or package.module:name."""
    files = []
    for text in value if isinstance(value, list | tuple) else [value]:
        source = text.rpartition(":")[0] if isinstance(text, str) else ""
        if source.endswith(".py"):
            if not os.path.isfile(folder / source):  # noqa: PTH113 - Path.is_file may raise
                raise InputError(f"{key} names {source}, but there is no such file in {folder}.")
            files.append(source)
        elif source:
            files.append(source.replace(".", "/") + ".py")
    return files


def _lm_files(value: object, folder: Path) -> list[str]:
    """Expands globs, and adds the files that `lm` reads beside data or a tokenizer."""
    if isinstance(value, dict):  # The sources of a mixture.
        paths = [source.get("path") for source in value.values() if isinstance(source, dict)]
        return [text for path in paths for text in _lm_files(path, folder)]
    texts = []
    for text in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(text, str) or text.startswith("/") or "\0" in text:
            continue
        if not _exists(folder, text):
            texts += sorted(glob.glob(text, root_dir=folder, recursive=True))  # noqa: PTH207
            continue
        path = PurePosixPath(text)
        beside = (names for pattern, names in _LM_READS_BESIDE.items() if path.match(pattern))
        texts += [text, *(str(path.with_name(name)) for name in next(beside, ()))]
    return texts


def _matching(root: Path, pattern: str, rules: _Rules, excluded: frozenset[Path]) -> Iterator[Path]:
    name = os.path.normpath(pattern)
    if name == ".":
        return _walk(root, rules, excluded)
    if name.split("/")[0] not in ("", "..") and _exists(root, name):
        return _spelled_out(root, name, excluded)
    wanted = _pattern(pattern)
    return (p for p in _walk(root, rules, excluded) if wanted.match_file(p.relative_to(root)))


def _pattern(text: str) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines([text.removeprefix("./")])
    except ValueError:
        raise InputError(f"files has {text!r}, which is not a pattern as in .gitignore.") from None


def _spelled_out(root: Path, name: str, excluded: frozenset[Path]) -> Iterator[Path]:
    path = root / name
    if path.resolve() in excluded:
        return
    if path.is_dir():
        yield from _walk(path, (), excluded)
    elif path.is_file():
        yield path


def _walk(
    folder: Path, rules: _Rules, excluded: frozenset[Path], entered: tuple[Path, ...] = ()
) -> Iterator[Path]:
    rules += _own_rules(folder)
    entered += (folder.resolve(),)
    for path in folder.iterdir():
        if path.name.startswith(".") or not path.exists():
            continue
        target = path.resolve()
        if target in excluded or _is_ignored(path, rules):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not _is_generated(path):
            leads_back = any(outer.is_relative_to(target) for outer in entered)
            if not leads_back:
                yield from _walk(path, rules, excluded, entered)


def _is_generated(folder: Path) -> bool:
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    return is_environment or folder.name == "__pycache__"


def _is_ignored(path: Path, rules: _Rules) -> bool:
    """The innermost .gitignore that matches the path decides, as in git."""
    ending = "/" if path.is_dir() else ""
    for base, patterns in reversed(rules):
        verdict = patterns.check_file(path.relative_to(base).as_posix() + ending).include
        if verdict is not None:
            return verdict
    return False


def _inherited_rules(root: Path) -> _Rules:
    """Reads the .gitignore files above the job's folder, up to its repository's root."""
    line = [root, *root.parents]
    depth = next((n for n, folder in enumerate(line) if _exists(folder, ".git")), 0)
    rules = tuple(rule for folder in reversed(line[1 : depth + 1]) for rule in _own_rules(folder))
    # A job kept in an ignored folder, such as scratch/, still needs its files.
    return tuple(rule for rule in rules if not _is_ignored(root, (rule,)))


def _own_rules(folder: Path) -> _Rules:
    path = folder / ".gitignore"
    if not path.is_file():
        return ()
    try:
        lines = path.read_text("utf-8-sig", errors="surrogateescape").splitlines()
        return ((folder, GitIgnoreSpec.from_lines(lines)),)
    except ValueError as error:
        raise InputError(f"{path}: {error}. Correct or remove that line.") from None


def _exists(folder: Path, name: str) -> bool:
    # Unlike Path.exists, this takes any text: most args are not paths at all.
    return bool(name) and os.path.exists(folder / name)  # noqa: PTH110
