"""Find the M0 image of a BIDS ASL series, and derive its scale from the two sidecars."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bayesimg.arrays import Floats, Mask
from bayesimg.errors import InputError
from bayesimg.io.asl_sidecar import read_uniform_field
from bayesimg.io.bids import Sidecar, normalise_path, split_bids_name
from bayesimg.io.images import Image, find_images, strip_image_extension
from bayesimg.logs import get_logger

log = get_logger(__name__)

_DEFAULT_TR = 3.2
# Before this version, dcm2niix applied PhilipsRWVSlope in place of the floating-point scaling.
_DCM2NIIX_FLOAT_SCALING_VERSION = 20210317
_PHILIPS_SLOPES = ("PhilipsScaleSlope", "PhilipsRescaleSlope", "PhilipsRWVSlope")
_PHILIPS_FLOAT = "UsePhilipsFloatNotDisplayScaling"
_GAIN_ADVICE = "pass the series' gain relative to M0 as `cgain` (1 if they share a scale)"


@dataclass(frozen=True, eq=False)
class VolumeSet:
    """The `selected` volumes of an image, with the image's sidecar."""

    image: Image
    sidecar: Sidecar
    selected: Mask

    def read_field(self, key: str) -> float | None:
        """Return a numeric field that the volumes must share, if it is present."""
        return read_uniform_field(self.sidecar, key, self.selected)

    def read_echo_time(self) -> float | None:
        """Return the echo time in milliseconds, if it is present."""
        seconds = self.read_field("EchoTime")
        if seconds is not None and not 0 <= seconds < 1:
            source = self.sidecar.describe_source("EchoTime")
            raise InputError(f"{source}: expected seconds, from 0 to 1; found {seconds:g}")
        return None if seconds is None else 1000 * seconds

    def read_excitation_angle(self) -> float | None:
        """Return FlipAngle if it is the excitation's; a 3D readout lists a refocusing angle."""
        angle, is_2d = self.read_field("FlipAngle"), self.is_2d
        return angle if is_2d and angle is not None and 0 < angle <= 90 else None

    @property
    def is_2d(self) -> bool:
        """Whether the sidecar states a 2D readout."""
        return [text.upper() for text in self.sidecar.get_strings("MRAcquisitionType")] == ["2D"]


def find_m0scans(series: Path | None, sidecar: Sidecar) -> list[Path]:
    """Return the m0scan images that best match a series; more than one is ambiguous.

    In order of preference, IntendedFor names the series, the entities equal the series', or the
    image is in `fmap` and its IntendedFor names the series.
    """
    if series is None:
        return []

    def list_candidates(directory: Path) -> list[Path]:
        names = directory.glob("*m0scan.nii*")
        return sorted({path for name in names for path in find_images(strip_image_extension(name))})

    def is_intended(path: Path) -> bool:
        # The file name ends both a relative path and a BIDS URI.
        targets = Sidecar.from_image_path(path).get_strings("IntendedFor")
        return strip_image_extension(series.name) in [
            strip_image_extension(re.split(r"[/\\:]", target)[-1]) for target in targets
        ]

    def has_same_entities(path: Path) -> bool:
        return split_bids_name(path)[0] == split_bids_name(series)[0]

    def has_same_phase_encoding(path: Path) -> bool:
        key = "PhaseEncodingDirection"
        return Sidecar.from_image_path(path).get_strings(key) == sidecar.get_strings(key)

    siblings = list_candidates(series.parent)
    matches = (
        list(filter(is_intended, siblings))
        or list(filter(has_same_entities, siblings))
        or list(filter(is_intended, list_candidates(normalise_path(series.parent / "../fmap"))))
    )
    for preference in (has_same_entities, has_same_phase_encoding):
        matches = list(filter(preference, matches)) or matches
    return matches


def read_repetition_times(m0: VolumeSet) -> tuple[Floats, str]:
    """Return the repetition time of each selected volume, and its source."""
    image, sidecar = m0.image, m0.sidecar
    for key in ("RepetitionTimePreparation", "RepetitionTime"):
        if key in sidecar:
            times = sidecar.get_per_volume_values(key, image.volume_count)[m0.selected]
            # dcm2niix copies the first in milliseconds from some Siemens sequences.
            if "RepetitionTime" in sidecar and np.allclose(
                times, 1000 * sidecar.get_numbers("RepetitionTime")[0]
            ):
                log.info(
                    "%s is in milliseconds, and agrees with RepetitionTime",
                    sidecar.describe_source(key),
                )
                continue
            return times, sidecar.describe_source(key)
    # Writers that know no TR leave 1 in the header.
    if (time := image.repetition_time) and 1.5 <= time <= 30:
        source = f"the header of {image.label}"
    else:
        time, source = _DEFAULT_TR, "the default"
    log.warning("M0's repetition time is unknown (`tr`), so %.4g s is assumed: %s", time, source)
    return np.full(m0.selected.sum(), time), source


