"""Tissue means of a perfusion result, and checks of its physiological plausibility."""

from dataclasses import dataclass

import numpy as np

from bayesimg.analyses.asl.pipeline import Perfusion
from bayesimg.arrays import Floats, Mask
from bayesimg.engine.methods.result import VoxelwiseFit
from bayesimg.engine.posterior import Status


@dataclass(frozen=True)
class PlausibilityCheck:
    """A statistic, its expected range, and the likely cause of a value outside it."""

    name: str
    value: float
    units: str
    low: float
    high: float
    advice: str

    @property
    def passed(self) -> bool:
        """Whether the value is in range."""
        return self.low <= self.value <= self.high


def find_estimated_voxels(fit: VoxelwiseFit) -> Mask:
    """Return the voxels that have a result."""
    return np.isin(fit.get_status_map(), (Status.FITTED, Status.UNCONVERGED))


def compute_tissue_mean(fit: VoxelwiseFit, image: Floats, region: Mask) -> float | None:
    """Average a map over the voxels of a region that have a result, if there are any."""
    selected = region & find_estimated_voxels(fit)
    return float(image[selected].mean(dtype=float)) if selected.any() else None


def _compute_percentage(condition: Mask) -> float:
    return 100 * float(np.mean(condition))


def run_plausibility_checks(
    result: Perfusion, grey: Mask | None = None, white: Mask | None = None
) -> list[PlausibilityCheck]:
    """Return the checks that apply to `result`. Their ranges are wide, to detect input errors."""
    fit, timing = result.fit, result.timing
    flow = fit.get_moments("ftiss")[0]
    checks = [
        PlausibilityCheck(
            "Voxels with negative perfusion",
            _compute_percentage(flow < 0),
            "%",
            0,
            20,
            "the scan is very noisy, or the mask too large",
        ),
        PlausibilityCheck(
            "Pairs down-weighted as corrupted",
            _compute_percentage(result.weights < 1),
            "%",
            0,
            20,
            "the head may have moved",
        ),
    ]
    if result.blood_m0 is not None:
        cbf = fit.voxels.gather(result.calibrated()[0])
        scaling_advice = "check M0's scale (`cgain`), its TR, the efficiency and the timing"
        checks += [
            PlausibilityCheck(
                "Mean perfusion in the mask",
                float(np.nanmean(cbf)),
                "ml/100g/min",
                10,
                100,
                scaling_advice,
            ),
            PlausibilityCheck(
                "Voxels above 200 ml/100g/min",
                _compute_percentage(cbf > 200),
                "%",
                0,
                5,
                scaling_advice,
            ),
        ]
    if fit.model["delttiss"].sd > 0:
        arrival = fit.get_moments("delttiss")[0]
        is_late = arrival > timing.times.max() + fit.voxels.gather(timing.slice_times)
        checks += [
            PlausibilityCheck(
                "Median arrival time",
                float(np.nanmedian(arrival)),
                "s",
                0.2,
                2.5,
                "check the delays, and whether they are `tis` or `plds`",
            ),
            PlausibilityCheck(
                "Voxels where the label arrives after the last delay",
                _compute_percentage(is_late),
                "%",
                0,
                5,
                "perfusion there is not measured",
            ),
        ]
    if grey is not None and white is not None:
        means = [compute_tissue_mean(fit, fit.mean("ftiss"), region) for region in (grey, white)]
        if means[0] and means[1]:
            checks.append(
                PlausibilityCheck(
                    "Grey to white perfusion ratio",
                    means[0] / means[1],
                    "",
                    1.2,
                    10,
                    "the tissue maps may be swapped or misregistered",
                )
            )
    if np.isfinite(result.motion).any():
        advice = "pass `mc`; if it was passed, this is the motion that remains"
        checks.append(
            PlausibilityCheck(
                "Largest head displacement", float(np.nanmax(result.motion)), "mm", 0, 1.5, advice
            )
        )
    return checks
