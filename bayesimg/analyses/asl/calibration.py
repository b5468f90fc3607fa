"""Estimate the magnetisation of arterial blood, which converts signal to ml/100g/min."""

from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import ArrayLike

from bayesimg.analyses.asl.constants import BLOOD_T2, PARTITION, REFERENCE_TISSUES
from bayesimg.arrays import Floats, Mask
from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.resampling import resample_image
from bayesimg.logs import get_logger
from bayesimg.models.aslrest import check_seconds

log = get_logger(__name__)

# M0 below this fraction of its median is noise, or outside the field of view.
_MIN_M0_FRACTION = 0.1
# On the mask's edge, M0 below this fraction of the interior's is partly skull or air.
_MIN_EDGE_FRACTION = 0.8
_MAX_EXTRAPOLATION_MM = 10.0
_CSF = REFERENCE_TISSUES["csf"]


@dataclass(frozen=True, eq=False)
class Reference:
    """A region of one tissue, by default CSF, whose mean M0 calibrates every voxel.

    The echo time and the T2s share their unit.
    """

    mask: Mask
    t1: float = _CSF.t1
    partition: float = _CSF.partition
    echo_time: float = 0.0
    t2: float = _CSF.t2
    t2_blood: float = BLOOD_T2


@dataclass(frozen=True, eq=False)
class Calibration:
    """The data and constants that convert signal to ml/100g/min.

    Attributes
    ----------
    m0 : float, or array of [x, y, z] or [x, y, z, repeat]
        The M0 of arterial blood, or an M0 image on the data's grid.
    efficiency : float
        The labelling efficiency, above 0 and at most 1.
    repetition_time : float, array of [repeat], or None
        The image's TR in seconds, to correct for incomplete recovery.
    t1, t1_white : float
        Tissue T1 for that correction, in seconds. Only partial-volume correction uses `t1_white`.
    partition : float
        The blood-brain partition coefficient, in ml/g.
    gain : float
        The gain of the ASL series relative to M0.
    reference : Reference or None
        A reference region. Without one, calibration is voxelwise.
    flip_angle : float
        The image's excitation angle, in degrees.
    correct_edges : bool
        Whether a low M0 on the mask's edge is extrapolated from the interior.
    """

    m0: ArrayLike
    efficiency: float
    repetition_time: ArrayLike | None = None
    t1: float = 1.3
    partition: float = PARTITION
    gain: float = 1.0
    reference: Reference | None = None
    t1_white: float = 1.1
    flip_angle: float = 90.0
    correct_edges: bool = True

    def __post_init__(self) -> None:
        if not 0 < self.efficiency <= 1:
            raise InputError(
                f"the labelling efficiency must be above 0 and at most 1, found {self.efficiency:g}"
            )
        if not 0 < self.gain < np.inf:
            raise InputError(
                f"calibration gain: expected a finite value above 0, found {self.gain:g}"
            )
        if np.ndim(self.m0) == 0 and not 0 < np.asarray(self.m0) < np.inf:
            raise InputError(f"M0: expected a finite value above 0, found {self.m0!s}")
        if self.repetition_time is not None:
            check_seconds(
                "M0's repetition time", self.repetition_time, positive=True, max_seconds=100
            )

    def compute_recovery(self, t1: float) -> Floats:
        """Return the steady-state fraction of M0 at each repetition time, for a tissue's `t1`."""
        if self.repetition_time is None:
            return np.ones(1)
        decay = np.exp(-np.asarray(self.repetition_time) / t1)
        return (1 - decay) / (1 - np.cos(np.radians(self.flip_angle)) * decay)

    def compute_relaxed_m0(self) -> Floats:
        """Return the mean M0 image, as it would be after full recovery."""
        m0 = np.asarray(self.m0, dtype=float)
        m0 = m0.reshape(*m0.shape[:3], -1)
        t1 = self.reference.t1 if self.reference else self.t1
        return (m0 / self.compute_recovery(t1)).mean(axis=3)


def find_valid_m0(m0: Floats, mask: Mask) -> Mask:
    """Return the voxels of `mask` where M0 is large enough to divide by."""
    positive = mask & np.isfinite(m0) & (m0 > 0)
    if positive.sum() < mask.sum() / 2:
        raise InputError(
            f"M0 image: expected finite values above 0 in at least half of the {mask.sum()} mask "
            f"voxels, found {positive.sum()}"
        )
    return positive & (m0 > _MIN_M0_FRACTION * np.median(m0[positive]))


def extrapolate_m0_edges(
    m0: Floats,
    mask: Mask,
    spacing: tuple[float, ...],
    *,
    correct_edges: bool,
    suspect: Mask | None = None,
) -> tuple[Floats, Mask]:
    """Replace an invalid M0 from the interior. Also return where it was not replaced.

    `correct_edges` also replaces voxels on the edge that are low or `suspect`.
    """
    valid = find_valid_m0(m0, mask)
    eroded_mask = scipy.ndimage.binary_erosion(valid, border_value=1)
    eroded_mask = eroded_mask if eroded_mask.any() else valid
    total, weight = (
        scipy.ndimage.gaussian_filter(x, 1.0)
        for x in (np.where(eroded_mask, m0, 0), eroded_mask * 1.0)
    )
    distance, nearest = scipy.ndimage.distance_transform_edt(
        ~eroded_mask, spacing, return_indices=True
    )
    interior = total[tuple(nearest)] / weight[tuple(nearest)]
    is_near = distance <= max(_MAX_EXTRAPOLATION_MM, 2 * max(spacing))
    is_partial_volume = (m0 <= _MIN_EDGE_FRACTION * interior) | (
        False if suspect is None else suspect
    )
    retained = valid & ~(is_partial_volume & is_near & ~eroded_mask & correct_edges)
    return np.where(retained, m0, np.where(is_near, interior, np.nan)), retained


def estimate_blood_m0(
    calibration: Calibration, mask: Mask, spacing: tuple[float, ...]
) -> tuple[Floats, Mask]:
    """Return arterial M0, which is NaN where it is unknown, and where it was not extrapolated."""
    if np.ndim(calibration.m0) == 0:
        return np.full(mask.shape, calibration.gain * np.asarray(calibration.m0)), mask
    m0 = calibration.gain * calibration.compute_relaxed_m0()
    if m0.shape != mask.shape:
        raise InputError(f"expected an M0 image of shape {mask.shape}, found {m0.shape}")
    if (region := calibration.reference) is None:
        m0, retained = extrapolate_m0_edges(
            m0, mask, spacing, correct_edges=calibration.correct_edges
        )
        return m0 / calibration.partition, retained
    values = m0[region.mask & np.isfinite(m0) & (m0 > 0)]
    if not len(values):
        raise InputError(
            "M0 image: expected finite values above 0 in the reference region, found none in its "
            f"{np.count_nonzero(region.mask)} voxel(s)"
        )
    if len(values) < 10:
        log.warning("the reference region has only %d voxel(s), expected at least 10", len(values))
    weighting = np.exp(region.echo_time / region.t2 - region.echo_time / region.t2_blood)
    return np.full(mask.shape, values.mean() * weighting / region.partition), mask


def resample_volumes(image: Floats, source: Grid, reference: Grid) -> Floats:
    """Resample an image by its affine, averaging finer voxels. It is NaN outside `source`."""
    finite = np.nan_to_num(image, posinf=0, neginf=0)
    return resample_image(finite, source, reference, fill_value=np.nan, antialias=True, jobs=1)
