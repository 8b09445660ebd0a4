"""Checks of the machine, which read files and need no package."""

import mmap
import os
import platform
import re
import resource
import time
from collections.abc import Iterator
from pathlib import Path

from lmcache_ascend.cli.doctor.findings import Finding, info, warning
from lmcache_ascend.config import Settings
from lmcache_ascend.npu.build import find_cann
from lmcache_ascend.store.process.host_memory import HostMemory

DRIVER_VERSION_FILE = Path("/usr/local/Ascend/driver/version.info")
_VARIABLES = (
    "SOC_VERSION",
    "ASCEND_RT_VISIBLE_DEVICES",
    "TASK_QUEUE_ENABLE",
    "ASCEND_LAUNCH_BLOCKING",
    "PYTORCH_NPU_ALLOC_CONF",
)
_GIB = 2**30
_LOG_FILES, _LOG_TAIL_BYTES, _LOG_LINES = 20, 1 << 20, 5


def machine() -> Iterator[Finding]:
    system = re.search(r'^PRETTY_NAME="?([^"\n]*)', _text(Path("/etc/os-release")), re.M)
    yield info("system", f"{system[1] if system else 'unknown'}, {platform.machine()}")
    yield info("kernel", f"{platform.system()} {platform.release()}")
    yield info("page size", f"{mmap.PAGESIZE // 1024} KiB")
    yield info("driver", _version([DRIVER_VERSION_FILE]) or f"no {DRIVER_VERSION_FILE}")
    if cann := find_cann():
        files = [*cann.glob("*-linux/ascend_toolkit_install.info"), *cann.glob("*/version.info")]
        yield info("CANN", f"{_version(files) or 'unknown version'} in {cann}")
    else:
        yield info("CANN", "not found")
    variables = [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]
    yield info("variables", " ".join(variables) or "none set")


def memory(settings: Settings) -> Iterator[Finding]:
    host = HostMemory(Path("/"))
    total = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    room = max(host.room_for_pool(), host.free_huge_bytes())
    wanted = settings.pool_bytes(1)
    yield info("total", f"{total / _GIB:.1f} GiB on {len(host.numa_nodes()) or 1} NUMA node(s)")
    yield info("free huge pages", f"{host.free_huge_bytes() / _GIB:.1f} GiB")
    detail = f"{room / _GIB:.1f} GiB within this cgroup, "
    if wanted is None:
        detail += f"of which auto takes at most {host.auto_pool_bytes() / _GIB:.1f} GiB"
        cure = "The store cannot start. Free some memory, or raise the memory limit."
    else:
        detail += f"enough for {room // max(wanted, 1)} worker(s)"
        cure = "The pool will shrink. Lower LMCACHE_MAX_LOCAL_CPU_SIZE, or raise the memory limit."
    if room >= (wanted or 1):
        yield info("room for a pool", detail)
    else:
        yield warning("room for a pool", detail, cure)
    locked, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    limit = "unlimited" if locked == resource.RLIM_INFINITY else f"{locked / 2**20:.1f} MiB"
    yield info("locked memory", f"{limit}; only the direct route on Linux before 5.19 needs any")


def logged_errors() -> Iterator[Finding]:
    root = Path(os.environ.get("ASCEND_PROCESS_LOG_PATH") or os.path.expanduser("~/ascend/log"))
    folder = root / "debug" / "plog"
    logs = sorted(folder.glob("plog-*.log"), key=os.path.getmtime, reverse=True)
    for log in logs[:_LOG_FILES]:
        if errors := [line for line in _text(log).splitlines() if line.startswith("[ERROR]")]:
            hours = (time.time() - log.stat().st_mtime) / 3600
            detail = [f"{log}, {hours:.1f} hours ago:", *(e[:400] for e in errors[-_LOG_LINES:])]
            cure = "If that run failed, attach the file: its first error is the cause."
            yield warning("last errors", "\n".join(detail), cure)
            return
    yield info("last errors", f"none in {folder}")


def _version(files: list[Path]) -> str | None:
    found = (re.search(r"^version=(\S+)", _text(file), re.I | re.M) for file in files)
    return next((match[1] for match in found if match), None)


def _text(path: Path) -> str:
    """The file, or the end of a long one."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _LOG_TAIL_BYTES))
            return file.read().decode(errors="replace")
    except OSError:
        return ""
