"""Random streams that depend only on the seed and the voxel, not on the block partition."""

import numpy as np
from numpy.typing import NDArray

from bayesimg.arrays import Floats, Integers
from bayesimg.numerics.compiler import subroutine
from bayesimg.numerics.lanes import lane_range

_BITS_OF_ONE = np.float64(1.0).view(np.uint64)


def _apply_splitmix64(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply one step of SplitMix64 (Steele, Lea and Flood 2014)."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def seed_voxel_states(
    seed: int, voxel_indices: Integers, word_count: int = 4
) -> NDArray[np.uint64]:
    """Return random words, as [word, voxel]. Four form the state of `draw_next_uniforms`."""
    keys = np.random.SeedSequence(seed).generate_state(word_count, np.uint64)
    return _apply_splitmix64(_apply_splitmix64(voxel_indices.astype(np.uint64)) ^ keys[:, None])


def draw_voxel_uniforms(seed: int, voxel_indices: Integers, draw_count: int) -> Floats:
    """Return `draw_count` numbers in [0, 1) for each voxel, as [draw, voxel]."""
    return (seed_voxel_states(seed, voxel_indices, draw_count) >> np.uint64(11)) * 2.0**-53


@subroutine
def draw_next_uniforms(state: NDArray[np.uint64], out: Floats) -> None:
    """Advance each lane's xoshiro256+ (Blackman and Vigna 2021), giving a number in [0, 1)."""
    for lane in lane_range(len(out)):
        a, b, c, d = state[0, lane], state[1, lane], state[2, lane], state[3, lane]
        mantissa = (a + d) >> np.uint64(12)
        out[lane] = np.uint64(mantissa | _BITS_OF_ONE).view(np.float64) - 1.0
        c, d = c ^ a, d ^ b
        state[0, lane], state[1, lane], state[2, lane] = a ^ d, b ^ c, c ^ (b << np.uint64(17))
        state[3, lane] = (d << np.uint64(45)) | (d >> np.uint64(19))
