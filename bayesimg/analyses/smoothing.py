"""Smooth a series within its mask."""

import math

from bayesimg.arrays import Floats
from bayesimg.geometry.domain import Domain
from bayesimg.parallel.runner import Runner, split_into_blocks

_FWHM_PER_SD = math.sqrt(8 * math.log(2))
# Truncation here narrows the kernel by under 1%.
_KERNEL_RADIUS_SDS = 3.5
_BLOCK_SIZE = 32


def smooth_series(series: Floats, domain: Domain, fwhm: float, runner: Runner) -> None:
    """Smooth finite [volume, element] in place, by a Gaussian whose `fwhm` is in mm."""
    domain.require_neighbours("`fwhm`")
    kernel_sd = fwhm / _FWHM_PER_SD / domain.element_size

    def smooth_block(block: slice) -> None:
        series[block] = domain.smooth_maps(series[block], kernel_sd, _KERNEL_RADIUS_SDS)

    first, *others = split_into_blocks(len(series), _BLOCK_SIZE)
    smooth_block(first)  # builds a mesh's kernel, which the threads then share
    runner.map(smooth_block, others)
