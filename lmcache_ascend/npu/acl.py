"""The few calls of Ascend's ACL runtime that torch_npu does not offer."""

import contextlib
import ctypes
import functools
import os
import re
from ctypes import POINTER, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

import torch

HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2  # aclrtMemcpyKind
NOT_SUPPORTED = 207000

_RUNTIME = "libascendcl.so"
_REGISTER_MAPPED = 0
_PINNED = 0x10000000  # given alone, since newer drivers may refuse it beside MAPPED
_VECTOR_CORES = 3  # aclrtHacType
_CAPTURE_MODE_RELAXED = 2
_ALREADY_REGISTERED = 507910

# ACL's error codes, in words for the log.
MEANINGS = {
    107000: "invalid argument",
    107001: "no such device",
    107002: "the thread has no device",
    107003: "the stream belongs to another device",
    107008: "misaligned address",
    107022: "the device's tasks were aborted",
    107027: "the stream is being captured into a graph",
    107030: "not allowed while a graph is being captured",
    207000: "not supported by this driver or chip",
    207001: "out of memory",
    207006: "no permission",
    207007: "out of events",
    207008: "out of streams",
    207018: "out of device memory",
    507000: "internal error in the runtime",
    507002: "the stream's queue is full",
    507010: "the device has stopped answering",
    507011: "a graph failed on the device",
    507013: "DMA error",
    507014: "AI core timeout",
    507015: "AI core fault",
    507016: "AI core trap",
    507017: "AI CPU timeout",
    507018: "AI CPU fault",
    507034: "vector core timeout",
    507035: "vector core fault, typically a bad address",
    507053: "device memory error",
    507054: "uncorrectable ECC error in device memory",
    507899: "driver error",
    507910: "the memory is already registered",
    507911: "the memory is not registered",
}
# After one of these, torch_npu's streams have stopped for good, and only a new process helps.
_FAULTS = {507010, 507011, *range(507013, 507019), 507034, 507035, 507053, 507054}

# The last three are missing from older CANN releases.
SIGNATURES: dict[str, tuple[type, ...]] = {
    "aclrtGetDevice": (POINTER(c_int32),),
    "aclrtMemcpyAsync": (c_void_p, c_size_t, c_void_p, c_size_t, c_int32, c_void_p),
    "aclrtHostRegister": (c_void_p, c_uint64, c_int32, POINTER(c_void_p)),
    "aclrtHostUnregister": (c_void_p,),
    "aclrtHostRegisterV2": (c_void_p, c_uint64, c_uint32),
    "aclrtHostMemMapCapabilities": (c_uint32, c_int32, POINTER(c_int32)),
    "aclmdlRICaptureThreadExchangeMode": (POINTER(c_int32),),
}

# These only read or set the calling thread's state, so they keep the GIL. A poll makes three such
# calls, and each would otherwise hand the GIL to the model's thread and then wait to get it back.
_NEVER_BLOCK = "aclrtGetDevice", "aclmdlRICaptureThreadExchangeMode"


class AclError(RuntimeError):
    def __init__(self, call: str, code: int) -> None:
        meaning = MEANINGS.get(code, "see CANN's list of error codes")
        detail = " ".join((_library().aclGetRecentErrMsg() or b"").decode(errors="replace").split())
        super().__init__(f"{call} failed with ACL error {code} ({meaning}) {detail}".strip())
        self.code = code


def describe(error: BaseException) -> str:
    """An error's text, with the meaning of the ACL code if torch_npu has quoted one."""
    text = str(error) or repr(error)
    quoted = re.search(r"error code is (\d+)", text)
    meaning = MEANINGS.get(int(quoted[1])) if quoted else None
    return f"{meaning}: {text}" if meaning else text


def is_device_error(error: BaseException) -> bool:
    """Whether the error came from the NPU and not from a bug.

    torch_npu raises plain RuntimeErrors, so only their text identifies them.
    """
    is_torch_npus = re.search(r"error code is \d+|ERR\d{5}|NPU out of memory", str(error))
    return isinstance(error, AclError) or (isinstance(error, RuntimeError) and bool(is_torch_npus))


