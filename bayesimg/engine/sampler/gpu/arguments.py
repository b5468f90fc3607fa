"""The calling convention of a kernel, whose parameters all have eight bytes.

An integer or a float is one parameter. An array is its device address followed by its shape. A
tuple is the concatenation of its items. The two classes below describe the other arguments.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from bayesimg.engine.sampler.gpu.intrinsics import emit_register_read

_INT64 = ir.IntType(64)
_SHARED_ADDRESS_SPACE = 3


@dataclass(frozen=True)
class SharedArray:
    """An uninitialised array in a thread block's shared memory. It takes no parameter."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True, eq=False)
class TiledArray:
    """An array [..., lane], which thread block x sees with its lanes starting at x * `width`."""

    array: NDArray[Any]
    width: int


def flatten_arguments(value: Any) -> Iterator[NDArray[Any] | int | float]:
    """Yield the kernel parameters of `value`, with each array in place of its address."""
    if isinstance(value, tuple):
        for item in value:
            yield from flatten_arguments(item)
    elif isinstance(value, TiledArray):
        yield from (value.array, *value.array.shape[:-1])
    elif isinstance(value, np.ndarray):
        yield from (value, *value.shape)
    elif not isinstance(value, SharedArray):
        yield int(value) if isinstance(value, int | np.integer) else float(value)


def describe_arguments(value: Any) -> str:
    """Return a string that includes all that compiled code assumes about `value`."""
    if isinstance(value, tuple):
        return f"({', '.join(map(describe_arguments, value))})"
    if isinstance(value, TiledArray):
        return f"{describe_arguments(value.array)}[{value.width} of {value.array.shape[-1]}]"
    return str(value if isinstance(value, SharedArray) else get_numba_type(value))


def get_numba_type(value: Any) -> Any:
    """Return the type with which a kernel receives `value`."""
    if isinstance(value, tuple):
        return numba.types.BaseTuple.from_types([*map(get_numba_type, value)], type(value))
    array = value.array if isinstance(value, TiledArray) else value
    if isinstance(array, np.ndarray | SharedArray):
        return numba.types.Array(numba.from_dtype(array.dtype), len(array.shape), "C")
    return numba.int64 if isinstance(value, int | np.integer) else numba.float64


def list_parameter_types(context: Any, value: Any) -> list[Any]:
    """Return the LLVM types of the kernel parameters of `value`."""
    return [
        context.get_data_type(numba.from_dtype(item.dtype)).as_pointer()
        if isinstance(item, np.ndarray)
        else context.get_value_type(get_numba_type(item))
        for item in flatten_arguments(value)
    ]


def emit_argument(context: Any, builder: Any, value: Any, parameters: Iterator[Any]) -> Any:
    """Emit the inverse of `flatten_arguments`, which consumes the LLVM values `parameters`."""
    numba_type = get_numba_type(value)
    if isinstance(value, tuple):
        items = [emit_argument(context, builder, item, parameters) for item in value]
        return context.make_tuple(builder, numba_type, items)
    if not isinstance(numba_type, numba.types.Array):
        return next(parameters)
    item_type = context.get_data_type(numba_type.dtype)
    if isinstance(value, SharedArray):
        variable = ir.GlobalVariable(
            builder.module,
            ir.ArrayType(item_type, math.prod(value.shape)),
            builder.module.get_unique_name("shared"),
            _SHARED_ADDRESS_SPACE,
        )
        variable.linkage, variable.align = "internal", 8
        data = builder.addrspacecast(variable, item_type.as_pointer())
        shape = [*map(_INT64, value.shape)]
    elif isinstance(value, TiledArray):
        first_lane = builder.mul(emit_register_read(builder, "ctaid.x"), _INT64(value.width))
        data = builder.gep(next(parameters), [first_lane])
        shape = [*(next(parameters) for _ in value.array.shape[1:]), _INT64(value.array.shape[-1])]
    else:
        data, *shape = (next(parameters) for _ in range(value.ndim + 1))
    strides = [_INT64(context.get_abi_sizeof(item_type))]
    for size in shape[:0:-1]:
        strides.insert(0, builder.mul(size, strides[0]))
    array = context.make_array(numba_type)(context, builder)
    context.populate_array(
        array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None
    )
    return array._getvalue()
