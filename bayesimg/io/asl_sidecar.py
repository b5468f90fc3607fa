"""Read an ASL series' labelling and readout parameters from its sidecar and aslcontext file.

A field that changes the model is either used or rejected by name.
"""

import re
from pathlib import Path

import numpy as np

from bayesimg.analyses.asl import constants
from bayesimg.analyses.asl.acquisition import VOLUME_TYPES
from bayesimg.arrays import Floats, Mask
from bayesimg.errors import InputError
from bayesimg.io.bids import Sidecar, find_inherited_files, split_bids_name
from bayesimg.io.images import Image
from bayesimg.io.tables import read_column
from bayesimg.logs import get_logger

log = get_logger(__name__)

_DEFAULT_SUPPRESSION_PULSE_COUNT = 2
# Techniques that saturate the labelling slab, so that the bolus duration is the cut-off time.
_CUTOFF_TECHNIQUES = ("quipssii", "quipss2", "q2tips", "q2t", "q2tip")
# Fields of dcm2niix whose meaning depends on the sequence and the converter's version.
_CONVERTER_FIELDS = {
    "PostLabelingDelay": ("PostLabelDelay", "InitialPostLabelDelay", "InversionTime"),
    "LabelingDuration": ("TagDuration", "Tag0", "NumRFBlocks", "BolusDuration"),
}


def find_aslcontext(series: Path | None, user_path: str | None) -> Path | None:
    """Return `user_path`, or else the aslcontext file of a series that has a BIDS name."""
    if user_path is not None:
        return Path(user_path)
    if series is None or split_bids_name(series)[1] != "asl":
        return None
    return next(reversed(find_inherited_files(series, "aslcontext", ".tsv")), None)


def read_aslcontext(path: Path, series: Image) -> list[str]:
    """Return the type of each volume of `series`."""
    volume_types = read_column(path, "the volume list", "volume_type")
    if len(volume_types) != series.volume_count:
        raise InputError(
            f"{path} lists {len(volume_types)} volumes, but {series.label} has "
            f"{series.volume_count}"
        )
    if unknown := [name for name in volume_types if name not in VOLUME_TYPES]:
        raise InputError(
            f"{path}: expected volume types among {', '.join(VOLUME_TYPES)}; found {unknown[0]!r}"
        )
    return volume_types


def read_timing_field(sidecar: Sidecar, key: str, argument: str, volume_count: int) -> Floats:
    """Return PostLabelingDelay or LabelingDuration for each volume. `argument` overrides it."""
    try:
        return sidecar.get_per_volume_values(key, volume_count)
    except InputError as error:
        related = [name for name in _CONVERTER_FIELDS[key] if name in sidecar]
        advice = (
            f"correct it, or pass {argument}" if key in sidecar else f"add it, or pass {argument}"
        )
        if related and key not in sidecar:
            advice += (
                f". The meaning of the converter's {' and '.join(related)} depends on the "
                "sequence, so take the value from the protocol"
            )
        raise InputError(f"{error}: {advice}") from None


def has_labelling_duration(sidecar: Sidecar) -> bool:
    """Return whether any field, of BIDS or of a converter, concerns the labelling duration."""
    key = "LabelingDuration"
    return any(name in sidecar for name in (key, *_CONVERTER_FIELDS[key]))


def has_bolus_cutoff(sidecar: Sidecar) -> bool:
    """Return whether a saturation pulse ends the bolus of pulsed labelling."""
    if "BolusCutOffFlag" in sidecar:
        return sidecar.is_true("BolusCutOffFlag")
    return "BolusCutOffDelayTime" in sidecar or "BolusDuration" in sidecar


