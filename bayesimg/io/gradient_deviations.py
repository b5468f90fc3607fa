"""The image of gradient nonlinearity that bedpostx reads as grad_dev."""

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.io.images import Image

MAX_MEDIAN_DEVIATION = 0.5


def read_coil_tensors(image: Image) -> Floats:
    """Read deviations L, stored column by column, as the matrices I + L, [x, y, z, 3, 3]."""
    if image.volume_count != 9:
        raise InputError(f"{image.label}: expected 9 volumes, found {image.volume_count}")
    deviations = image.read_array().reshape(*image.grid.shape, 3, 3).swapaxes(3, 4)
    median = np.median(np.abs(np.nan_to_num(deviations)).max(axis=(3, 4)))
    if median > MAX_MEDIAN_DEVIATION:
        raise InputError(
            f"{image.label}: expected deviations near 0, as fractions (median at most "
            f"{MAX_MEDIAN_DEVIATION:g}); found about {median:.3g}"
        )
    return deviations + np.eye(3, dtype=np.float32)
