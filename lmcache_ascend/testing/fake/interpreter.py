"""Runs real Triton kernels in Triton's own interpreter, in place on the fake device's memory."""

import functools
import math
import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from lmcache_ascend.testing.fake import graphs, streams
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
    _remember_repeated_work(interpreter, triton.language)
    # Kernels size their grids by the number of cores, and each program costs the interpreter time.
    cores = {"num_aicore": 1, "num_vectorcore": 1}
    utils = SimpleNamespace(get_device_properties=lambda device: cores)
    triton.runtime.driver.set_active(SimpleNamespace(utils=utils))


def _run_in_place(executor: Any) -> None:
    run = executor.__call__

    def pin_down(value: Any) -> Any:
        """Returns an alias, since a graph keeps an address even if the tensor is given another."""
        return value.detach() if isinstance(value, Tensor) else value

    def launch(self: Any, *args: Any, **kwargs: Any) -> None:
        streams.current_stream().drain()
        run(self, *args, **kwargs)
        if graphs.is_capturing():
            options = {name: pin_down(value) for name, value in kwargs.items()}
            graphs.record(functools.partial(run, self, *map(pin_down, args), **options))

    executor.__call__ = launch
    executor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    executor._restore_args_dev = lambda *args: None


def _mend_arithmetic(interpreter: Any, tl: Any) -> None:
    """Fixes the interpreter's two faults: integer arithmetic on bfloat16, mistyped comparisons."""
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

    def get_bf16(self: Any, value: float) -> Any:
        return cast(self, self.get_fp32(value), tl.bfloat16)

    builder.cast_impl, builder.binary_op, builder.get_bf16 = cast, binary_op, get_bf16


def _allow_any_block_length(interpreter: Any, tl: Any) -> None:
    """triton-ascend takes blocks of any length, while stock Triton takes only powers of two."""

    def arange(self: Any, start: int, end: int, *, ret_ty: Any = None) -> Any:
        block = ret_ty or tl.block_type(tl.int32, [end - start])
        values = self.builder.create_make_range(block.to_ir(self.builder), start, end)
        return self.tensor(values, block)

    tl.core.validate_block_shape = math.prod
    interpreter.TritonSemantic.arange = arange


def _remember_repeated_work(interpreter: Any, tl: Any) -> None:
    """Caches types and shapes, whose recomputation takes most of a small kernel's time."""
    stock_numpy_type = interpreter._get_np_dtype
    numpy_types: dict[str, Any] = {}

    def numpy_type(triton_type: Any) -> Any:
        if triton_type.name not in numpy_types:
            numpy_types[triton_type.name] = stock_numpy_type(triton_type)
        return numpy_types[triton_type.name]

    @functools.cache
    def shape_and_size(shape: tuple[int, ...]) -> tuple[Any, Any]:
        return tl.tuple([tl.constexpr(length) for length in shape]), tl.constexpr(math.prod(shape))

    def make_tensor(self: Any, handle: Any, type: Any) -> None:
        self.handle, self.type, self.dtype = handle, type, type.scalar
        self.shape, self.numel = shape_and_size(tuple(type.shape) if type.is_block() else ())

    # Each launch patches `triton.language` for the interpreter and then restores it. Nothing is
    # compiled here, so the patch can stay.
    stock_patch_language, patched = interpreter._patch_lang, set()
    kept = SimpleNamespace(restore=lambda: None)

    def patch_language(function: Any) -> Any:
        if function.__module__ not in patched:
            stock_patch_language(function)
            patched.add(function.__module__)
        return kept

    interpreter._get_np_dtype, interpreter._patch_lang = numpy_type, patch_language
    tl.tensor.__init__ = make_tensor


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
