import pytest

from quadriga.client.diff import code
from quadriga.wire.bundles.archive import File


def files(**contents):
    return {name: File(text, is_executable=False) for name, text in contents.items()}


@pytest.mark.parametrize(
    ("new", "note"),
    [
        (File(b"\xef\xbb\xbfa\r\nb", False), "only in its line endings or byte order mark"),
        (File(b"a\nb\n", True), "only in its executable bit"),
        (File("a\nb\n".encode("utf-16"), False), "binary"),
        (File(b"a\n" * 5_001, False), "too large to show"),
        (File(b"a" * 2**19, False), "too large to show"),
    ],
)
def test_a_change_without_a_diff_says_why(new, note):
    (change,) = code.compare_files(files(f=b"a\nb\n"), {"f": new}, ["**"])
    assert (change.diff, change.note) == (None, note)


def test_text_is_compared_by_line_whatever_its_endings_and_encoding():
    (change,) = code.compare_files(files(f=b"a\nb\n"), files(f=b"a\r\ncaf\xe9\r\n"), ["**"])
    assert change.diff == ["@@ -1,2 +1,2 @@", " a", "-b", "+caf\\xe9"]


def test_files_that_a_task_would_notice_come_first_and_get_the_lines_that_are_left(monkeypatch):
    monkeypatch.setattr(code, "MAX_LINES_IN_ALL", 2)
    old = files(**{"a.md": b"1\n", "data/x": b"", "gone.py": b"1\n"})
    new = files(**{"a.md": b"2\n", "data/x": b"", "data/y": b"1\n"})
    changes = code.compare_files(old, new, ["gone.py", "data/"])
    assert [(c.path, c.change, c.was_read, c.note) for c in changes] == [
        ("data/y", "added", True, None),
        ("gone.py", "removed", True, None),
        ("a.md", "changed", False, "too many files"),
    ]
