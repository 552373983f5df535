"""The manual's snippets run, its links lead somewhere, and its tables match the code."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
import typer

import quadriga.train
from quadriga.cli.main import make_app
from quadriga.wire.jobs.job_file import load_job
from quadriga.wire.jobs.spec import parse_spec, spec_to_dict
from quadriga.wire.jobs.sweep_spec import SweepSpec

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", ROOT / "examples/README.md", *sorted(DOCS.rglob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMANDS = typer.main.get_command(make_app()).commands
DEFAULT_JOB = spec_to_dict(parse_spec({"task": "lm", "steps": 1, "batch_size": 1}))


def snippets(page, language):
    return [code for kind, code in CODE_BLOCK.findall(page.read_text()) if kind == language]


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def first_column(page, heading):
    """The first word of each piece of code in the first column of the table with this heading."""
    table = (DOCS / page).read_text().partition(f"\n| {heading} |")[2].partition("\n\n")[0]
    cells = re.findall(r"^\| (.*?) \|", table, re.MULTILINE)
    return {code.split()[0] for cell in cells for code in re.findall(r"`(.*?)`", cell)}


def source_files():
    for folder in ("proto", "service", "workers", "benchmarks", "deploy", "tests", ".ci"):
        for path in (ROOT / folder).rglob("*"):
            if path.is_file() and not {"__pycache__", "released", "credentials"} & set(
                path.relative_to(ROOT).parts
            ):
                yield path
    yield from (ROOT / name for name in ("Dockerfile", "Makefile", "pyproject.toml"))


def run_snippets(page):
    names = {"__name__": __name__}
    exec(compile("\n".join(snippets(DOCS / page, "python")), page, "exec"), names)
    return names


@pytest.mark.slow
def test_the_snippets_about_tasks_run_as_one_program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_snippets("researcher/tasks.md")

    whole_batch = names["loss"](names["averaged"], **names["arrays"])
    np.testing.assert_allclose(names["perplexity"][0], np.exp(whole_batch), rtol=1e-5)
    result, arrays = names["result"], names["arrays"]
    predicted = np.asarray(result.model(arrays["x"]).argmax(axis=1) == 0)
    assert result.metrics["eval/precision"] == pytest.approx((arrays["y"][predicted] == 0).mean())


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", ["models", "datasets", "media", "mixtures", "optimizers", "streams"]
)
def test_a_pages_snippets_run_as_one_program(page):
    assert "fit" in run_snippets(f"researcher/{page}.md")


@pytest.mark.slow
def test_the_snippets_about_forks_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_snippets("researcher/forks.md")
    assert names["earlier"].history[39]["loss"] == names["longer"].history[39]["loss"]


@pytest.mark.slow
def test_the_snippets_about_evaluation_stop_early_and_load_the_best(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_snippets("researcher/evaluation.md")
    result, held_out = names["result"], names["held_out"]
    auc = names["roc_auc_score"](held_out["y"], names["best"](held_out["x"])[:, 0])
    assert result.stopped_early and auc > 0.8
    assert auc == pytest.approx(max(line.get("eval/auc", 0) for line in result.history))


def test_every_job_file_in_the_manual_is_valid(tmp_path):
    jobs = [job for page in PAGES for job in snippets(page, "yaml") if "task:" in job]
    assert jobs
    for job in jobs:
        (tmp_path / "job.yaml").write_text(job)
        load_job(tmp_path / "job.yaml")


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links(README)}
    assert [page.name for page in PAGES[1:] if page.resolve() not in linked] == []


def test_every_page_that_the_source_names_exists():
    named = {
        page
        for path in source_files()
        for page in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text(errors="replace"))
    }
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_every_module_that_the_manual_names_exists():
    paths = [*source_files(), *(ROOT / "examples").rglob("*.py")]
    files = "".join(f"{path.as_posix()}\n" for path in paths)
    named = {name for page in PAGES for name in re.findall(r"`(\w+/[\w/]+\.py)`", prose(page))}
    named -= {"tools/utils.py", "pallas/mosaic/tpu_info.py"}  # TorchTitan's and JAX's.
    assert named
    assert [name for name in named if f"/{name}\n" not in files] == []


def test_the_table_of_a_tasks_fields_has_them_all():
    fields = {field.name for field in dataclasses.fields(quadriga.train.Task) if field.init}
    assert first_column("researcher/tasks.md", "Field") == fields


def test_every_public_name_of_the_trainer_is_in_the_manual():
    words = {word for page in PAGES for word in re.findall(r"\w+", page.read_text())}
    assert set(quadriga.train.__all__) - words == set()


@pytest.mark.parametrize(
    ("page", "keys"),
    [
        ("job-file", [*DEFAULT_JOB, "sweep"]),
        ("sweeps", [field.name for field in dataclasses.fields(SweepSpec)]),
        ("optimizers", DEFAULT_JOB["optimizer"]),
        ("checkpoints", DEFAULT_JOB["checkpoint"]),
    ],
)
def test_a_table_of_job_keys_has_them_all(page, keys):
    assert first_column(f"researcher/{page}.md", "Key") == set(keys)


def test_the_table_of_commands_has_them_all():
    subcommands = set(COMMANDS["tokens"].commands) - set(COMMANDS)
    assert first_column("researcher/cli.md", "Command") - subcommands == set(COMMANDS)


@pytest.mark.parametrize(
    ("command", "page"),
    [
        ("run", "researcher/run.md"),
        ("evaluate", "researcher/language-model.md"),
        ("tokenize", "researcher/data.md"),
        ("coordinator", "operator/coordinator.md"),
        ("worker", "operator/workers.md"),
    ],
)
def test_a_table_of_options_has_them_all(command, page):
    shown = [option for option in COMMANDS[command].params if not getattr(option, "hidden", False)]
    names = {name for option in shown for name in option.opts + option.secondary_opts}
    options = {name for name in names if name.startswith("--")}
    assert first_column(page, "Option") == options
