import asyncio
import mmap
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from quadriga.agent.attempts.reads import ReadWatcher
from tests.support.files import write_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has inotify")


def reads_of(folder, work):
    async def watch():
        events = []
        watcher = ReadWatcher(folder, events.append)
        assert [list(event.files_read.paths) for event in events] == [[]]
        work()
        watcher.close()
        return [path for event in events for path in event.files_read.paths]

    return asyncio.run(watch())


def test_reads_are_seen_whoever_makes_them_and_each_is_told_once(tmp_path):
    names = ["by_c.db", "a/b/by_child", "mapped", "listed/unread", "renamed", "unread"]
    write_files(tmp_path, dict.fromkeys(names, "x") | {"by_c.db": ""})

    def work():
        sqlite3.connect(tmp_path / "by_c.db").close()
        subprocess.run(["sh", "-c", "cat a/b/by_child a/b/by_child; kill -9 $$"], cwd=tmp_path)
        with (tmp_path / "mapped").open("rb") as file:
            mmap.mmap(file.fileno(), 1, prot=mmap.PROT_READ).close()
        list((tmp_path / "listed").iterdir())
        (tmp_path / "renamed").rename(tmp_path / "own")
        (tmp_path / "own").read_text()
        (tmp_path / "output").write_text("")

    assert reads_of(tmp_path, work) == ["a/b/by_child", "by_c.db", "listed/", "mapped", "renamed"]


def test_if_the_kernel_drops_events_everything_counts_as_read(tmp_path):
    write_files(tmp_path, {"a": "", "b": "", "missed": ""})

    def work():
        for index in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())):
            (tmp_path / "ab"[index % 2]).open("rb").close()
        (tmp_path / "missed").read_text()

    assert reads_of(tmp_path, work) == ["**"]
