import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SOME_TESTS = """
import pytest
def test_skipped(): pytest.skip("no server")
@pytest.mark.xfail
def test_known_to_fail(): assert False
"""


@pytest.mark.parametrize(
    ("setting", "summary"), [("", "2 skipped, 1 xfailed"), ("1", "1 failed, 1 xfailed, 1 error")]
)
def test_a_skip_is_a_failure_only_where_every_server_is_installed(tmp_path, setting, summary):
    shutil.copy(Path(__file__).parents[1] / "conftest.py", tmp_path)
    (tmp_path / "test_some.py").write_text(SOME_TESTS)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('absent')")
    root = f"pythonpath={Path(__file__).parents[2]}"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors", "-o", root],
        cwd=tmp_path,
        env=os.environ | {"QUADRIGA_FAIL_ON_SKIP": setting, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert summary in result.stdout