def _read_philips_scale(sidecar: Sidecar) -> float | None:
    """Return voxel values per unit of Philips' floating-point values, or None if it is unknown."""
    if _PHILIPS_FLOAT not in sidecar:
        return None
    version = re.search(r"\d{8}", " ".join(sidecar.get_strings("ConversionSoftwareVersion")))
    if (
        "PhilipsRWVSlope" in sidecar
        and version
        and int(version[0]) < _DCM2NIIX_FLOAT_SCALING_VERSION
    ):
        slope_key = "PhilipsRWVSlope"
    elif sidecar.get_choice(_PHILIPS_FLOAT, ("1", "true", "0", "false")) in ("1", "true"):
        return 1.0
    else:
        slope_key = "PhilipsRescaleSlope"
    return sidecar.get_number(slope_key) * sidecar.get_number("PhilipsScaleSlope")


def _compute_philips_gain(series: Sidecar, m0: Sidecar) -> float:
    scales = [_read_philips_scale(sidecar) for sidecar in (series, m0)]
    if scales[0] and scales[1]:
        return scales[0] / scales[1]
    slopes = [
        {key: sidecar.get_number(key) for key in _PHILIPS_SLOPES if key in sidecar}
        for sidecar in (series, m0)
    ]
    # BIDS requires floating-point values, so that is the scale of an image that lists no slope.
    is_float = [scale == 1 or not listed for scale, listed in zip(scales, slopes, strict=True)]
    if slopes[0] != slopes[1] and not all(is_float):
        raise InputError(
            f"the Philips scaling of the series, {slopes[0] or 'none'}, differs from M0's, "
            f"{slopes[1] or 'none'}, and {_PHILIPS_FLOAT} does not show how it was applied to "
            f"both: {_GAIN_ADVICE}"
        )
    return 1.0


def _compute_flip_angle_gain(series: VolumeSet, m0: VolumeSet) -> float:
    angles = series.read_field("FlipAngle"), m0.read_field("FlipAngle")
    if angles[0] is None or angles[1] is None or math.isclose(angles[0], angles[1], abs_tol=0.1):
        return 1.0
    if not (series.read_excitation_angle() and m0.read_excitation_angle()):
        raise InputError(
            f"{m0.sidecar.describe_source('FlipAngle')}: expected the series' {angles[0]:g} for "
            f"M0, found {angles[1]:g}, which is modelled only for a 2D excitation: {_GAIN_ADVICE}"
        )
    return math.sin(math.radians(angles[0])) / math.sin(math.radians(angles[1]))


def _check_m0_compatibility(series: Sidecar, m0: Sidecar) -> None:
    """Reject a separate M0 whose contrast differs from the series' by an unknown factor."""
    if m0.is_true("BackgroundSuppression"):
        raise InputError(
            f"{m0.describe_source('BackgroundSuppression')}: expected false for M0, found true; if "
            f"the field is wrong, {_GAIN_ADVICE}"
        )
    image_types = series.get_strings("ImageType"), m0.get_strings("ImageType")
    if all(image_types) and ("NORM" in image_types[0]) != ("NORM" in image_types[1]):
        raise InputError(
            f"{m0.describe_source('ImageType')}: only one of M0 and the series has prescan "
            "normalisation (NORM), so their sensitivities differ: use matching reconstructions, "
            "or `cgain=1`"
        )


def compute_gain(series: VolumeSet, m0: VolumeSet) -> dict[str, float]:
    """Return the factors, by field, of the series' gain relative to M0. Those of 1 are omitted."""
    factors = {"FlipAngle": _compute_flip_angle_gain(series, m0)}
    if m0.image is not series.image:
        _check_m0_compatibility(series.sidecar, m0.sidecar)
        factors["PhilipsScaleSlope"] = _compute_philips_gain(series.sidecar, m0.sidecar)
    return {key: factor for key, factor in factors.items() if factor != 1}


def check_difference_scaling(sidecar: Sidecar) -> None:
    """Reject a difference image of GE's product sequence, whose scale depends on its version."""
    key = "NumberOfExcitations"
    if key in sidecar and any(
        name.upper().startswith("GE") for name in sidecar.get_strings("Manufacturer")
    ):
        raise InputError(
            f"{sidecar.describe_source(key)}: GE scales its difference image, usually by 32 times "
            f"this field ({32 * sidecar.get_number(key):g}), unless the conversion undid it: "
            f"{_GAIN_ADVICE}"
        )


def warn_if_distortions_differ(series: Sidecar, m0: Sidecar) -> None:
    """Warn if M0 and the series have different phase-encoding directions."""
    key = "PhaseEncodingDirection"
    if key in series and key in m0 and series.get_strings(key) != m0.get_strings(key):
        log.warning(
            "%s is %s, but the series has %s: their distortions differ, and are not corrected",
            m0.describe_source(key),
            m0.get_strings(key)[0],
            series.get_strings(key)[0],
        )
