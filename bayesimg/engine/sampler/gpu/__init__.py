"""The sampler's sweeps on an NVIDIA GPU, compiled by numba and LLVM to PTX."""
