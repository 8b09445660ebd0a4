"""The routes and the copiers, and which of them this host may try, in which order."""

from typing import NamedTuple

from lmcache_ascend import linux
from lmcache_ascend.core.labels import StrEnum
from lmcache_ascend.npu import acl

AUTO = "auto"  # as a setting: any route, or any copier


class Route(StrEnum):
    """How bytes travel between the device and the pool. The values of the `route` setting."""

    DIRECT = "direct"  # the kernel reads and writes the mapped pool itself
    STAGED = "staged"  # by DMA between a staging buffer and the pinned pool
    BOUNCE = "bounce"  # by DMA between a staging buffer and a bounce buffer, and by the CPU


class CopierKind(StrEnum):
    """The values of the `copier` setting, fastest first."""

    KERNEL = "kernel"
    TORCH = "torch"


class CopyPath(NamedTuple):
    route: Route
    copier: CopierKind


class CopyPathError(Exception):
    """No route and copier that the settings allow works. The message says why for each."""


class RuledOut(Exception):
    """This host lacks what a route needs, which is known without trying a copy."""


class Chip(StrEnum):
    A2 = "A2"
    A3 = "A3"
    A5 = "A5"
    OTHER = "unknown chip"

    @property
    def is_supported(self) -> bool:
        return self in (Chip.A2, Chip.A3)


_SOC_VERSIONS = {Chip.A2: range(220, 240), Chip.A3: range(250, 260), Chip.A5: range(260, 261)}


def chip() -> Chip:
    import torch_npu

    version = torch_npu.npu.get_soc_version()
    return next((each for each in _SOC_VERSIONS if version in _SOC_VERSIONS[each]), Chip.OTHER)


def candidates() -> list[CopyPath]:
    """Every route and copier that go together, the fastest first.

    A kernel that reaches into host memory is reported to outrun a DMA on an A3, and to be far
    behind one on an A2. The order is not measured at start-up, because the other ranks are starting
    too and would disturb the timing.
    """
    if chip() is Chip.A3:
        routes = Route.DIRECT, Route.STAGED, Route.BOUNCE
    else:
        routes = Route.STAGED, Route.DIRECT, Route.BOUNCE
    return [
        CopyPath(route, copier)
        for copier in CopierKind
        for route in routes
        if copier is CopierKind.KERNEL or route is not Route.DIRECT
    ]


def allowed_paths(route: str, copier: str) -> list[CopyPath]:
    """What a worker with these settings tries, in order. Raises CopyPathError if nothing."""
    for setting, given, choices in (("route", route, Route), ("copier", copier, CopierKind)):
        known = tuple(map(str, choices))
        if given != AUTO and given not in known:
            raise CopyPathError(f"the {setting} must be auto or one of {known}, not {given!r}")
    allowed = [p for p in candidates() if route in (AUTO, p.route) and copier in (AUTO, p.copier)]
    if not allowed:
        raise CopyPathError("the direct route needs the kernel copier")
    # On another chip only the slowest is tried, which needs least of the chip and its driver.
    return allowed if chip().is_supported else allowed[-1:]


def check_direct(device: int) -> None:
    """Raises RuledOut unless the driver and Linux allow the direct route."""
    if not acl.kernels_reach_host(device):
        raise RuledOut("the driver does not say that vector cores can reach host memory")
    # A DMA pins its pages anew for each copy, so the staged route is safe on any Linux.
    if linux.version() <= (5, 10):
        raise RuledOut("Linux 5.10 and older may move pages that are mapped for the device")
