"""The manual's snippets, run in order as one program."""

import re
from pathlib import Path

import numpy as np
import pytest

MANUAL = Path(__file__).parents[2] / "docs/researcher/tasks.md"


@pytest.mark.slow
def test_every_snippet_about_tasks_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snippets = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    names = {"__name__": __name__}

    exec(compile("\n".join(snippets), "tasks.md", "exec"), names)

    whole_batch = names["loss"](names["averaged"], **names["arrays"])
    np.testing.assert_allclose(names["perplexity"][0], np.exp(whole_batch), rtol=1e-5)
