import json
import subprocess
import sys

from quadriga.train.run import listings
from tests.support.files import write_files

# In a process of its own, since an audit hook cannot be removed. By path, which spares it JAX.
SCRIPT = """
import glob, importlib.metadata, json, os, runpy, sys
from pathlib import Path

entries = []
runpy.run_path(sys.argv[1])["report_listings"](Path.cwd(), entries.append)
sys.path.insert(0, os.getcwd())
import lib.model
list(importlib.metadata.distributions())
glob.glob("*.csv"); glob.glob("shard-*.npy"); glob.glob("task.py")
list(Path("lib").glob("*.json")); list(Path().rglob("*.png"))
os.listdir("/"); list(Path("lib").iterdir()); glob.glob("data/*/a.txt")
os.listdir(); os.listdir(os.getcwd())
print(json.dumps(entries))
"""


def test_the_tasks_listings_are_told_from_those_of_imports_and_narrowed_to_a_globs_suffix(tmp_path):
    write_files(tmp_path, {"lib/model.py": "", "data/x/a.txt": ""})
    printed = subprocess.check_output(
        [sys.executable, "-c", SCRIPT, listings.__file__], cwd=tmp_path
    )
    assert json.loads(printed) == ["*.csv", "*.npy", "lib/*.json", "*.png", "lib/.", "data/.", "."]
