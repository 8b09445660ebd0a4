"""What this host and the store's cgroup can spare, from /proc and /sys."""

import re
from collections.abc import Iterator
from pathlib import Path

# Left to the engines and the store's own process: a fifth of what is free, within these bounds.
_MIN_HEADROOM_BYTES = 1 << 30
_MAX_HEADROOM_BYTES = 32 << 30

# A pool of `auto` takes this share of the room, since engines that are still starting need memory
# too. Beyond this many times the devices' cache, pinned memory buys few more hits.
_AUTO_SHARE = 0.5
_AUTO_DEVICE_CACHES = 4

_RESERVED = "sys/kernel/mm/hugepages/hugepages-2048kB"
_TRANSPARENT = "sys/kernel/mm/transparent_hugepage"
_CGROUP_V2 = ("memory.max", "memory.current", "")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


class HostMemory:
    def __init__(self, root: Path) -> None:
        self._root = root

    def room_for_pool(self) -> int:
        free = self._free_bytes()
        headroom = min(max(free // 5, _MIN_HEADROOM_BYTES), _MAX_HEADROOM_BYTES)
        return max(0, free - headroom)

    def auto_pool_bytes(self, device_bytes: int = 0) -> int:
        """The size for `auto`. `device_bytes` is the cache of this host's devices, if known."""
        size = max(int(_AUTO_SHARE * self.room_for_pool()), self.free_huge_bytes())
        return min(size, _AUTO_DEVICE_CACHES * device_bytes or size)

    def is_short_of_memory(self) -> bool:
        return self._free_bytes() < _MIN_HEADROOM_BYTES // 2

    def free_huge_bytes(self) -> int:
        """In reserved pages of 2 MiB."""
        pages = self._root / _RESERVED
        free, promised = _number(pages / "free_hugepages"), _number(pages / "resv_hugepages")
        return ((free or 0) - (promised or 0)) << 21

    def all_huge_bytes(self) -> int:
        return (_number(self._root / _RESERVED / "nr_hugepages") or 0) << 21

    def has_transparent_huge_pages(self) -> bool:
        """Whether shared memory gets them on request. Under `always` it gets them anyway."""
        return "[advise]" in _text(self._root / _TRANSPARENT / "shmem_enabled")

    def can_make_huge_pages(self) -> bool:
        """Whether they are on for private memory, and only off by default for shared memory."""
        private = _text(self._root / _TRANSPARENT / "enabled")
        shared = _text(self._root / _TRANSPARENT / "shmem_enabled")
        return "[never]" in shared and ("[always]" in private or "[madvise]" in private)

    def numa_nodes(self) -> list[int]:
        ranges = _text(self._root / "sys/devices/system/node/has_memory")
        return [
            node
            for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges)
            for node in range(int(first), int(last or first) + 1)
        ]

    def _free_bytes(self) -> int:
        host = _field(_text(self._root / "proc/meminfo"), "MemAvailable:") << 10
        return min([host, *self._free_in_cgroups()])

    def _free_in_cgroups(self) -> Iterator[int]:
        for line in _text(self._root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount = self._root / "sys/fs/cgroup" / ("memory" if controllers else "")
            limit_file, usage_file, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
            # Every ancestor's limit holds, and a container sees its own group as the root.
            group = Path(path.lstrip("/"))
            for directory in (mount / part for part in (group, *group.parents)):
                limit, usage = _number(directory / limit_file), _number(directory / usage_file)
                if limit is not None and usage is not None:
                    stat = _text(directory / "memory.stat")
                    cache = sum(_field(stat, prefix + n) for n in ("active_file", "inactive_file"))
                    yield limit - usage + cache


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _text(path).strip()
    return int(text) if text.isdecimal() else None


def _field(text: str, name: str) -> int:
    match = re.search(rf"^{name}\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0
