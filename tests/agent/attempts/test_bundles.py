import asyncio
import os

from quadriga.agent.attempts.bundles import BundleCache


def test_the_cache_forgets_the_bundle_that_was_used_longest_ago(coordinator, tmp_path):
    first, second, third = (coordinator.store(letter * 100) for letter in (b"a", b"b", b"c"))
    cache = BundleCache(tmp_path, lambda: coordinator.address, max_bytes=250)

    async def use_in_turn():
        for digest in (first, second, first, third):
            for file in tmp_path.iterdir():  # A file's clock is too coarse to tell them apart.
                os.utime(file, (0, file.stat().st_mtime - 60))
            assert await cache.fetch(digest) == coordinator.bundles[digest]

    asyncio.run(use_in_turn())
    assert {file.name.removesuffix(".tar.gz") for file in tmp_path.iterdir()} == {first, third}
    assert coordinator.downloads == 3


def test_a_cache_that_cannot_be_read_or_written_fails_no_job(coordinator, tmp_path):
    digest = coordinator.store(b"bundle")
    (tmp_path / f"{digest}.tar.gz").mkdir()
    cache = BundleCache(tmp_path, lambda: coordinator.address)
    assert asyncio.run(cache.fetch(digest)) == b"bundle"
    assert [file.name for file in tmp_path.iterdir()] == [f"{digest}.tar.gz"]
