"""The arguments of the workflows that run the voxelwise MCMC sampler."""

from dataclasses import dataclass
from typing import Any, Literal

from bayesimg.workflows.arguments import ClusterArguments, describe

MAX_SWEEPS = 10**7


def describe_sweep_count(default: int | None, note: str = "") -> Any:
    """Declare `njumps`, whose default differs between workflows."""
    return describe(f"MCMC sweeps after burn-in.{note}", default, minimum=1, maximum=MAX_SWEEPS)


def describe_thinning(default: int | None, note: str = "") -> Any:
    """Declare `sampleevery`, whose default differs between workflows."""
    return describe(f"MCMC sweeps per stored sample.{note}", default, minimum=1, maximum=MAX_SWEEPS)


@dataclass(frozen=True, kw_only=True)
class McmcArguments(ClusterArguments):
    """The burn-in and the device. Subclasses add `njumps` and `sampleevery`."""

    burnin: int = describe("MCMC sweeps to discard.", 1000, minimum=0, maximum=MAX_SWEEPS)
    device: Literal["cpu", "cuda"] = describe(
        "Where MCMC runs. cuda has not yet been tested on a real GPU.", "cpu"
    )
