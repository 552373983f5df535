import os

from quadriga.agent.host.eviction import trim_compile_cache


def test_the_compile_cache_loses_the_programs_used_longest_ago_and_nothing_else(tmp_path):
    read_and_written = {"a-cache": (9, 1), "b-cache": (2, 2), "c-cache": (3, 3), "notes": (0, 0)}
    for name, times in read_and_written.items():
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, times)
    trim_compile_cache(tmp_path, max_bytes=25)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a-cache", "c-cache", "notes"]


def test_empty_entries_and_what_a_killed_writer_left_are_removed(tmp_path):
    (tmp_path / "empty-cache").touch()
    for name in ("whole-cache", "abandoned.partial", "being-written.partial"):
        (tmp_path / name).write_bytes(bytes(10))
    os.utime(tmp_path / "abandoned.partial", (0, 0))
    trim_compile_cache(tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {"whole-cache", "being-written.partial"}


def test_a_cache_that_was_never_written_is_left_so(tmp_path):
    trim_compile_cache(tmp_path / "absent")
    assert not (tmp_path / "absent").exists()


def test_one_limit_holds_for_all_users_caches_together(tmp_path):
    files = [tmp_path / name / "a-cache" for name in ("", "users/ann", "users/bob")]
    for last_use, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bytes(10))
        os.utime(file, (last_use, last_use))
    trim_compile_cache(tmp_path, max_bytes=15)
    assert [file.exists() for file in files] == [False, False, True]
