"""Converts the coordinator's Unix seconds for the protocol."""

from google.protobuf.timestamp_pb2 import Timestamp


def timestamp(time: float | None) -> Timestamp | None:
    return None if time is None else Timestamp(seconds=int(time), nanos=int(time % 1 * 1e6) * 1000)