def is_fault(described: str) -> bool:
    """Whether an error with this text has ended the device's context, so that no retry can help."""
    codes = re.findall(r"(?:error code is|ACL error) (\d+)", described)
    return not _FAULTS.isdisjoint(map(int, codes))


def check(call: str, status: int) -> None:
    """Raises AclError unless `status` is ACL_SUCCESS."""
    if status:
        raise AclError(call, status)


def copy_async(target: int, source: int, nbytes: int, kind: int, stream: int) -> None:
    """Queues a DMA on the stream with that handle. Its host side must be pinned."""
    status = _library().aclrtMemcpyAsync(target, nbytes, source, nbytes, kind, stream)
    check("aclrtMemcpyAsync", status)


def pin(address: int, nbytes: int) -> bool:
    """Registers host memory for asynchronous DMAs. The device is told nothing of its pages.

    Returns whether the caller must call `unregister` before it unmaps the memory. That is left to
    other code if other code had registered it.
    """
    register = getattr(_library(), "aclrtHostRegisterV2", None)
    status = register(address, nbytes, _PINNED) if register else NOT_SUPPORTED
    if status == _ALREADY_REGISTERED:
        _forget_error()
        return False
    check("aclrtHostRegisterV2", status)
    return True


def map_for_kernels(address: int, nbytes: int) -> int:
    """Returns where kernels find this host memory, or 0. The caller must call `unregister`."""
    mapped = c_void_p()
    status = _library().aclrtHostRegister(address, nbytes, _REGISTER_MAPPED, mapped)
    check("aclrtHostRegister", status)
    return mapped.value or 0


def kernels_reach_host(device: int) -> bool:
    """Whether the driver says that vector cores can read and write mapped host memory."""
    ask, answer = getattr(_library(), "aclrtHostMemMapCapabilities", None), c_int32()
    if ask is None or ask(device, _VECTOR_CORES, answer):
        _forget_error()
        return False
    return bool(answer.value)


def unregister(address: int) -> None:
    check("aclrtHostUnregister", _library().aclrtHostUnregister(address))


class OnDevice:
    """While entered, the calling thread uses this device, even if a graph is being captured.

    A capture forbids every thread to allocate, register or query, unless the thread declares that
    it has no part in the graph.
    """

    def __init__(self, index: int) -> None:
        self._index = index
        self._previous = c_int32(index)
        self._mode = c_int32(_CAPTURE_MODE_RELAXED)

    def __enter__(self) -> None:
        has_device = _library().aclrtGetDevice(self._previous) == 0
        if not has_device:
            _forget_error()
            self._previous.value = self._index
        if not has_device or self._previous.value != self._index:
            self._set_device(self._index)
        self._exchange_capture_mode()

    def __exit__(self, *exception: object) -> None:
        self._exchange_capture_mode()
        if self._previous.value != self._index:
            self._set_device(self._previous.value)

    def _set_device(self, index: int) -> None:
        # A failure is ignored here. The next call on the device fails too, and its caller can
        # charge the error to the right transfer.
        with contextlib.suppress(RuntimeError):
            torch.npu.set_device(index)

    def _exchange_capture_mode(self) -> None:
        # A runtime that lacks the call, or refuses it, cannot capture graphs either.
        if exchange := getattr(_library(), "aclmdlRICaptureThreadExchangeMode", None):
            exchange(self._mode)


def runtime_path() -> str:
    """The file from which this process has loaded the runtime."""
    _library()
    found = re.search(rf"/.*/{_RUNTIME}$", os.fsdecode(Path("/proc/self/maps").read_bytes()), re.M)
    return found[0] if found else _RUNTIME


def _forget_error() -> None:
    """Reading the runtime's last message clears it. It would otherwise show in a later error."""
    _library().aclGetRecentErrMsg()


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(_RUNTIME)  # torch_npu has loaded it
    keeping_the_gil = ctypes.PyDLL(_RUNTIME)
    library.aclGetRecentErrMsg.restype = ctypes.c_char_p
    for name, arguments in SIGNATURES.items():
        if hasattr(library, name):
            if name in _NEVER_BLOCK:
                setattr(library, name, getattr(keeping_the_gil, name))
            getattr(library, name).argtypes = arguments
    return library
