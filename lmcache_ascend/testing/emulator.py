"""Builds and binds the emulated device: an ACL runtime, and the real kernel compiled by g++."""

import ctypes
import fcntl
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

from lmcache_ascend.npu.build import LAUNCHER, source_dir

RUNTIME = "libascendcl.so"
PAGEABLE, DEVICE, PINNED, REGISTERED = range(4)  # the kinds of memory that the runtime knows
HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = 1, 2, 3

Callback = ctypes.CFUNCTYPE(None, c_void_p)

_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-Wall", "-Wextra", "-Werror=narrowing", "-pthread")
_OUT = POINTER(c_void_p)
# For each function: the type of its result, then the types of its arguments.
_SIGNATURES: dict[str, tuple[type | None, ...]] = {
    "aclGetRecentErrMsg": (c_char_p,),
    "aclrtGetSocName": (c_char_p,),
    "aclrtSetDevice": (c_int32, c_int32),
    "aclrtGetDevice": (c_int32, POINTER(c_int32)),
    "aclrtMalloc": (c_int32, _OUT, c_size_t, c_int32),
    "aclrtFree": (c_int32, c_void_p),
    "aclrtMallocHost": (c_int32, _OUT, c_size_t),
    "aclrtFreeHost": (c_int32, c_void_p),
    "aclrtHostRegister": (c_int32, c_void_p, c_uint64, c_int32, _OUT),
    "aclrtHostUnregister": (c_int32, c_void_p),
    "aclrtMemcpyAsync": (c_int32, c_void_p, c_size_t, c_void_p, c_size_t, c_int32, c_void_p),
    "aclrtCreateStream": (c_int32, _OUT),
    "aclrtDestroyStream": (c_int32, c_void_p),
    "aclrtSynchronizeStream": (c_int32, c_void_p),
    "aclrtSynchronizeDevice": (c_int32,),
    "aclrtCreateEventExWithFlag": (c_int32, _OUT, c_uint32),
    "aclrtDestroyEvent": (c_int32, c_void_p),
    "aclrtRecordEvent": (c_int32, c_void_p, c_void_p),
    "aclrtStreamWaitEvent": (c_int32, c_void_p, c_void_p),
    "aclrtSynchronizeEvent": (c_int32, c_void_p),
    "aclrtQueryEventStatus": (c_int32, c_void_p, POINTER(c_int32)),
    "emu_declare": (None, c_void_p, c_uint64, c_int32),
    "emu_forget": (None, c_void_p),
    "emu_kind_of": (c_int32, c_void_p),
    "emu_enqueue": (None, c_void_p, Callback, c_void_p),
    "emu_drain": (c_int32, c_void_p),
    "emu_recover": (None,),
    "emu_count_copies": (None, c_int32, c_uint64, c_uint64),
    "emu_get": (c_int32, c_char_p, POINTER(c_int64)),
    "emu_set": (c_int32, c_char_p, c_int64),
    "emu_switch_names": (c_char_p,),
    "emu_counter_names": (c_char_p,),
    "emu_reset_counters": (None,),
    "emu_reset_switches": (c_int32,),
    "emu_dmas": (c_uint64, c_void_p, c_uint64),
}


class EmulatorError(RuntimeError):
    """The emulator could not be built or set up."""


class Dma(NamedTuple):
    nbytes: int
    kind: int  # HOST_TO_DEVICE, DEVICE_TO_HOST or DEVICE_TO_DEVICE
    host_memory: int  # PAGEABLE, PINNED or REGISTERED (a pool); DEVICE if it has no host side


class _RawDma(ctypes.Structure):
    _fields_ = (("nbytes", c_uint64), ("kind", c_int32), ("host_memory", c_int32))


