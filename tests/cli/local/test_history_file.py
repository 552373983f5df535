from pathlib import Path

import pytest

from quadriga.cli.local.history_file import write_atomically
from quadriga.client import UnreachableError


def test_an_earlier_history_stays_if_the_new_one_cannot_be_fetched_to_its_end(tmp_path):
    def lines():
        yield "new\n"
        raise UnreachableError("gone")

    (history := tmp_path / "history.jsonl").write_text("old\n")
    with pytest.raises(UnreachableError):
        write_atomically(history, lines())
    assert (list(tmp_path.iterdir()), history.read_text()) == ([history], "old\n")


def test_a_link_stays_a_link_and_standard_output_is_written_to(tmp_path, capfd):
    (file := tmp_path / "file").touch(0o640)
    (tmp_path / "link").symlink_to(file)
    write_atomically(tmp_path / "link", ["new\n"])
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("new\n", 0o640)
    write_atomically(Path("/dev/stdout"), ["piped\n"])
    assert capfd.readouterr().out == "piped\n"
