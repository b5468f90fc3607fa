"""The acquisition times of a run's volumes, from arguments, BIDS sidecars and the header."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.io.bids import Sidecar, split_bids_name
from bayesimg.io.images import Image
from bayesimg.logs import get_logger
from bayesimg.models.drift import DEFAULT_HIGH_PASS

log = get_logger(__name__)

MIN_TR, MAX_TR = 0.01, 30.0
# Relative. Converters round a TR to three or four digits.
TR_TOLERANCE = 2e-3
# Seconds. VolumeTiming that is this close to multiples of one TR is regular.
ONSET_TOLERANCE = 0.01
# Programs that drop the time axis write this pixdim[4].
PLACEHOLDER_TR = 1.0
# BIDS measures event onsets from the first stored volume, whatever precedes it.
IGNORED_FIELDS = (
    "DelayAfterTrigger",
    "NumberOfVolumesDiscardedByScanner",
    "NumberOfVolumesDiscardedByUser",
)


@dataclass(frozen=True, eq=False)
class RunTiming:
    """Volume k is sampled `start` seconds after its onset, which is k `tr` or `onsets[k]`.

    Only an irregular run has `onsets`, and its `tr` is their mean interval. The sources name the
    argument or field that each value came from.
    """

    volume_count: int
    tr: float
    start: float
    tr_source: str
    start_source: str
    onsets: Floats | None = None

    @property
    def times(self) -> Floats:
        """The sampling time of each volume, in seconds."""
        regular_onsets = self.tr * np.arange(self.volume_count)
        return self.start + (regular_onsets if self.onsets is None else self.onsets)

    @property
    def duration(self) -> float:
        """The end of the run, in seconds."""
        return self.tr * self.volume_count + (0.0 if self.onsets is None else float(self.onsets[0]))


def _get_image_name(image: Image) -> str:
    return image.path.name if image.path else image.label


def _is_same_tr(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=TR_TOLERANCE)


def _collect_explicit_trs(sidecar: Sidecar, user_tr: float | None) -> dict[str, float]:
    """Return the TRs of `tr` and RepetitionTime by their source, in order of precedence."""
    trs = {} if user_tr is None else {"`tr`": user_tr}
    if "RepetitionTime" in sidecar:
        trs[sidecar.describe_source("RepetitionTime")] = sidecar.get_number("RepetitionTime")
    return trs


def _resolve_tr(
    label: str, image: Image | None, explicit_trs: dict[str, float]
) -> tuple[float, str]:
    """Return the TR of highest precedence and its source, and report any that contradicts it."""
    trs = dict(explicit_trs)
    if image and image.repetition_time:
        # The header holds it in single precision.
        header_tr = float(f"{image.repetition_time:.7g}")
        if not trs or header_tr != PLACEHOLDER_TR:
            trs[f"the header of {_get_image_name(image)}"] = header_tr
    if not trs:
        missing = "TR, in a sidecar or with units in its header" if image else "RepetitionTime"
        raise InputError(f"{label} has no {'' if image else 'sidecar with a '}{missing}: give `tr`")
    (source, tr), *other_trs = trs.items()
    if not MIN_TR <= tr <= MAX_TR:
        cause = ", which may be milliseconds" * (MAX_TR < tr <= 1000 * MAX_TR)
        raise InputError(
            f"{source}: expected a TR of {MIN_TR:g} to {MAX_TR:g} seconds, found {tr:g}{cause}; "
            "give `tr` in seconds"
        )
    # A `tr` that agrees with the sidecar or the header decides between them.
    is_confirmed = any(_is_same_tr(tr, other_tr) for _, other_tr in other_trs)
    for other_source, other_tr in other_trs:
        if MIN_TR <= other_tr <= MAX_TR and not _is_same_tr(tr, other_tr):
            log.log(
                logging.INFO if is_confirmed else logging.WARNING,
                "the TR is %g s by %s, but %g s by %s; %g s is used",
                *(tr, source, other_tr, other_source, tr),
            )
    return tr, source


def _read_volume_timing(
    sidecar: Sidecar, volume_count: int, explicit_trs: dict[str, float], *, allow_irregular: bool
) -> tuple[float, Floats | None]:
    """Return the mean interval of VolumeTiming, and its onsets unless they are multiples of it."""
    onsets, source = sidecar.get_numbers("VolumeTiming"), sidecar.describe_source("VolumeTiming")
    if len(onsets) != volume_count or volume_count < 2:
        raise InputError(
            f"{source}: expected an onset for each of the {volume_count} volumes, found "
            f"{len(onsets)}"
        )
    intervals = np.diff(onsets)
    if onsets[0] < 0 or intervals.min() <= 0:
        raise InputError(
            f"{source}: expected increasing onsets of 0 or more, found a first onset of "
            f"{onsets[0]:g} s and a minimum interval of {intervals.min():g} s"
        )
    tr = float(intervals.mean())
    if not MIN_TR <= tr <= MAX_TR:
        raise InputError(
            f"{source}: expected seconds, with a mean interval of {MIN_TR:g} to {MAX_TR:g}; "
            f"found {tr:g}"
        )
    is_regular = np.abs(onsets - tr * np.arange(volume_count)).max() <= ONSET_TOLERANCE
    summary = f"intervals of {intervals.min():g} to {intervals.max():g} s from {onsets[0]:g} s"
    for other_source, other_tr in explicit_trs.items():
        if not (is_regular and _is_same_tr(tr, other_tr)):
            raise InputError(
                f"{source} has {summary}, but {other_source} is {other_tr:g} s: remove one of them"
            )
    if is_regular:
        return tr, None
    if not allow_irregular:
        raise InputError(
            f"{source}: this analysis needs volumes at multiples of one TR, found {summary}"
        )
    if onsets[0] > ONSET_TOLERANCE:
        log.warning(
            "%s starts at %g s, so event onsets must have the same time origin; if they are "
            "relative to the first volume, subtract %g from VolumeTiming",
            *(source, onsets[0], onsets[0]),
        )
    return tr, onsets


def _read_slice_times(sidecar: Sidecar, min_interval: float) -> Floats:
    times = sidecar.get_numbers("SliceTiming")
    if times.min() < 0 or times.max() > min_interval:
        raise InputError(
            f"{sidecar.describe_source('SliceTiming')}: expected 0 to {min_interval:g} seconds, "
            f"found {times.min():g} to {times.max():g}"
        )
    return times


def _read_acquisition_duration(sidecar: Sidecar, min_interval: float) -> float:
    """Return the time that one volume of a run with VolumeTiming takes."""
    for key in ("FrameAcquisitionDuration", "AcquisitionDuration"):
        if key in sidecar:
            if not 0 < (duration := sidecar.get_number(key)) <= min_interval + ONSET_TOLERANCE:
                raise InputError(
                    f"{sidecar.describe_source(key)}: expected up to {min_interval:g} s, the "
                    f"shortest interval of VolumeTiming; found {duration:g}"
                )
            return min(duration, min_interval)
    if "SliceTiming" not in sidecar:
        raise InputError(
            f"`slice_time_ref` with {sidecar.describe_source('VolumeTiming')} needs "
            "FrameAcquisitionDuration, AcquisitionDuration or SliceTiming"
        )
    times = np.unique(_read_slice_times(sidecar, min_interval))
    return min(float(times[-1] * len(times) / max(len(times) - 1, 1)), min_interval)


def _convert_slice_time_ref(sidecar: Sidecar, fraction: float, min_interval: float) -> float:
    """Convert a fraction of the TR, or under VolumeTiming of the acquisition, to seconds."""
    if fraction and "VolumeTiming" in sidecar:
        return fraction * _read_acquisition_duration(sidecar, min_interval)
    delay = sidecar.get_number("DelayTime") if fraction and "DelayTime" in sidecar else 0.0
    # fMRIPrep derives a DelayTime of a few milliseconds from rounded slice times.
    if delay > 0.05 * min_interval and fraction > (max_fraction := 1 - delay / min_interval):
        raise InputError(
            f"`slice_time_ref`: expected at most {max(max_fraction, 0):.3g} of the TR, since "
            f"{sidecar.describe_source('DelayTime')} is {delay:g} s without acquisition; "
            f"found {fraction:g}"
        )
    return fraction * min_interval


def _resolve_start(
    image: Image | None, sidecar: Sidecar, slice_time_ref: float | None, min_interval: float
) -> tuple[float, str]:
    """Return the time from a volume's onset to its sample, and the source of that value."""
    if slice_time_ref is not None:
        return _convert_slice_time_ref(sidecar, slice_time_ref, min_interval), "`slice_time_ref`"
    if "StartTime" in sidecar:
        return sidecar.get_number("StartTime"), sidecar.describe_source("StartTime")
    if image and (offset := float(image.grid.header["toffset"])):
        # It has the units of pixdim[4]. AFNI's slice-time correction writes it.
        step = float(image.grid.header["pixdim"][4])
        unit = image.repetition_time / step if image.repetition_time else 1.0
        return offset * unit, f"toffset in the header of {_get_image_name(image)}"
    if sidecar.is_true("SliceTimingCorrected"):
        raise InputError(
            f"{sidecar.describe_source('SliceTimingCorrected')} is true, but no StartTime gives "
            "the reference time: give `slice_time_ref`, which is 0.5 for the middle of the TR"
        )
    if "SliceTiming" in sidecar:
        # One design serves all slices, and their mean time has the least squared error.
        mean_time = float(_read_slice_times(sidecar, min_interval).mean())
        return mean_time, f"the mean of {sidecar.describe_source('SliceTiming')}"
    return 0.0, "the default"