class Emulator:
    """The device's switches and counters. kernels/emulator/state.h explains each."""

    def __init__(self, folder: Path) -> None:
        self.kernel_library = folder / LAUNCHER
        self.lib = ctypes.CDLL(str(folder / RUNTIME), mode=ctypes.RTLD_GLOBAL)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self.lib, name)
            function.restype, function.argtypes = result, arguments
        self.switch_names: list[str] = self.lib.emu_switch_names().decode().split()
        self.reset()

    def get(self, name: str) -> int:
        value = c_int64()
        if not self.lib.emu_get(name.encode(), value):
            raise ValueError(f"the fake NPU has no switch or counter named {name!r}")
        return value.value

    def set(self, **switches: int) -> None:
        for name, value in switches.items():
            if name not in self.switch_names:
                raise ValueError(f"no switch is named {name!r}; there are {self.switch_names}")
            self.lib.emu_set(name.encode(), value)

    def counters(self) -> dict[str, int]:
        return {name: self.get(name) for name in self.lib.emu_counter_names().decode().split()}

    def dmas(self) -> list[Dma]:
        """The latest DMAs submitted through ACL since the counters were reset."""
        raw = (_RawDma * self.lib.emu_dmas(None, 0))()
        self.lib.emu_dmas(raw, len(raw))
        return [Dma(dma.nbytes, dma.kind, dma.host_memory) for dma in raw]

    def reset_counters(self) -> None:
        self.lib.emu_reset_counters()

    def reset(self) -> None:
        """As in a new process: no fault or count, and only the switches of FAKE_NPU_SWITCHES."""
        self.reset_counters()
        self.lib.emu_recover()
        if not self.lib.emu_reset_switches():
            raise EmulatorError(
                "FAKE_NPU_SWITCHES must look like chip=3,strict=1; the switches are "
                + ", ".join(self.switch_names)
            )


@functools.cache
def load() -> Emulator:
    """Returns this process's one emulator, which is built first if it is not in the cache."""
    return Emulator(build())


def cache_dir() -> Path:
    """This user's folder for what the fake NPU builds."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lmcache-ascend"


def build(flags: Sequence[str] = ()) -> Path:
    """Builds the runtime and the kernel with these extra g++ flags, and returns their folder.

    A build of the same sources and flags is reused.
    """
    folder = cache_dir() / f"emulator-{_fingerprint(flags)}"
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the ranks of an engine all arrive here at once
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                built = Path(scratch, "built")
                built.mkdir()
                _build_libraries(built, flags)
                built.rename(folder)
    return folder


def compile_against(
    folder: Path, sources: Sequence[Path], output: Path, flags: Sequence[str] = ()
) -> None:
    """Compiles kernels and their host code, and links them to the runtime in `folder`."""
    _compile(sources, output, [*flags, f"-L{folder}", "-lascendcl"])


def _build_libraries(folder: Path, flags: Sequence[str]) -> None:
    kernels = source_dir()
    # As one unit, the runtime compiles in half the time.
    unit = folder / "runtime.cpp"
    parts = sorted((kernels / "emulator").glob("*.cpp"))
    unit.write_text("".join(f'#include "{part}"\n' for part in parts))
    _compile([unit], folder / RUNTIME, [*flags, "-shared", f"-Wl,-soname,{RUNTIME}"])
    unit.unlink()
    sources = [kernels / "copy_planes.cpp", kernels / "launcher.cpp"]
    compile_against(folder, sources, folder / LAUNCHER, [*flags, "-shared", "-Wl,-rpath,$ORIGIN"])


def _compile(sources: Sequence[Path], output: Path, flags: Sequence[str]) -> None:
    if shutil.which("g++") is None:
        raise EmulatorError("the fake NPU needs g++ to build its emulator: install g++")
    include = source_dir() / "emulator" / "include"
    command = ["g++", *_FLAGS, f"-I{include}", *map(str, sources), "-o", str(output), *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise EmulatorError(f"g++ could not build {output.name}:\n{result.stderr}")


def _fingerprint(flags: Sequence[str]) -> str:
    digest = hashlib.sha256(repr((_FLAGS, tuple(flags), platform.machine())).encode())
    for path in sorted(source_dir().rglob("*")):
        if path.suffix in (".cpp", ".h"):
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()[:16]
