"""The volume types and timing of an ASL series, and the pairing of labels with controls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.errors import InputError
from bayesimg.models.aslrest import AslTiming

# BIDS's volume types, in lower case.
PERFUSION_WEIGHTED_TYPES = ("label", "control", "deltam")
VOLUME_TYPES = (*PERFUSION_WEIGHTED_TYPES, "m0scan", "cbf", "norf", "n/a")
VOLUME_TYPE_PATTERNS = {"diff": ("deltam",), "tc": ("label", "control"), "ct": ("control", "label")}
BlockFormat = Literal["rpt", "tis"]
# In seconds. It changes the signal by about 0.1%.
_MAX_TI_DEVIATION = 0.002


def expand_volume_pattern(volume_count: int, pattern: str) -> list[str]:
    """Return the volume types of a series of differences ("diff") or pairs ("tc", "ct")."""
    cycle = VOLUME_TYPE_PATTERNS[pattern]
    if volume_count % len(cycle):
        raise InputError(
            f"`iaf={pattern}` means pairs, but there are {volume_count} volumes, which leaves a "
            f"{cycle[0]} unpaired. If one is an M0 image, list the volume types with `aslcontext`, "
            "or split it off and pass it with `calib`"
        )
    return list(cycle) * (volume_count // len(cycle))


def build_delay_indices(
    pair_count: int, delay_count: int, block_format: BlockFormat, repeats: Sequence[int] = ()
) -> Integers:
    """Return each pair's delay index. The delays cycle ("rpt"), or each repeats in turn ("tis")."""
    if len(repeats) not in (0, 1, delay_count):
        raise InputError(
            f"expected 1 or {delay_count} repeat counts, one per delay; found {len(repeats)}"
        )
    counts = np.resize(repeats or pair_count // delay_count, delay_count)
    if counts.sum() != pair_count or counts.min() < 1:
        expected = (
            f"the repeats add up to {counts.sum()}"
            if repeats
            else f"{delay_count} delays need a multiple of {delay_count}"
        )
        raise InputError(
            f"the volume count does not match the timing: there are {pair_count} difference "
            f"volumes or pairs, but {expected}"
        )
    if block_format == "tis":
        return np.repeat(np.arange(delay_count), counts)
    return np.nonzero(np.arange(counts.max())[:, None] < counts)[1]


def assign_pair_indices(volume_types: Sequence[str]) -> tuple[Integers, int]:
    """Return each volume's index among those of its type, and the number of pairs."""
    types = np.array(volume_types)
    pair_indices = np.zeros(len(types), dtype=int)
    for volume_type in PERFUSION_WEIGHTED_TYPES:
        pair_indices[types == volume_type] = np.arange(np.sum(types == volume_type))
    return pair_indices, int(pair_indices.max()) + 1


def separate_inversion_times(inversion_times: Floats) -> tuple[Floats, Floats]:
    """Split [voxel, delay] into a time for each delay and a non-negative offset for each voxel."""
    offsets = inversion_times.mean(axis=1, dtype=float)
    offsets -= offsets.min()
    shifted = inversion_times - offsets[:, None]
    times = shifted.mean(axis=0).round(5)
    if (deviation := np.abs(shifted - times).max()) > _MAX_TI_DEVIATION:
        raise InputError(
            "`tiimg`: expected the same intervals between TIs in every voxel, as slice timing "
            f"gives; found intervals that differ by {deviation:.3g} s"
        )
    return times, offsets


def _find_unpaired_volume(volumes: Integers, is_surplus: Mask) -> int:
    """Return the volume of the more numerous type at which the alternation breaks."""
    repeat_indices = np.flatnonzero(is_surplus[:-1] & is_surplus[1:])
    return int(
        volumes[repeat_indices[0] + (not is_surplus[0])]
        if len(repeat_indices)
        else volumes[is_surplus][-1]
    )


@dataclass(frozen=True, eq=False)
class Acquisition:
    """The description of an ASL series.

    Attributes
    ----------
    kinds : sequence of str, [volume]
        BIDS volume types, such as "label", "control", "deltam" and "m0scan".
    times : float or array, [volume]
        Seconds from the start of labelling: the TI, or the delay plus the bolus duration.
    bolus : float or array, [volume]
        The bolus duration, in seconds.
    continuous : bool
        Whether labelling is continuous or pseudo-continuous, rather than pulsed.
    slice_times : float or array
        Seconds added to `times`. It broadcasts to [x, y, z].
    """

    kinds: Sequence[str]
    times: ArrayLike
    bolus: ArrayLike
    continuous: bool
    slice_times: ArrayLike = 0.0

    @property
    def slice_axes(self) -> tuple[int, ...]:
        """The two axes that a slice spans."""
        axes = np.flatnonzero(np.equal(np.atleast_3d(self.slice_times).shape, 1)).tolist()
        return tuple(axes) if len(axes) == 2 else (0, 1)

    def _broadcast_to_volumes(self, values: ArrayLike) -> Floats:
        if np.size(values) not in (1, len(self.kinds)):
            raise InputError(
                f"expected timing for {len(self.kinds)} volumes, found {np.size(values)}"
            )
        return np.resize(np.asarray(values, dtype=float), len(self.kinds))

    def find_pairs(self) -> tuple[Integers, Integers]:
        """Return the indices of the controls and of their labels. The label of deltam is -1."""
        if unknown := [
            volume_type for volume_type in self.kinds if volume_type not in VOLUME_TYPES
        ]:
            raise InputError(
                f"expected volume types among {', '.join(VOLUME_TYPES)}; found {unknown[0]!r}"
            )
        volume_types = np.array(self.kinds)
        timings = np.array(
            [self._broadcast_to_volumes(self.times), self._broadcast_to_volumes(self.bolus)]
        )
        volume_pairs = [(volume, -1) for volume in np.flatnonzero(volume_types == "deltam")]
        is_unsubtracted = np.isin(volume_types, ("label", "control"))
        for timing in np.unique(timings[:, is_unsubtracted], axis=1).T:
            indices = np.flatnonzero(is_unsubtracted & (timing == timings.T).all(axis=1))
            labels, controls = (
                indices[volume_types[indices] == volume_type]
                for volume_type in ("label", "control")
            )
            if len(labels) != len(controls):
                surplus_type = "label" if len(labels) > len(controls) else "control"
                unpaired_index = _find_unpaired_volume(
                    indices, volume_types[indices] == surplus_type
                )
                raise InputError(
                    f"volume {unpaired_index} (counting from 0) is an unpaired {surplus_type}: its "
                    f"delay has {len(labels)} label(s) and {len(controls)} control(s)"
                )
            volume_pairs += zip(controls, labels, strict=True)
        if not volume_pairs:
            raise InputError(
                "expected label, control or deltam volumes, found only the types "
                f"{sorted(set(self.kinds))}"
            )
        controls, labels = np.array(sorted(volume_pairs)).T
        return controls, labels

    def build_timing(self) -> AslTiming:
        """Return the timing of the differences."""
        controls, _ = self.find_pairs()
        times, bolus = (
            self._broadcast_to_volumes(values)[controls] for values in (self.times, self.bolus)
        )
        return AslTiming(times, bolus, self.continuous, self.slice_times)

    def subtract_pairs(self, series: Floats) -> Floats:
        """Return control minus label, [pair, ...], of a `series` of [volume, ...]."""
        if len(series) != len(self.kinds):
            raise InputError(
                f"`series`: expected {len(self.kinds)} volumes, one per volume type, found "
                f"{len(series)}"
            )
        controls, labels = self.find_pairs()
        differences = series[controls]
        with np.errstate(invalid="ignore"):
            for difference, label in zip(differences, labels, strict=True):
                difference -= series[label] if label >= 0 else 0
        return differences
