"""Runs a CPU function as a device operator: at once, or queued on the current stream.

An operator that only writes to its arguments is queued. One that returns new tensors runs at once,
because their shapes are not known before it has run. It first drains its own stream, and no other.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lmcache_ascend.testing.fake import acl, graphs, memory, streams

Function = Callable[..., Any]

# Attention's schema types these as lists of integers, so torch reads a tensor given for one into a
# list. Other operators take tensors under the same names.
_LISTS_OF_INTEGERS = ("actual_seq_lengths", "actual_seq_lengths_kv")


class Call:
    """One call's arguments, with a host view in place of each device tensor."""

    def __init__(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], host_indices: bool = False
    ) -> None:
        self._name, self._host_indices = name, host_indices
        self._index: int | None = None
        self._originals: dict[int, Tensor] = {}
        self.args = [self._lower(value, False) for value in args]
        self.kwargs = {key: self._lower_keyword(key, value) for key, value in kwargs.items()}
        self.stream = streams.current_stream(self._index)
        if self.stream.stream_id:
            streams.counters["operators"] += 1

    def run(self, function: Function) -> Any:
        self.stream.drain()
        result = self._lift(function(*self.args, **self.kwargs))
        if graphs.is_capturing():
            self._record(function, result)
        return result

    def enqueue(self, function: Function) -> None:
        if self.stream.moves_bytes:
            graphs.submit(self.stream, functools.partial(function, *self.args, **self.kwargs))

    def _record(self, function: Function, result: Any) -> None:
        """Adds the call to the graph. A replay writes its results where the capture put them."""
        if isinstance(result, int | float):
            raise RuntimeError(f"{self._name}: the host cannot read a value during a capture")
        targets = [memory.host_view(tensor) for tensor in _tensors(result)]
        args, kwargs = self.args, self.kwargs

        def replay() -> None:
            for target, fresh in zip(targets, _tensors(function(*args, **kwargs)), strict=True):
                assert target.shape == fresh.shape, "a shape in a graph depends on its data"
                if target.data_ptr() != fresh.data_ptr():
                    target.copy_(fresh)

        graphs.record(replay)

    def _lower_keyword(self, key: str, value: Any) -> Any:
        if "attention" in self._name and key in _LISTS_OF_INTEGERS and isinstance(value, Tensor):
            return value.tolist()
        return self._lower(value, False)

    def _lower(self, value: Any, in_list: bool) -> Any:
        if isinstance(value, Tensor):
            if not value.is_cpu:
                self._require_one_device(value.get_device())
                view = memory.host_view(value)
                self._originals[id(view)] = value
                return view
            if value.dim() and not (in_list and self._host_indices):
                self._refuse("cpu")
            return value.clone()  # a host operand is read when the operator is submitted
        if type(value) in (list, tuple):
            return type(value)(self._lower(item, True) for item in value)
        if isinstance(value, torch.device) and value.type == "npu":
            self._index = acl.device_index(value)
            return memory.CPU
        return value

    def _require_one_device(self, index: int) -> None:
        if self._index not in (None, index):
            self._refuse(f"npu:{index}")
        self._index = index

    def _refuse(self, other: str) -> None:
        raise RuntimeError(
            f"{self._name}: Expected all tensors to be on the same device, "
            f"but found npu:{acl.device_index(self._index)} and {other}"
        )

    def _lift(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            original = self._originals.get(id(value))
            if original is None:
                return memory.move_to_device(value, self.stream.device_index)
            if original.shape != value.shape:  # an empty `out` was resized
                original.set_(memory.move_to_device(value, self.stream.device_index))
            return original
        if isinstance(value, list):
            return [self._lift(item) for item in value]
        return tuple(map(self._lift, value)) if isinstance(value, tuple) else value


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def operator(function: Function) -> Function:
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad(), torch._C.DisableTorchFunction():
            return Call(function.__name__, args, kwargs).run(function)

    return run


def queued_operator(function: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(function)
    def enqueue(*args: Any, **kwargs: Any) -> None:
        with torch.no_grad(), torch._C.DisableTorchFunction():
            Call(function.__name__, args, kwargs).enqueue(function)

    return enqueue
