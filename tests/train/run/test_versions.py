import json
import platform
import sys
from types import ModuleType

import jax

from quadriga.train.run.versions import imported_versions


def test_only_what_is_imported_is_listed_by_its_folder_or_its_own_word(tmp_path, monkeypatch):
    for name in ("first/Used_Lib-1.2", "first/idle-3.0", "second/used_lib-0.9", "first/pinned-2"):
        (tmp_path / f"{name}.dist-info").mkdir(parents=True)
    origin = {"vcs_info": {"commit_id": "0123456789abcdef"}}
    (tmp_path / "first/pinned-2.dist-info/direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path / "second")
    monkeypatch.syspath_prepend(tmp_path / "first")
    for name in ("used.lib", "pinned", "renamed"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    sys.modules["renamed"].__version__ = "7"
    monkeypatch.setitem(sys.modules, "idle", None)
    found = imported_versions()
    assert [found[name] for name in ("used_lib", "pinned", "renamed")] == [
        "1.2",
        "2 (0123456)",
        "7",
    ]
    assert (found["jax"], found["python"]) == (jax.__version__, platform.python_version())
    assert found.keys().isdisjoint({"idle", "json"})
