"""The settings of an ASL analysis."""

from dataclasses import dataclass

from bayesimg.arrays import Floats
from bayesimg.models.aslrest import AslPhysiology


@dataclass(frozen=True, eq=False)
class Settings:
    """The model's components and priors.

    A single delay fixes the arrival time and bolus duration, and has no arterial component.

    Attributes
    ----------
    consensus
        Use the assumptions of Alsop et al. (2015).
    fractions
        Grey and white matter, each [x, y, z]: covariates of the prior on perfusion, and required
        by `correct_partial_volume`.
    noise_sd, snr
        The noise of one difference, for a series too short to estimate it.
    arrival_map
        A voxelwise prior mean of the tissue arrival time (s), which replaces its spatial prior.
    """

    physiology: AslPhysiology | None = None
    spatial: bool = True
    arterial: bool = True
    infer_bolus: bool = False
    infer_t1: bool = False
    dispersion: bool = False
    consensus: bool = False
    downweight: bool = True
    fractions: tuple[Floats, Floats] | None = None
    correct_partial_volume: bool = False
    noise_sd: float | None = None
    snr: float | None = None
    seed: int = 0
    fix_arrival: bool = False
    arrival_map: Floats | None = None
