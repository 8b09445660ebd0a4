"""Runs real Triton kernels in Triton's own interpreter, in place on the fake device's memory."""

import math
import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from lmcache_ascend.testing.fake import streams
from lmcache_ascend.testing.fake.imports import add_module, after_import


def install() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # only then does vLLM accept Triton with no driver
    after_import("triton", _patch)


def _patch(triton: Any) -> None:
    from triton.runtime import interpreter

    _run_in_place(interpreter.GridExecutor)
    _mend_arithmetic(interpreter, triton.language)
    _allow_any_block_length(interpreter, triton.language)
    _add_cann_extension(interpreter, triton.language)
    # Kernels size their grids by these, and the interpreter pays for each program.
    cores = {"num_aicore": 1, "num_vectorcore": 1}
    utils = SimpleNamespace(get_device_properties=lambda device: cores)
    triton.runtime.driver.set_active(SimpleNamespace(utils=utils))


def _run_in_place(executor: Any) -> None:
    def before_launch(self: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        streams.current_stream().drain()
        return args, kwargs

    executor._init_args_hst = before_launch
    executor._restore_args_dev = lambda *args: None


def _mend_arithmetic(interpreter: Any, tl: Any) -> None:
    """The interpreter computes on bfloat16 as on integers, and mistypes comparisons."""
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    stock_cast, stock_binary_op = builder.cast_impl, builder.binary_op

    def cast(self: Any, source: Any, to: Any) -> Any:
        if source.dtype.scalar == tl.bfloat16:
            source = handle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if to.scalar != tl.bfloat16:
            return stock_cast(self, source, to)
        bits = source.data.astype(np.float32).view(np.uint32)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return handle(nearest_even.astype(np.uint16), tl.bfloat16)

    def binary_op(self: Any, left: Any, right: Any, op: Any) -> Any:
        narrow = left.dtype.scalar == tl.bfloat16
        if narrow:
            left, right = cast(self, left, tl.float32), cast(self, right, tl.float32)
        result = stock_binary_op(self, left, right, op)
        if result.data.dtype == bool:
            return handle(result.data, tl.int1)
        return cast(self, result, tl.bfloat16) if narrow else result

    builder.cast_impl, builder.binary_op = cast, binary_op


def _allow_any_block_length(interpreter: Any, tl: Any) -> None:
    """triton-ascend does; stock Triton wants powers of two."""

    def arange(self: Any, start: int, end: int, *, ret_ty: Any = None) -> Any:
        block = ret_ty or tl.block_type(tl.int32, [end - start])
        values = self.builder.create_make_range(block.to_ir(self.builder), start, end)
        return self.tensor(values, block)

    tl.core.validate_block_shape = math.prod
    interpreter.TritonSemantic.arange = arange


def _add_cann_extension(interpreter: Any, tl: Any) -> None:
    from triton.language.extra import libdevice

    def number(x: Any) -> int:
        return int(x.handle.data.item() if isinstance(x, tl.tensor) else getattr(x, "value", x))

    def region(*offsets_sizes_strides: Sequence[Any]) -> tuple[slice, ...]:
        axes = zip(*(map(number, values) for values in offsets_sizes_strides), strict=True)
        return tuple(slice(at, at + size * stride, stride) for at, size, stride in axes)

    def block_like(x: Any, data: np.ndarray) -> Any:
        handle = interpreter.TensorHandle(data, x.handle.dtype)
        return tl.tensor(handle, tl.block_type(x.dtype, list(data.shape)))

    def extract_slice(ful: Any, offsets: Any, sizes: Any, strides: Any) -> Any:
        return block_like(ful, ful.handle.data[region(offsets, sizes, strides)].copy())

    def insert_slice(ful: Any, sub: Any, offsets: Any, sizes: Any, strides: Any) -> Any:
        data = ful.handle.data.copy()
        data[region(offsets, sizes, strides)] = sub.handle.data
        return block_like(ful, data)

    def get_element(src: Any, indice: Any) -> Any:
        data = src.handle.data[tuple(map(number, indice))].reshape(1)
        return tl.tensor(interpreter.TensorHandle(data, src.handle.dtype), src.dtype)

    add_module(
        "triton.language.extra.cann.extension",
        extract_slice=extract_slice,
        insert_slice=insert_slice,
        get_element=get_element,
    )
    public = {name: value for name, value in vars(libdevice).items() if not name.startswith("_")}
    add_module("triton.language.extra.cann.libdevice", **public)
