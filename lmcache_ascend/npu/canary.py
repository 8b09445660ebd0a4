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
import tempfile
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
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(command, stdout=output, stderr=errors)
        except OSError as error:
            return Verdict(False, str(error))
        try:
            problem = f"it ended with status {process.wait(_TIMEOUT_SECONDS)}"
        except subprocess.TimeoutExpired:
            process.kill()  # with no wait, since a process in a driver call survives SIGKILL
            problem = f"it did not end in {_TIMEOUT_SECONDS:g} seconds"
        output.seek(0)
        errors.seek(0)
        said, last_words = output.read(), errors.read().decode(errors="replace").splitlines()[-1:]
    problem = ", ".join([*last_words, problem])
    return Verdict(_LAUNCHING.encode() in said, None if _PASSED.encode() in said else problem)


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
        if not packed.value:
            sys.exit("the driver gives no address for memory that it has mapped")

    # One range, its two planes and its one block id, as in kernel.py. The second plane has 16
    # unaligned rows of 475 bytes, which is the most that the worker's probe asks of the device.
    base, half = block.value or 0, _BYTES // 2
    nbytes = half + 16 * 475
    words = [nbytes, packed.value or 0, 0, nbytes, 2, 1]
    words += [0, base, half, half, 1, _BYTES]
    words += [half, base + half + 37, 475, 1024, 16, _BYTES, 0]
    table = (c_uint64 * len(words))(*words)
    ctypes.memmove(host_table, table, ctypes.sizeof(table))
    sizes = c_uint64(ctypes.sizeof(table)), c_uint64(nbytes)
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
