"""Fetches jobs' bundles from the coordinator, and keeps the recently used ones."""

import asyncio
import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

import grpc
from grpc import StatusCode

from quadriga.agent.host.eviction import trim
from quadriga.v1.job_service_pb2 import DownloadBundleRequest
from quadriga.v1.job_service_pb2_grpc import JobServiceStub
from quadriga.wire.bundles import archive
from quadriga.wire.security.credentials import NO_CREDENTIALS, Credentials
from quadriga.wire.transport.channels import open_aio_channel

if TYPE_CHECKING:
    from quadriga.v1.job_service_pb2_grpc import JobServiceAsyncStub

MAX_CACHE_BYTES = 2**30
DOWNLOAD_DEADLINE_SECONDS = 300
RETRY_SECONDS = 0.25
COORDINATOR_AWAY = (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.CANCELLED)


class BundleCache:
    def __init__(
        self,
        folder: Path,
        coordinator: Callable[[], str],
        credentials: Credentials = NO_CREDENTIALS,
        max_bytes: int = MAX_CACHE_BYTES,
    ) -> None:
        self._folder = folder
        self._coordinator, self._credentials = coordinator, credentials
        self._max_bytes = max_bytes
        self._eviction = threading.Lock()

    async def fetch(self, digest: str) -> bytes:
        """Returns the bundle, and waits for the coordinator if it is down. Raises OSError."""
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise OSError(f"{digest!r} is no bundle's digest")
        file = self._folder / f"{digest}.tar.gz"
        if cached := await asyncio.to_thread(_read_if_intact, file, digest):
            return cached
        data = await self._download(digest)
        if archive.digest(data) != digest:
            raise OSError(f"bundle {digest[:12]} arrived damaged")
        await asyncio.to_thread(self._store, file, data)
        return data

    async def _download(self, digest: str) -> bytes:
        while True:
            try:
                return await self._download_once(digest)
            except grpc.aio.AioRpcError as error:
                if error.code() not in COORDINATOR_AWAY:
                    raise OSError(f"cannot fetch bundle {digest[:12]}: {error.details()}") from None
            await asyncio.sleep(RETRY_SECONDS)

    async def _download_once(self, digest: str) -> bytes:
        request, data = DownloadBundleRequest(digest=digest), bytearray()
        async with open_aio_channel(self._coordinator(), self._credentials) as channel:
            stub = cast("JobServiceAsyncStub", JobServiceStub(channel))
            async for piece in stub.DownloadBundle(request, timeout=DOWNLOAD_DEADLINE_SECONDS):
                data += piece.chunk
                if len(data) > archive.MAX_BUNDLE_BYTES:
                    raise OSError(f"bundle {digest[:12]} is larger than any that can be submitted")
        return bytes(data)

    def _store(self, file: Path, data: bytes) -> None:
        """Caches the bundle if it can. The job starts without the cached copy too."""
        partial = file.with_suffix(".partial")
        with self._eviction, suppress(OSError):
            try:
                partial.write_bytes(data)
                partial.replace(file)
            finally:
                partial.unlink(missing_ok=True)
            trim([self._folder], "*.tar.gz", self._max_bytes)


def _read_if_intact(file: Path, digest: str) -> bytes | None:
    try:
        data = file.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(file)
    return data if archive.digest(data) == digest else None
