"""Keeps the fake NPU's own work out of the host's costs. On a real NPU, these do nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lmcache_ascend.testing import emulator, is_simulated

_LARGE_BYTES = 1 << 20


@contextmanager
def moving_no_bytes(ends_when_polled: bool = False) -> Iterator[None]:
    """Copies are checked and counted. By default they end only in `run`, never inside a hook."""
    if not is_simulated():
        yield
        return
    runtime = emulator.load()
    before = {name: runtime.get(name) for name in ("no_bytes", "patience")}
    runtime.set(no_bytes=1, patience=0 if ends_when_polled else 2**60)
    try:
        yield
    finally:
        runtime.set(**before)


def run() -> None:
    """Has the fake NPU do all that is queued, as a real one does by itself."""
    if is_simulated():
        torch.npu.synchronize()


class UntouchedZeros(TorchFunctionMode):
    """The rival clears its pool as it starts, which takes memory that nothing will read."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_simulated() and function.__name__ == "zeros" and kwargs.get("device") == "cpu":
            tensor = torch.empty(*args, **kwargs)
            return tensor if tensor.nbytes >= _LARGE_BYTES else tensor.zero_()
        return function(*args, **kwargs)
