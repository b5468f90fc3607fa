"""Check the times of an events file against the duration of its run."""

from pathlib import Path

import numpy as np

from bayesimg.arrays import Floats, Mask
from bayesimg.errors import InputError
from bayesimg.io.bids import Sidecar
from bayesimg.io.tables import Table, format_truncated_list
from bayesimg.logs import get_logger
from bayesimg.models.stimulus import Condition

log = get_logger(__name__)

# A scan may stop before the last few events, by this count or fraction of the rows. More events
# after the end indicate wrong units or a wrong TR.
MAX_LATE_COUNT, MAX_LATE_FRACTION = 3, 0.03
# Events are suspect if they end within this fraction of the run, and this many seconds are left.
MIN_COVERED_FRACTION, MAX_TRAILING_SECONDS = 0.55, 60.0
# In a short run that limit falls to this fraction of the run, but not below a response's length.
MAX_TRAILING_FRACTION, RESPONSE_SECONDS = 0.3, 32.0
# The fractions of the run within which a typical task ends.
TYPICAL_END_FRACTIONS = (0.75, 1.1)
# The mean number of simultaneous events of one condition that indicates milliseconds.
MAX_MEAN_OVERLAP = 3.0
# An event overlaps the next if that starts within this fraction of its duration.
MAX_GAP_FRACTION = 0.8
# Overlapping events of this duration or more are in milliseconds.
MIN_MILLISECOND_DURATION = 50.0
SECOND_SPELLINGS = ("s", "sec", "secs", "second", "seconds")


def read_declared_units(path: str | Path) -> bool:
    """Return whether the events' sidecar declares onsets in seconds. Other units are an error."""
    sidecar = Sidecar.from_image_path(Path(str(path).removesuffix(".gz")).with_suffix(""))
    declared_columns = []
    for column in ("onset", "duration"):
        description = sidecar.fields[column][0] if column in sidecar else None
        if isinstance(description, dict) and (units := description.get("Units")):
            if str(units).strip().lower() not in SECOND_SPELLINGS:
                raise InputError(
                    f"{sidecar.describe_source(column)}: expected Units of s, found {units}"
                )
            declared_columns.append(column)
    return "onset" in declared_columns


def find_events_in_run(table: Table, onsets: Floats, run_seconds: float) -> Mask:
    """Return the rows whose onset is known and precedes the end of the run; warn of the others."""
    is_late, is_missing = onsets >= run_seconds, np.isnan(onsets)
    is_valid = ~(is_late | is_missing)
    if is_late.any():
        last_onset, first_row = onsets[is_late].max(), int(np.argmax(is_late))
        is_stopped_early = last_onset <= TYPICAL_END_FRACTIONS[1] * run_seconds and (
            is_late.sum() <= max(MAX_LATE_COUNT, MAX_LATE_FRACTION * len(onsets))
        )
        if not (is_valid.any() and (is_late.sum() == 1 or is_stopped_early)):
            is_milliseconds = last_onset > 100 * run_seconds > last_onset / 11
            cause = (
                "the times seem to be milliseconds, and must be seconds"
                if is_milliseconds
                else "check the TR, and that times are seconds from the first volume, not volumes; "
                "if the scan was stopped early, delete those rows"
            )
            raise InputError(
                f"{table.label}, line {table.line_numbers[first_row]}: the event at "
                f"{onsets[first_row]:g} s is past the end of the run's {run_seconds:g} s "
                f"({is_late.sum()} of {len(onsets)} events are); {cause}"
            )
    if not is_valid.any():
        raise InputError(f"{table.label}: no event has an onset")
    problems = {"no onset": is_missing, f"an onset after the run's {run_seconds:g} s": is_late}
    for problem, is_dropped in problems.items():
        if lines := [str(table.line_numbers[row]) for row in np.flatnonzero(is_dropped)]:
            log.warning(
                "%s: %d event(s) with %s are dropped, in line(s) %s",
                *(table.label, len(lines), problem, format_truncated_list(lines)),
            )
    return is_valid


