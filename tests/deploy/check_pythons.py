"""`make test-pythons`: what a plain `pip install` resolves must train, on each Python."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.installed import assert_trains, run

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("python", os.environ.get("QUADRIGA_PYTHONS", sys.executable).split())
def test_a_plain_install_trains(python, tmp_path):
    programs = tmp_path / "environment/bin"
    run(python, "-m", "venv", programs.parent)
    run(programs / "pip", "install", "--no-compile", ROOT)
    run(programs / "pip", "check")
    assert_trains(programs, tmp_path)
