"""Advance a block's chains on the GPU."""

import threading

import numpy as np

from bayesimg.arrays import LANES, Floats
from bayesimg.engine.forward_model.problem import InferenceProblem
from bayesimg.engine.sampler.gpu import driver
from bayesimg.engine.sampler.gpu.arguments import SharedArray, TiledArray, flatten_arguments
from bayesimg.engine.sampler.gpu.codegen import SignalSource
from bayesimg.engine.sampler.gpu.kernel import compile_sweep_kernel
from bayesimg.engine.sampler.gpu.ptx import ENTRY_NAME
from bayesimg.engine.sampler.moves import ChainTiles, MetropolisWorkspace
from bayesimg.engine.sampler.sweep_plan import SweepPlan
from bayesimg.errors import InputError

# A thread block is one warp wide, so that its threads never diverge and their reads coalesce.
MAX_BLOCK_WIDTH, THREADS_PER_VOXEL = 32, 4
_SHARED_MEMORY_BYTES = 48 * 1024
# This many blocks of voxels saturate an H100, and more would only use memory.
_launch_semaphore = threading.Semaphore(8)
_compile_lock = threading.Lock()


def _describe_workspace(plan: SweepPlan) -> MetropolisWorkspace:
    """Describe the workspace of the widest thread block for which it fits in shared memory."""
    row_count, move_size = plan.changed_rows.shape[1], max(plan.move_parameters.shape[1], 3)
    max_width = _SHARED_MEMORY_BYTES // (8 * (row_count + move_size + 2 + 2 * THREADS_PER_VOXEL))
    width, double = min(MAX_BLOCK_WIDTH, 2 ** (max_width.bit_length() - 1)), np.dtype(float)
    return MetropolisWorkspace._make(
        SharedArray((*shape, width), dtype)
        for shape, dtype in (
            ((row_count,), double),
            ((move_size,), double),
            ((), double),
            ((), np.dtype(np.int32)),
            ((THREADS_PER_VOXEL, 2), plan.weights.dtype),
        )
    )


class KernelLauncher:
    """Runs the sweeps of `problem` on the GPU."""

    def __init__(self, problem: InferenceProblem, plan: SweepPlan) -> None:
        self.signal, dispatch_indices = SignalSource.from_problem(problem)
        formulas = plan.formulas.copy()
        formulas[:, 0] = dispatch_indices
        self.plan = plan._replace(formulas=formulas)
        self.workspace = _describe_workspace(plan)
        self.design = np.ascontiguousarray(problem.design, plan.weights.dtype)

    def __call__(
        self, tiles: ChainTiles, sweep_count: int, adaptation_rate: float, draws: Floats
    ) -> None:
        """Advance the chains in `tiles`, and fill `draws` [tile, draw, row, lane]."""
        width = self.workspace.accepted.shape[0]
        arguments = (
            self.plan,
            ChainTiles._make(TiledArray(array, width) for array in tiles),
            self.workspace,
            self.design,
            sweep_count,
            float(adaptation_rate),
            TiledArray(draws, width),
        )
        try:
            with _compile_lock:
                ptx = compile_sweep_kernel(self.signal, self.plan.noise_type, arguments)
                kernel = driver.load_kernel(ptx, ENTRY_NAME)
            with _launch_semaphore:
                driver.launch_kernel(
                    kernel,
                    (LANES // width, len(draws)),
                    (width, THREADS_PER_VOXEL),
                    list(flatten_arguments(arguments)),
                    updated=(tiles.table, tiles.tuning, tiles.rng_states),
                    outputs=(draws,),
                )
        except Exception as error:  # compiler and driver errors have no other common base class
            cause = " ".join(str(error).split())[:300]
            raise InputError(
                f"the GPU could not compile or run this model ({cause}); use `device=cpu`"
            ) from error