def check_durations(table: Table, durations: Floats, run_seconds: float) -> None:
    """Reject one condition's durations if they are negative, or too long to be seconds."""
    if durations.min() < 0:
        raise InputError(
            f"{table.label}, line {table.line_numbers[durations.argmin()]}: expected a duration "
            f"of 0 or more, or n/a; found {durations.min():g}"
        )
    if durations.max() > 2 * run_seconds or durations.sum() > MAX_MEAN_OVERLAP * run_seconds:
        raise InputError(
            f"{table.label}, line {table.line_numbers[durations.argmax()]}: durations of up to "
            f"{durations.max():g} s, {durations.sum():g} s in one condition, exceed the "
            f"run's {run_seconds:g} s; they must be seconds, not milliseconds"
        )


def check_event_overlap(label: str, condition: Condition) -> None:
    """Report a condition in which most events overlap the next, which multiplies its regressor."""
    order = np.argsort(condition.onsets, kind="stable")
    gaps, durations = np.diff(condition.onsets[order]), condition.durations[order][:-1]
    overlap_count = int(np.sum(gaps <= MAX_GAP_FRACTION * durations))
    if overlap_count < max(2, len(order) / 2):
        return
    finding = (
        f"{label}: {overlap_count} of the {len(order)} events of {condition.name} overlap the "
        f"next, with a median duration of {np.median(durations):g} s"
    )
    remedy = 'if that is intended, write {"onset": {"Units": "s"}} in the events\' JSON sidecar'
    if np.median(durations) >= MIN_MILLISECOND_DURATION:
        raise InputError(
            f"{finding}; durations must be seconds, not milliseconds or end times ({remedy})"
        )
    log.warning("%s, so their responses are summed (%s)", finding, remedy)


def warn_about_early_events(label: str, onsets: Floats, durations: Floats) -> None:
    """Warn of events whose response ends before the first volume."""
    if early_count := np.sum(onsets + durations < -RESPONSE_SECONDS):
        log.warning(
            "%s: %d event(s), from %g s, end over %g s before the first volume and have no "
            "effect; check that onsets are relative to the first volume",
            *(label, early_count, onsets.min(), RESPONSE_SECONDS),
        )


def check_run_coverage(
    label: str, onsets: Floats, durations: Floats, run_seconds: float, tr: float | None
) -> None:
    """Reject events that would fill the run only as minutes or volumes; warn of other early ends.

    Durations may be in seconds even if the onsets are not.
    """
    last_onset, end = onsets.max(), np.max(onsets + durations)
    max_trailing_seconds = np.clip(
        MAX_TRAILING_FRACTION * run_seconds, RESPONSE_SECONDS, MAX_TRAILING_SECONDS
    )
    if end > run_seconds - max_trailing_seconds:
        return
    min_end, max_end = run_seconds * np.array(TYPICAL_END_FRACTIONS)
    is_early = end < MIN_COVERED_FRACTION * run_seconds
    # Times in volumes end early only if the TR is over 1 s.
    fills_as_volumes = bool(tr and tr > 1 and min_end <= tr * end and tr * last_onset <= max_end)
    if not (is_early or fills_as_volumes):
        return
    finding = f"{label}: the last event ends at {end:g} s, but the run lasts {run_seconds:g} s"
    remedy = 'if they are seconds, write {"onset": {"Units": "s"}} in the events\' JSON sidecar'
    if is_early and len(np.unique(onsets)) > 1 and (fills_as_volumes or 60 * last_onset <= max_end):
        units = "volumes" if fills_as_volumes else "minutes"
        raise InputError(f"{finding}; the times seem to be {units}, and must be seconds ({remedy})")
    log.warning("%s; check the TR, and that times are not volumes or minutes (%s)", finding, remedy)
