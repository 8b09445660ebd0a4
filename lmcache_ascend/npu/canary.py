"""Launches the kernel in a throwaway process, before a process that matters does.

A fault on the device ends the whole context, the model's streams included. So a worker cannot find
out by trying whether the kernel faults.

This file is also that process's script. It imports only the standard library, since torch would
take ten seconds to load, and more of the device's memory.
"""

import ctypes
import functools
import mmap
import os
import subprocess
import sys
from ctypes import byref, c_uint64, c_void_p
from typing import NamedTuple

_TIMEOUT_SECONDS = 60.0
_LAUNCHING, _PASSED = "canary: launching", "canary: passed"
_BYTES = 64 << 10  # an A3 wants mapped memory aligned to this
_CORES = 2


class Verdict(NamedTuple):
    has_launched: bool  # False if the process got no device, and so showed nothing
    problem: str | None


@functools.cache
def run(runtime: str, launcher: str, device: int, reaches_host: bool) -> Verdict:
    """Has the kernel of `launcher` copy to and from device memory, or mapped host memory.

    `runtime` is the path of libascendcl.so. The bytes are not checked: the worker's probe does so.
    """
    command = [sys.executable, "-S", __file__, runtime, launcher, str(device)]
    command += ["host"] * reaches_host
    try:
        ended = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired as late:
        output, problem = late.stdout or b"", f"it did not end in {_TIMEOUT_SECONDS:g} seconds"
    except OSError as error:
        output, problem = b"", str(error)
    else:
        last_words = ended.stderr.decode(errors="replace").splitlines()[-1:]
        output, problem = ended.stdout, "".join(last_words) or f"status {ended.returncode}"
    return Verdict(_LAUNCHING.encode() in output, None if _PASSED.encode() in output else problem)


def _launch(runtime: str, launcher: str, device: int, reaches_host: bool) -> None:
    """The throwaway process. It exits with a message at the first error."""

    def call(name: str, *arguments: object) -> None:
        if status := getattr(library, name)(*arguments):
            sys.exit(f"{name} failed with ACL error {status}")

    library = ctypes.CDLL(runtime, ctypes.RTLD_GLOBAL)
    call("aclInit", None)
    call("aclrtSetDevice", device)
    stream, block, packed, device_table, host_table = (c_void_p() for _ in range(5))
    call("aclrtCreateStream", byref(stream))
    for memory in block, packed, device_table:
        call("aclrtMalloc", byref(memory), c_uint64(_BYTES), 0)
    call("aclrtMallocHost", byref(host_table), c_uint64(_BYTES))
    if reaches_host:
        shared = mmap.mmap(-1, 2 * _BYTES)
        shared.write(bytes(2 * _BYTES))
        address = ctypes.addressof(ctypes.c_char.from_buffer(shared))
        aligned = c_void_p(address + -address % _BYTES)
        call("aclrtHostRegister", aligned, c_uint64(_BYTES), 0, byref(packed))

    # The table holds one range, its one plane and its one block id. kernel.py has the layout.
    words = [_BYTES, packed.value or 0, 0, _BYTES, 1, 1]
    words += [0, block.value or 0, _BYTES, _BYTES, 1, _BYTES, 0]
    table = (c_uint64 * len(words))(*words)
    ctypes.memmove(host_table, table, ctypes.sizeof(table))
    sizes = c_uint64(ctypes.sizeof(table)), c_uint64(_BYTES)
    copy = ctypes.CDLL(launcher).lmcache_ascend_copy  # loading needs the device to be set
    print(_LAUNCHING, flush=True)
    for to_cache in 0, 1:
        if status := copy(stream, _CORES, device_table, host_table, *sizes, to_cache):
            sys.exit(f"the launch failed with ACL error {status}")
        call("aclrtSynchronizeStream", stream)
    print(_PASSED, flush=True)
    os._exit(0)  # the driver frees what a process leaves


if __name__ == "__main__":
    _launch(sys.argv[1], sys.argv[2], int(sys.argv[3]), reaches_host=len(sys.argv) > 4)
