"""A digest of nested values and tensors that is the same in every process and on every host."""

import sys
from collections.abc import Mapping
from typing import Any

from blake3 import blake3

from lmcache_ascend.core.keys import digest

# Images are hashed on the scheduler's thread. From this size, several threads are faster than one.
_THREADED_BYTES = 4 << 20
_THREADS = 4


class UnknownContent(Exception):
    """This process cannot tell which weights or inputs the model will be given."""


def content_digest(value: object) -> bytes:
    """Raises UnknownContent for a type that has no digest, and for a tensor on a device."""
    if isinstance(value, str):
        return digest(b"str", value.encode("utf-8", "surrogatepass"))
    if isinstance(value, bytes):
        return digest(b"bytes", value)
    if value is None or isinstance(value, bool | int | float):
        return digest(b"scalar", repr(value).encode())
    if isinstance(value, Mapping):
        return digest(b"map", *sorted(content_digest(pair) for pair in value.items()))
    if isinstance(value, list | tuple):
        return digest(b"list", *map(content_digest, value))
    # Neither library is imported here: a value can be a tensor only if its library is loaded.
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(value, torch.Tensor):
        if value.device.type != "cpu":
            raise UnknownContent("a tensor is not in host memory")
        flat = value.detach().contiguous().view(-1).as_strided((value.numel(),), (1,))
        return _array_digest(value, flat.view(torch.uint8).numpy())
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and not value.dtype.hasobject:
        return _array_digest(value, numpy.ravel(value).view(numpy.uint8))
    raise UnknownContent(f"no digest is defined for {type(value).__name__}")


def _array_digest(array: Any, raw: Any) -> bytes:
    threads = _THREADS if raw.nbytes >= _THREADED_BYTES else 1
    form = f"{array.dtype} {tuple(array.shape)}".encode()
    return digest(b"array", form, blake3(raw, max_threads=threads).digest())