def read_cutoff_bolus(sidecar: Sidecar, volume_count: int) -> tuple[Floats, str]:
    """Return each volume's bolus duration under a bolus cut-off, and its source."""
    key = "BolusCutOffDelayTime"
    key = "BolusDuration" if key not in sidecar and "BolusDuration" in sidecar else key
    times = sidecar.get_numbers(key)
    for technique in sidecar.get_strings("BolusCutOffTechnique"):
        if re.sub(r"[\W_]", "", technique).lower() not in _CUTOFF_TECHNIQUES:
            raise InputError(
                f"{sidecar.describe_source('BolusCutOffTechnique')}: expected QUIPSSII or Q2TIPS, "
                f"whose bolus duration is {key}; found {technique!r}. Pass the duration as "
                f"`bolus` (for QUIPSS, TI minus {key})"
            )
    # Q2TIPS lists its first saturation pulse and its last. The first ends the bolus.
    per_volume = len(times) == volume_count > 2
    return times if per_volume else np.full(volume_count, times[0]), sidecar.describe_source(key)


def read_efficiency(sidecar: Sidecar, labelling: str) -> tuple[float, str]:
    """Return the labelling efficiency, net of background suppression, and its source."""
    key = "LabelingEfficiency"
    if key in sidecar:
        if not 0 < (efficiency := sidecar.get_number(key)) <= 1:
            source = sidecar.describe_source(key)
            raise InputError(f"{source}: expected above 0 and at most 1, found {efficiency:g}")
        return efficiency, sidecar.describe_source(key)
    efficiency, source = constants.EFFICIENCY[labelling], f"the consensus value for {labelling}"
    if not (pulse_count := count_suppression_pulses(sidecar)):
        return efficiency, source
    loss = constants.SUPPRESSION_PULSE_EFFICIENCY
    return (
        efficiency * loss**pulse_count,
        f"{efficiency}, {source}, times {loss} for each of {pulse_count} background suppression "
        "pulses",
    )


def count_suppression_pulses(sidecar: Sidecar) -> int:
    """Return the number of background suppression pulses."""
    if "BackgroundSuppression" in sidecar and not sidecar.is_true("BackgroundSuppression"):
        return 0
    if (key := "BackgroundSuppressionNumberPulses") in sidecar:
        if (count := sidecar.get_number(key)) < 0 or not count.is_integer():
            raise InputError(
                f"{sidecar.describe_source(key)}: expected a count (a non-negative integer), "
                f"found {count:g}"
            )
        return int(count)
    if (key := "BackgroundSuppressionPulseTime") in sidecar:
        return len(sidecar.get_numbers(key))
    if "BackgroundSuppression" not in sidecar:
        return 0
    log.warning(
        "the sidecar lacks BackgroundSuppressionNumberPulses, so %d pulses are assumed",
        _DEFAULT_SUPPRESSION_PULSE_COUNT,
    )
    return _DEFAULT_SUPPRESSION_PULSE_COUNT


def has_vascular_crushing(sidecar: Sidecar) -> bool:
    """Return whether gradients suppress the arterial signal."""
    if "VascularCrushing" in sidecar:
        return sidecar.is_true("VascularCrushing")
    return "VascularCrushingVENC" in sidecar and bool(
        sidecar.get_numbers("VascularCrushingVENC").any()
    )


def read_uniform_field(sidecar: Sidecar, key: str, selected: Mask) -> float | None:
    """Return the value of a field that all `selected` volumes must share, if it is present."""
    if key not in sidecar:
        return None
    values = sidecar.get_per_volume_values(key, len(selected))[selected]
    if not np.allclose(values, values[0], rtol=1e-3):
        raise InputError(
            f"{sidecar.describe_source(key)}: expected one value, found {values.min():g} to "
            f"{values.max():g}; variation between volumes is not modelled"
        )
    return float(values[0])


def check_readout(sidecar: Sidecar, selected: Mask) -> None:
    """Reject a readout of the `selected` volumes that the model does not describe."""
    if sidecar.is_true("LookLocker"):
        raise InputError(
            f"{sidecar.describe_source('LookLocker')}: Look-Locker readouts are not modelled"
        )
    for key in ("EchoTime", "FlipAngle", "VascularCrushingVENC"):
        read_uniform_field(sidecar, key, selected)
