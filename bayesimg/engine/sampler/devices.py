"""The devices that can run the sampler's sweeps."""

from typing import Literal, get_args

from bayesimg.errors import InputError

Device = Literal["cpu", "cuda"]
# A GPU needs thousands of concurrent chains, whereas a CPU block should fit in the cache.
GPU_BLOCK_SIZE = 2048


def check_device_name(device: str) -> None:
    """Raise `InputError` if `device` is not a known device name."""
    if device not in get_args(Device):
        raise InputError(f"`device`: expected {' or '.join(get_args(Device))}, found {device!r}")


def require_device(device: Device) -> None:
    """Raise `InputError` if `device` is unavailable. There is no fallback to the CPU."""
    if device == "cpu":
        return
    try:
        from bayesimg.engine.sampler.gpu.driver import activate_context

        activate_context()
    except ImportError as error:
        raise InputError(
            "`device=cuda` needs cuda-bindings: pip install 'bayesimg[cuda]'"
        ) from error
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"`device=cuda` found no NVIDIA GPU with a driver for CUDA 13 or later: {cause}"
        ) from error