def read_timing(
    image: Image,
    tr: float | None = None,
    slice_time_ref: float | None = None,
    *,
    allow_irregular: bool = False,
) -> RunTiming:
    """Resolve a run's timing from the arguments, then the sidecar, then the header.

    Irregular VolumeTiming is an error, unless the caller samples its model at `RunTiming.times`
    and passes `allow_irregular`. A caller that needs only the TR passes a `slice_time_ref` of 0.
    """
    if image.path and {"part-phase", "part-real", "part-imag"} & {*split_bids_name(image.path)[0]}:
        raise InputError(
            f"{image.label}: expected a magnitude series (part-mag), found part-phase, "
            "part-real or part-imag"
        )
    series = (image.path, image.label, image.volume_count)
    return read_sidecar_timing(*series, tr, slice_time_ref, image, allow_irregular=allow_irregular)


def read_sidecar_timing(
    path: Path | None,
    label: str,
    volume_count: int,
    tr: float | None,
    slice_time_ref: float | None,
    image: Image | None = None,
    *,
    allow_irregular: bool = False,
) -> RunTiming:
    """Resolve the timing of a series that need not be an image. `path` locates its sidecar."""
    sidecar, onsets = Sidecar.from_image_path(path) if path else Sidecar({}), None
    explicit_trs = _collect_explicit_trs(sidecar, tr)
    if "VolumeTiming" in sidecar:
        tr, onsets = _read_volume_timing(
            sidecar, volume_count, explicit_trs, allow_irregular=allow_irregular
        )
        tr_source = sidecar.describe_source("VolumeTiming")
    else:
        tr, tr_source = _resolve_tr(label, image, explicit_trs)
    if "DelayTime" in sidecar and (delay := sidecar.get_number("DelayTime")) >= tr:
        raise InputError(
            f"{sidecar.describe_source('DelayTime')}: expected less than the TR of {tr:g} s, "
            f"which includes it; found {delay:g}"
        )
    min_interval = tr if onsets is None else float(np.diff(onsets).min())
    start, start_source = _resolve_start(image, sidecar, slice_time_ref, min_interval)
    if not 0 <= start <= min_interval:
        raise InputError(
            f"{start_source}: expected a time within the TR of {min_interval:g} s, found "
            f"{start:g} s; give `slice_time_ref`, and measure events from the first stored volume"
        )
    for key in IGNORED_FIELDS:
        if key in sidecar:
            log.info(
                "%s has no effect: onsets count from the first volume", sidecar.describe_source(key)
            )
    return RunTiming(volume_count, tr, start, tr_source, start_source, onsets)


def resolve_high_pass(user_value: float | None) -> tuple[float, str]:
    """Return the high-pass cutoff period in seconds, and its source."""
    return (DEFAULT_HIGH_PASS, "the default") if user_value is None else (user_value, "`high_pass`")
