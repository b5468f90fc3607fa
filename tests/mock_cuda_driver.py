"""A mock of the CUDA driver API, which runs kernels on the CPU.

It executes the optimised LLVM IR from which the PTX was emitted, with one operating system thread
for each CUDA thread and real barriers. Device memory is separate from the host's arrays.
"""

# ruff: noqa: N802

import ctypes
import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np

_REGISTERS = ("tid.x", "tid.y", "ctaid.x", "ctaid.y")
_MAX_THREADS_PER_BLOCK = 1024


def _compile_for_host(source):
    """Return a JIT engine whose `run_thread` takes the registers, a barrier and the parameters."""
    header = re.search(r"define ptx_kernel void @(\w+)\((.*)\) local_unnamed_addr.*\{", source)
    kinds = re.findall(r"(?:^|, )(ptr|i64|double) ", header[2])
    prefix = ", ".join([*(f"i32 %sreg.{name}" for name in _REGISTERS), "ptr %sreg.barrier"])
    source = source.replace(header[0], f"define void @{header[1]}({prefix}, {header[2]}) {{")
    source = re.sub(
        r"(?:tail )?call .*@llvm\.nvvm\.read\.ptx\.sreg\.([\w.]+)\(\).*",
        r"add i32 %sreg.\1, 0",
        source,
    )
    source = re.sub(
        r"(?:tail )?call void @llvm\.nvvm\.barrier.*",
        "call void @pthread_barrier_wait(ptr %sreg.barrier)",
        source,
    )
    loads = "".join(
        f"%a{k} = getelementptr ptr, ptr %parameters, i64 {k}\n"
        f"%b{k} = load ptr, ptr %a{k}\n%c{k} = load {kind}, ptr %b{k}\n"
        for k, kind in enumerate(kinds)
    )
    values = ", ".join(f"{kind} %c{k}" for k, kind in enumerate(kinds))
    module = llvm.parse_assembly(
        f"{source}\ndeclare void @pthread_barrier_wait(ptr)\n"
        f"define void @run_thread({prefix}, ptr %parameters) {{\n"
        f"{loads}call void @{header[1]}({prefix}, {values})\nret void\n}}"
    )
    machine = llvm.Target.from_default_triple().create_target_machine(opt=1, jit=True)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


class MockDriver:
    """Replaces the module `cuda.bindings.driver`."""

    def __init__(self):
        from cuda.bindings import driver

        self.CUresult, self.CUctx_flags = driver.CUresult, driver.CUctx_flags
        self.success = driver.CUresult.CUDA_SUCCESS
        self.ir_by_ptx, self.allocations = {}, {}
        self.launch_count, self.last_launched_ptx = 0, None
        self.executor = ThreadPoolExecutor(_MAX_THREADS_PER_BLOCK)
        self.cuInit = self.cuDevicePrimaryCtxSetFlags = lambda *_: (self.success,)
        self.cuCtxSetCurrent = self.cuStreamSynchronize = lambda _: (self.success,)
        self.cuDeviceGet = self.cuDevicePrimaryCtxRetain = lambda _: (self.success, 1)

    def record_ir(self, emit_assembly):
        def emit_and_record(module, machine):
            source = str(module)
            self.ir_by_ptx[ptx := emit_assembly(module, machine)] = source
            return ptx

        return emit_and_record

    def cuModuleLoadData(self, image):
        assert image.endswith(b"\0")
        return self.success, image[:-1].decode()

    def cuModuleGetFunction(self, ptx, name):
        assert f".entry {name.decode()}(" in ptx
        return self.success, (ptx, _compile_for_host(self.ir_by_ptx[ptx]))

    def cuMemAllocAsync(self, size, stream):
        memory = np.full(size, 0xFF, np.uint8)
        self.allocations[memory.ctypes.data] = memory
        return self.success, memory.ctypes.data

    def cuMemFreeAsync(self, address, stream):
        del self.allocations[address]
        return (self.success,)

    def _copy_memory(self, target, source, size, device_address):
        assert any(
            start <= device_address <= start + len(memory) - size
            for start, memory in list(self.allocations.items())
        )
        ctypes.memmove(target, source, size)
        return (self.success,)

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        return self._copy_memory(target, source, size, target)

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        return self._copy_memory(target, source, size, source)

    def cuLaunchKernel(self, function, *arguments):
        grid, block, parameters = arguments[:3], arguments[3:6], arguments[8]
        thread_count = block[0] * block[1]
        assert grid[2] == block[2] == 1 and thread_count <= _MAX_THREADS_PER_BLOCK
        self.last_launched_ptx, engine = function
        self.launch_count += 1
        run_thread = ctypes.CFUNCTYPE(None, *[ctypes.c_int] * 4, *[ctypes.c_void_p] * 2)(
            engine.get_function_address("run_thread")
        )
        barrier = (ctypes.c_int64 * 16)()
        assert ctypes.CDLL(None).pthread_barrier_init(barrier, None, thread_count) == 0
        # Shared memory is a global variable, so thread blocks run one at a time.
        for block_index in itertools.product(*map(range, grid[:2])):
            futures = [
                self.executor.submit(run_thread, *thread_index, *block_index, barrier, parameters)
                for thread_index in itertools.product(*map(range, block[:2]))
            ]
            for future in futures:
                future.result()
        return (self.success,)
