"""Prints the UUID of each GPU that CUDA shows to this process, in the order of JAX's devices.

NVML numbers GPUs differently from CUDA and ignores CUDA_VISIBLE_DEVICES, so only the driver can
say which is which. This is a program of its own so that the agent never initialises CUDA.
"""

import ctypes
import sys
import uuid


def main() -> None:
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            sys.exit(f"{name} failed with CUDA error {status}")

    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    for ordinal in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), ordinal)
        call("cuDeviceGetUuid_v2", raw, device)  # Under MIG, the instance's own.
        print(uuid.UUID(bytes=raw.raw))


if __name__ == "__main__":
    main()
