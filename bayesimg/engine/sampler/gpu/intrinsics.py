"""CUDA's thread indices and barrier, for numba functions that compile to PTX."""

from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from bayesimg.numerics.numba_internals import cgutils

_INT32 = ir.IntType(32)


def emit_register_read(builder: Any, register: str) -> Any:
    """Emit a read of a special register such as "tid.x", and return it as an int64."""
    function = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(_INT32, []), f"llvm.nvvm.read.ptx.sreg.{register}"
    )
    return builder.zext(builder.call(function, []), ir.IntType(64))


def _create_register_reader(register: str) -> Any:
    def define_reader(_: Any) -> Any:
        return numba.int64(), lambda context, builder, *_: emit_register_read(builder, register)

    return intrinsic(define_reader)


def _define_barrier(_: Any) -> Any:
    def emit_code(context: Any, builder: Any, *_: Any) -> None:
        function = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(ir.VoidType(), [_INT32]),
            "llvm.nvvm.barrier.cta.sync.aligned.all",
        )
        builder.call(function, [_INT32(0)])

    return numba.void(), emit_code


get_thread_x = _create_register_reader("tid.x")
get_thread_y = _create_register_reader("tid.y")
get_block_y = _create_register_reader("ctaid.y")
synchronise_threads = intrinsic(_define_barrier)
