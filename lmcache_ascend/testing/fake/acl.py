"""Calls the emulated ACL runtime as torch_npu would, and keeps each thread's current device."""

import ctypes
import threading
from typing import Any

import torch

from lmcache_ascend.testing import emulator

runtime = emulator.load()

HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = 1, 2, 3


class _Thread(threading.local):
    device = 0
    has_context = False


_thread = _Thread()


def check(function: str, *args: Any) -> None:
    if status := getattr(runtime.lib, function)(*args):
        detail = (runtime.lib.aclGetRecentErrMsg() or b"").decode()
        raise RuntimeError(f"NPU function error: {function}, error code is {status}. {detail}")


def call(device: int, function: str, *args: Any) -> None:
    """Calls ACL on that device. As with torch_npu, a thread that had no device then has one."""
    if _thread.has_context and device == _thread.device:
        check(function, *args)
        return
    check("aclrtSetDevice", device)
    try:
        check(function, *args)
    finally:
        set_device(_thread.device)


def host_register(address: int, nbytes: int, kind: int) -> tuple[int, int]:
    """`acl.rt.host_register`, which returns the mapped address and a status."""
    mapped = ctypes.c_void_p()
    status = runtime.lib.aclrtHostRegister(address, nbytes, kind, mapped)
    return mapped.value or 0, status


def device_count() -> int:
    return int(runtime.get("devices"))


def current_device() -> int:
    return _thread.device


def set_device(device: Any) -> None:
    index = device_index(device)
    check("aclrtSetDevice", index)
    _thread.device, _thread.has_context = index, True


def device_index(device: Any = None) -> int:
    """Takes an index, a name or a `torch.device`; without an index it is the current device."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return _thread.device if index is None else index
