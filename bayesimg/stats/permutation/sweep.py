"""Kernels that track the connected components of a map as its threshold falls.

Each local maximum starts a component. A merge relabels the smaller one (weighted quick-find), so an
element finds its neighbours' components without a branch, and most elements join just one.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesimg.arrays import Floats, Integers
from bayesimg.numerics.compiler import compile_inline, kernel, subroutine

type Labels = NDArray[np.uint32]


class Components(NamedTuple):
    """Arrays over the local maxima, which are numbered from 1."""

    roots: Labels  # the maximum that represents its component
    successors: Labels  # circular lists of each component's maxima
    extents: Floats
    levels: Floats  # how far `integrals` extends
    integrals: Floats
    corrections: Floats  # a maximum's integral, less its root's

    @classmethod
    def allocate(cls, element_count: int) -> Components:
        """Allocate arrays for any map of `element_count` elements."""
        size = element_count + 1
        return cls(*np.empty((2, size), np.uint32), *np.empty((4, size)))


@kernel
def pack_sort_keys(
    values: Floats, bits: Labels, sign: np.float32, threshold: np.float32, positions: Labels,
    keys: NDArray[np.uint64],
) -> int:  # fmt: skip
    """Pack the magnitude and position of each `sign` · value > `threshold`; return their count.

    `bits` is a view of the float32 `values`, whose magnitudes sort as their bit patterns do.
    """
    count = np.uint64(0)
    for i in range(len(values)):
        magnitude = np.uint64(bits[i]) & np.uint64(0x7FFFFFFF)
        keys[count] = magnitude << np.uint64(32) | np.uint64(positions[i])
        count += np.uint64(sign * values[i] > threshold)
    return int(count)


@compile_inline
def _raise_to_power(extent: float, power: float) -> float:
    if power == 0.5:
        return math.sqrt(extent)
    return extent if power == 1.0 else math.pow(extent, power)


@subroutine
def _merge_components(
    components: Components, first: np.uint32, second: np.uint32, level: float, power: float
) -> np.uint32:
    roots, successors, extents, levels, integrals, corrections = components
    large, small = (first, second) if extents[first] >= extents[second] else (second, first)
    for root in (large, small):
        integrals[root] += _raise_to_power(extents[root], power) * (levels[root] - level)
        levels[root] = level
    member = small
    while roots[member] != large:
        roots[member] = large
        corrections[member] += integrals[small] - integrals[large]
        member = successors[member]
    successors[large], successors[small] = successors[small], successors[large]
    extents[large] += extents[small]
    return large


@kernel
def sweep_components(
    positions: Labels, element_levels: Floats, offsets: Integers, element_extents: Floats,
    power: float, label_image: Labels, components: Components, entry_labels: Labels,
    entry_integrals: Floats,
) -> int:  # fmt: skip
    """Add elements from last to first, and return the number of local maxima.

    `element_levels` ascend. Each component integrates extent^`power` over the level, down to 0.
    Afterwards `components.corrections` holds each maximum's integral, and an element's is that
    of its entry label less its entry integral. `label_image` is 0 before and after.
    """
    roots, successors, extents, levels, integrals, corrections = components
    maximum_count = roots[0] = np.uint32(0)
    for i in range(len(positions) - 1, -1, -1):
        position, level = np.int64(positions[i]), element_levels[i]
        row = np.uint64(np.minimum(position, len(offsets) - 1))
        root, lowest = np.uint32(0), np.uint32(0xFFFFFFFF)
        for k in range(offsets.shape[1]):
            other = roots[label_image[np.uint64(position + offsets[row, k])]]
            # The label 0 wraps around, and so is not the lowest.
            root, lowest = max(root, other), min(lowest, np.uint32(np.int64(other) - 1))
        if root == 0:
            root = maximum_count = np.uint32(maximum_count + 1)
            roots[root] = successors[root] = root
            extents[root], levels[root], integrals[root], corrections[root] = 0.0, level, 0.0, 0.0
        elif np.uint32(lowest + 1) != root:
            for k in range(offsets.shape[1]):
                other = roots[label_image[np.uint64(position + offsets[row, k])]]
                if other != 0 and other != root:
                    root = _merge_components(components, root, other, level, power)
        integrals[root] += _raise_to_power(extents[root], power) * (levels[root] - level)
        levels[root] = level
        extents[root] += element_extents[np.uint64(np.minimum(position, len(element_extents) - 1))]
        label_image[positions[i]] = entry_labels[i] = root
        entry_integrals[i] = integrals[root]
    for label in range(1, maximum_count + 1):
        root = roots[label]
        corrections[label] += integrals[root] + _raise_to_power(extents[root], power) * levels[root]
    for i in range(len(positions)):
        label_image[positions[i]] = 0
    return int(maximum_count)
