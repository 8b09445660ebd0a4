"""Gives the device every torch operator that the CPU has."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lmcache_ascend.testing.fake import acl, copies, memory
from lmcache_ascend.testing.fake.dispatch import Call, Function

aten = torch.ops.aten

# These touch only sizes and strides, so the CPU's kernel serves as it is.
_VIEWS = (
    *("_reshape_alias", "as_strided", "unfold", "view", "view_as_complex", "view_as_real"),
    *("is_set_to", "set_.source_Storage", "set_.source_Storage_storage_offset"),
    "set_.source_Tensor",
)
_TAKE_HOST_INDICES = ("index", "index_put", "index_put_", "_index_put_impl_")
# torch hands us a number in place of a tensor, as in `x % 2`, but these take it back only through
# another of their overloads.
_TAKE_NUMBERS = frozenset(
    name + in_place
    for name in (
        *("remainder", "fmod", "copysign", "xlogy", "bitwise_and", "bitwise_or", "bitwise_xor"),
        *("bitwise_left_shift", "bitwise_right_shift"),
    )
    for in_place in ("", "_")
)
_PRODUCTS = ("mm", "addmm", "bmm")
# Operators with these tags cannot be queued. A random one must read the generator's state now, and
# an in-place view changes a shape that the caller sees at once.
_CANNOT_WAIT = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}

_libraries: list[torch.library.Library] = []  # registrations last as long as their library


def install() -> None:
    cpu_key = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    kernels: dict[str, Function] = {}
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        namespace, name = qualified.split("::")
        if namespace == "aten":
            kernels[name] = functools.partial(_run_by_name, name)
    kernels |= {name: functools.partial(_find(name).redispatch, cpu_key) for name in _VIEWS}
    kernels |= {name: functools.partial(_run_widened, _find(name)) for name in _PRODUCTS}
    kernels |= {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "resize_": _resize,
        "convolution_overrideable": functools.partial(_run_widened, aten.convolution.default),
        "mm.dtype": lambda a, b, out_dtype: torch.mm(a.to(out_dtype), b.to(out_dtype)),
        "_copy_from": copies.copy,
        "_to_copy": copies.to_copy,
        "_has_compatible_shallow_copy_type": lambda a, b: True,  # allows `parameter.data = ...`
    }
    library, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([library, fallback])
    for name, kernel in kernels.items():
        library.impl(name, kernel, "PrivateUse1")
    library.impl("_has_compatible_shallow_copy_type", lambda a, b: True, "AutogradPrivateUse1")
    fallback.fallback(_run, "PrivateUse1")
    Tensor.record_stream = lambda tensor, stream: None  # queued work keeps its tensors alive


@functools.cache
def _find(name: str) -> Any:
    base, _, overload = name.partition(".")
    return getattr(getattr(aten, base), overload or "default")


def _run_by_name(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _run(_find(name), *args, **kwargs)


def _run(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, host_indices, output = _describe(op)
    call = Call(name, args, kwargs, host_indices)
    if name in _TAKE_NUMBERS:
        op = op.overloadpacket
    if output is not None:
        written = args[0] if output == "self" else kwargs[output]
        if written.numel():  # an empty `out` is there to be resized
            call.enqueue(op)
            return written
    return call.run(op)


@functools.cache
def _describe(op: Any) -> tuple[str, bool, str | None]:
    """Returns the name, whether it takes host indices, and its output argument if it can wait."""
    schema, name = op._schema, op.__name__.partition(".")[0]
    written = [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    can_wait = (
        len(written) == len(schema.returns) == 1
        and schema.returns[0].alias_info is not None
        and (written[0].kwarg_only or written[0].name == "self")
        and not _CANNOT_WAIT.intersection(op.tags)
    )
    return name, name in _TAKE_HOST_INDICES, written[0].name if can_wait else None


def _run_widened(op: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """Computes in float32, because most CPUs multiply 16-bit floats several times more slowly."""

    def widened(*operands: Any, **scales: Any) -> Tensor:
        if (dtype := operands[0].dtype) not in (torch.float16, torch.bfloat16):
            return op(*operands, **scales)
        wide = (x.float() if isinstance(x, Tensor) else x for x in operands)
        return op(*wide, **scales).to(dtype)

    return Call(op.__name__, args, kwargs).run(widened)


def _allocate(template: Tensor, device: torch.device) -> Tensor:
    index = acl.device_index(device)
    if index >= acl.device_count():
        raise RuntimeError(f"Invalid device {device}: there are {acl.device_count()} NPUs")
    return memory.move_to_device(memory.poisoned(template, memory.OWN_PAGES_BYTES), index)


def _empty(size: Sequence[int], *, device: torch.device, **options: Any) -> Tensor:
    return _allocate(aten.empty.memory_format(size, device=memory.CPU, **options), device)


def _empty_strided(
    size: Sequence[int], stride: Sequence[int], *, device: torch.device, **options: Any
) -> Tensor:
    return _allocate(aten.empty_strided.default(size, stride, device=memory.CPU, **options), device)


def _resize(tensor: Tensor, size: Sequence[int], memory_format: object = None) -> Tensor:
    if tensor.shape == tuple(size):
        return tensor
    resized = _empty(size, dtype=tensor.dtype, device=tensor.device)
    end = (tensor.storage_offset() + math.prod(size)) * tensor.element_size()
    if end <= tensor.untyped_storage().nbytes():
        return tensor.as_strided_(size, resized.stride())
    kept = min(tensor.numel(), resized.numel())
    resized.view(-1)[:kept] = tensor.reshape(-1)[:kept]
    return tensor.set_(resized)
