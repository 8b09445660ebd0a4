"""Keeps the fake NPU's own work out of the host's costs. On a real NPU, these do nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lmcache_ascend.bench import clocks
from lmcache_ascend.testing import emulator, is_simulated

_LARGE_BYTES = 1 << 20
_FOREVER = 2**60  # polls of an event


@contextmanager
def moving_no_bytes(ends_when_polled: bool = False) -> Iterator[None]:
    """Has the fake NPU check and count copies, but not carry them out. `clocks` omit its time.

    A copy ends only in `run`, and so never inside a hook, unless `ends_when_polled` is set.
    """
    if not is_simulated():
        yield
        return
    runtime = emulator.load()
    before = {name: runtime.get(name) for name in ("no_bytes", "patience")}
    runtime.set(no_bytes=1, patience=0 if ends_when_polled else _FOREVER)
    try:
        with clocks.leaving_out_the_fake():
            yield
    finally:
        runtime.set(**before)


def run(ranks: int = 1) -> None:
    """Has the fake NPU do all that is queued, as a real one does by itself."""
    if is_simulated():
        for index in range(min(ranks, torch.npu.device_count())):
            torch.npu.synchronize(index)


class UntouchedZeros(TorchFunctionMode):
    """Leaves large `torch.zeros` on the host uninitialised, so that they take no memory.

    OffloadingConnector clears its whole pool as it starts, and nothing reads those zeros.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_simulated() and function.__name__ == "zeros" and kwargs.get("device") == "cpu":
            tensor = torch.empty(*args, **kwargs)
            return tensor if tensor.nbytes >= _LARGE_BYTES else tensor.zero_()
        return function(*args, **kwargs)
