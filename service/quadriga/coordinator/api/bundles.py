"""Receives bundles, and keeps one from being deleted while a job is submitted with it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

import grpc

from quadriga.coordinator.api import validation
from quadriga.coordinator.api.statuses import StatusError
from quadriga.coordinator.leader import Leader
from quadriga.coordinator.store.reader import StoreReader
from quadriga.coordinator.store.write_batch import bundle_batches
from quadriga.v1.job_service_pb2 import UploadBundleRequest
from quadriga.wire.bundles import archive
from quadriga.wire.errors import InputError


async def receive(leader: Leader, pieces: AsyncIterator[UploadBundleRequest]) -> str:
    """Stores the bundle if a worker would unpack it, and returns its digest."""
    data = bytearray()
    async for piece in pieces:
        if len(data) + len(piece.chunk) > archive.MAX_BUNDLE_BYTES:
            raise InputError(
                f"The bundle is above the limit of {archive.MAX_BUNDLE_BYTES // 2**20} MiB. Name "
                "large data by a path or URL that the workers can reach."
            )
        data += piece.chunk
    if not data:
        raise InputError("The bundle is empty. Send a .tar.gz, or submit without a bundle.")
    await asyncio.to_thread(archive.read, data)
    digest = await asyncio.to_thread(archive.digest, data)
    async with leader.bundle_lock(digest):
        for batch in bundle_batches(digest, data, time.time()):
            await leader.write(batch)
    return digest


@contextlib.asynccontextmanager
async def locked(leader: Leader, digest: str) -> AsyncIterator[None]:
    """Checks that the bundle exists, and locks it. An empty digest is a job without a bundle."""
    if not digest:
        yield
        return
    validation.check_digest("bundle_digest", digest)
    async with leader.bundle_lock(digest):
        if not await leader.read(StoreReader.bundle_chunk_count, digest):
            raise missing(grpc.StatusCode.FAILED_PRECONDITION, digest)
        yield


def missing(code: grpc.StatusCode, digest: str) -> StatusError:
    return StatusError(code, "BUNDLE_NOT_FOUND", f"There is no bundle {digest}. Upload it first.")
