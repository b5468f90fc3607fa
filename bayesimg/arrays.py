"""Names for the array types that every layer passes around."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
# A block's result, in the form that can be stored.
Arrays = dict[str, NDArray[Any]]

# Voxels in a tile, which a kernel processes in SIMD lanes. Every vector width divides it, so no
# voxel falls into a remainder loop that rounds differently.
LANES = 128
