"""Load and launch kernels through the CUDA driver API. This module requires cuda-bindings."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

# Each host thread has its own stream, so that the kernels of several blocks of voxels overlap.
_STREAM = driver.CU_STREAM_PER_THREAD
_ALIGNMENT = 256
_context_lock = threading.Lock()


def _call_driver(name: str, *arguments: Any) -> Any:
    """Call a driver function, and return its result if it has one, or raise `RuntimeError`."""
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{name} returned {status.name}")
    return results[0] if results else None


@functools.cache
def _retain_context() -> Any:
    _call_driver("cuInit", 0)
    device = _call_driver("cuDeviceGet", 0)
    # By default a thread spins while it waits for a kernel, which occupies a core.
    flags = driver.CUctx_flags.CU_CTX_SCHED_BLOCKING_SYNC
    _call_driver("cuDevicePrimaryCtxSetFlags", device, int(flags))
    return _call_driver("cuDevicePrimaryCtxRetain", device)


def activate_context() -> None:
    """Bind the first visible GPU to this thread. Raise `RuntimeError` if there is none."""
    with _context_lock:
        context = _retain_context()
    _call_driver("cuCtxSetCurrent", context)


@functools.cache
def load_kernel(ptx: str, name: str) -> Any:
    """Have the driver compile `ptx`, and return the handle of the kernel `name`."""
    activate_context()
    module = _call_driver("cuModuleLoadData", ptx.encode() + b"\0")
    return _call_driver("cuModuleGetFunction", module, name.encode())


def launch_kernel(
    kernel: Any,
    grid_shape: tuple[int, int],
    block_shape: tuple[int, int],
    parameters: Sequence[NDArray[Any] | int | float],
    *,
    updated: Sequence[NDArray[Any]] = (),
    outputs: Sequence[NDArray[Any]] = (),
) -> None:
    """Run `kernel` to completion, on device copies of the arrays among its `parameters`.

    The contiguous arrays in `updated` and `outputs` are copied back, and `outputs` only back.
    """
    activate_context()
    sizes = [-(-getattr(value, "nbytes", 0) // _ALIGNMENT) * _ALIGNMENT for value in parameters]
    # Unlike cuMemFree, stream-ordered deallocation does not wait for other threads' kernels.
    memory = _call_driver("cuMemAllocAsync", max(sum(sizes), _ALIGNMENT), _STREAM)
    try:
        words, address, copies_to_host = np.zeros(len(parameters), np.int64), int(memory), []
        for index, (value, size) in enumerate(zip(parameters, sizes, strict=True)):
            if not isinstance(value, np.ndarray):
                words.view(type(value))[index] = value
                continue
            words[index] = address
            is_output = any(value is array for array in outputs)
            if size and not is_output:
                # From pageable memory, this returns once the driver has read the source.
                source = np.ascontiguousarray(value)
                _call_driver(
                    "cuMemcpyHtoDAsync", address, source.ctypes.data, source.nbytes, _STREAM
                )
            if size and (is_output or any(value is array for array in updated)):
                if not value.flags.c_contiguous:
                    raise ValueError(f"parameter {index}: expected a C-contiguous result array")
                copies_to_host.append((value.ctypes.data, address, value.nbytes))
            address += size
        pointers = words.ctypes.data + words.itemsize * np.arange(len(words))
        shapes = (*grid_shape, 1, *block_shape, 1)
        _call_driver("cuLaunchKernel", kernel, *shapes, 0, _STREAM, pointers.ctypes.data, 0)
        _call_driver("cuStreamSynchronize", _STREAM)
        for copy in copies_to_host:
            _call_driver("cuMemcpyDtoHAsync", *copy, _STREAM)
        _call_driver("cuStreamSynchronize", _STREAM)
    finally:
        # After a failed kernel this fails too, and its status would hide the cause.
        driver.cuMemFreeAsync(memory, _STREAM)
