"""Check an ASL series before fitting: its sign, its magnitude, and corrupted pairs."""

import numpy as np

from bayesimg.arrays import Floats, Integers
from bayesimg.errors import InputError
from bayesimg.models.aslrest import AslTiming, compute_tissue_signal

# A pair is corrupted if its variance about its repeats exceeds this multiple of their median.
_CORRUPTED_VARIANCE_RATIO = 2.0
# In ml/100g/min. It is about twice the highest mean perfusion of a human or rodent brain.
_MAX_MEAN_PERFUSION = 400.0
# Magnitude images have no negative values, and interpolation adds few where they are bright.
_MAX_NEGATIVE_FRACTION = 0.01
# The perfusion signal must exceed this many standard errors, if there are data enough to test it.
_MIN_SIGNAL_T = 2.0
# Pairs agree in sign if their mean is above this fraction of their mean absolute value.
_MIN_NET_SIGNAL_FRACTION = 0.9
_MIN_PAIR_COUNT, _MIN_VOXEL_COUNT = 4, 100
_SUBTRACTED_ADVICE = "if the volumes are already differences, pass `iaf=diff`"


def check_sign(differences: Floats, weights: Floats | None = None, margin: float = 0.0) -> None:
    """Reject [pair, voxel] whose mean is negative by more than `margin` standard errors."""
    means = np.average(
        differences, axis=0, weights=None if weights is None else weights.astype(np.float32)
    )
    if (mean := means.mean(dtype=float)) < -margin * means.std(dtype=float) / np.sqrt(len(means)):
        raise InputError(
            f"the mean perfusion signal is negative ({mean:.3g}), so label and control may be "
            "swapped: check `iaf`, the aslcontext file, or the order of subtraction"
        )


def check_unsubtracted(controls: Floats) -> None:
    """Reject `controls`, [pair, voxel], whose brightest voxels change sign as differences do."""
    means = controls.mean(axis=0)
    bright = controls[:, means >= np.median(means)]
    if (fraction := np.mean(bright < 0)) > _MAX_NEGATIVE_FRACTION:
        raise InputError(
            f"expected control images, found negative values in {fraction:.0%} of their brightest "
            f"voxels: {_SUBTRACTED_ADVICE}"
        )


def check_signal_present(differences: Floats, weights: Floats) -> None:
    """Reject subtracted pairs, [pair, voxel], whose mean does not differ from 0."""
    if len(differences) < _MIN_PAIR_COUNT or differences.shape[1] < _MIN_VOXEL_COUNT:
        return
    pair_means = differences.mean(axis=1, dtype=float)
    mean = np.average(pair_means, weights=weights)
    # The signal may vary more between delays than its mean, but it does not change sign.
    if mean > _MIN_NET_SIGNAL_FRACTION * np.average(np.abs(pair_means), weights=weights):
        return
    variance = np.average((pair_means - mean) ** 2, weights=weights) / (len(pair_means) - 1)
    if abs(mean) < _MIN_SIGNAL_T * np.sqrt(variance):
        raise InputError(
            f"expected a positive mean of control minus label, found {mean:.3g} with a standard "
            f"error of {np.sqrt(variance):.3g}: check that labels and controls alternate as `iaf` "
            f"or the aslcontext file states; {_SUBTRACTED_ADVICE}"
        )


def check_magnitude(
    relative_differences: Floats, timing: AslTiming, t1_blood: float, *, subtracted: bool
) -> None:
    """Reject a signal that no perfusion could explain.

    `relative_differences`, [pair], is the mean signal divided by the efficiency and blood M0.
    `subtracted` states that the input was described as differences.
    """
    # The arrival time that gives the most signal, with label that decays only with blood's T1.
    arrivals = np.maximum(timing.times - timing.bolus, 0)
    pulsed = float(not timing.continuous)
    unit_signals = [
        compute_tissue_signal(time, 0.0, arrival, bolus, pulsed, t1_blood, t1_blood, 0.0, 1.0)
        for time, arrival, bolus in zip(timing.times, arrivals, timing.bolus, strict=True)
    ]
    lower_bound = 6000 * np.median(relative_differences / unit_signals)
    if lower_bound > _MAX_MEAN_PERFUSION:
        raise InputError(
            f"the signal implies a mean perfusion of at least {lower_bound:.0f} ml/100g/min, "
            f"expected under {_MAX_MEAN_PERFUSION:.0f}: "
            + "if the volumes are labels and controls, pass `iaf=tc` or `iaf=ct`; " * subtracted
            + "if the series has a higher gain than M0, pass the ratio as `cgain`"
        )


def compute_pair_weights(differences: Floats, delay_indices: Integers) -> Floats:
    """Weight each corrupted pair by its inverse variance, and the others by 1.

    A pair is compared with the median of its delay's repeats, so a delay needs three repeats.
    """
    weights = np.ones(len(differences))
    sample = differences[:, :: differences.shape[1] // 20_000 + 1].astype(float)
    for delay in np.unique(delay_indices):
        indices = np.flatnonzero(delay_indices == delay)
        if len(indices) < 3 or sample.shape[1] < 50:
            continue
        deviations = sample[indices] - np.median(sample[indices], axis=0)
        variances = np.mean(deviations**2, axis=1)
        ratios = variances / max(np.median(variances), 1e-12 * np.mean(sample**2))
        weights[indices] = 1 / np.where(ratios > _CORRUPTED_VARIANCE_RATIO, ratios, 1.0)
    return weights
