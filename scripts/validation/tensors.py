"""Rows for diffusion tensors."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from bayesimg.analyses.tensor import fit_tensors
from bayesimg.geometry.voxels import Voxels
from bayesimg.simulation.tensors import simulate_tensor_scan
from validation.scores import Row, compute_coverage_and_bias

# The noise SD for an S0 of 1000, the direction count, and the fraction of slices that drop out.
_CONDITIONS = {
    "Rician, SNR 20": (50.0, 32, 0.0),
    "SNR 10": (100.0, 32, 0.0),
    "12 directions": (50.0, 12, 0.0),
    "5% of slices drop out": (50.0, 32, 0.05),
}


def validate_tensor(rng: Generator) -> Iterator[Row]:
    """Score white matter, and the low FA of grey matter, in a phantom at b = 1000."""
    rows = []
    for name, (noise_sd, direction_count, dropout_fraction) in _CONDITIONS.items():
        scan = simulate_tensor_scan(rng, 4.0, noise_sd, direction_count)
        voxels = Voxels(scan.head.mask)
        gains = np.where(rng.random(scan.series.shape[2:]) < dropout_fraction, 0.5, 1)
        maps = fit_tensors(voxels.gather_series(scan.series * gains), voxels, scan.gradients).maps
        is_white, is_grey = (voxels.gather(x) > 0.9 for x in (scan.head.white, scan.head.grey))
        for subject, key, selected in (
            ("FA in white matter", "FA", is_white),
            ("FA in grey matter", "FA", is_grey),
            ("MD in white matter", "MD", is_white),
        ):
            arrays = maps[key], maps[f"{key}_sd"], voxels.gather(scan.maps[key])
            rows.append(
                Row(subject, name, *compute_coverage_and_bias(*(x[selected] for x in arrays)))
            )
        cosines = np.abs(np.sum(maps["V1"] * voxels.gather_series(scan.maps["V1"]), axis=0))
        is_inside = cosines >= np.cos(np.radians(maps["V1_cone"]))
        rows.append(Row("cone in white matter", name, is_inside[is_white].mean()))
    yield from sorted(rows, key=lambda row: row.subject)
