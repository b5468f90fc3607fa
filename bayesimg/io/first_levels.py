"""Validate the contents and units of effect and variance images by their headers and names."""

import re
from collections.abc import Sequence

import numpy as np

from bayesimg.errors import InputError
from bayesimg.io.images import Image, strip_image_extension

# NIfTI's codes from NIFTI_INTENT_CORREL to NIFTI_INTENT_LOG10PVAL.
_STATISTIC_INTENTS = range(2, 25)
_SD_NAME = re.compile(r"(?<![a-z])(sd|se|sem|std|stdev|stddev|stderr)(?![a-z])", re.IGNORECASE)
_VARIANCE_NAME = re.compile(r"(?<![a-z])(var|varcopes?|variances?)(?![a-z])", re.IGNORECASE)


def get_units(image: Image) -> str | None:
    """Return "percent" or "data" from the header's description, or None if it has no units."""
    match = re.fullmatch(r"units=(percent|data)", image.description)
    return match[1] if match else None


def format_units(units: str | None) -> str:
    """Return the header description that `get_units` reads."""
    return f"units={units}" if units else ""


def get_common_units(images: Sequence[Image]) -> str | None:
    """Return the units that all images state. Raise InputError if only some are in percent."""
    examples = {get_units(image): image for image in reversed(images)}
    if len(examples) > 1 and (percent := examples.pop("percent", None)):
        units, other = examples.popitem()
        description = "is in the data's units" if units else "states no units"
        raise InputError(
            f"mixed units: {percent.label} is in percent signal change, but {other.label} "
            f"{description}; refit the first levels with the same scaling, and process all "
            "images alike"
        )
    return next(iter(examples)) if len(examples) == 1 else None


def check_effect_image(image: Image) -> None:
    """Raise InputError if an image that has a separate variance is itself a test statistic."""
    if int(image.grid.header["intent_code"]) in _STATISTIC_INTENTS:
        raise InputError(
            f"{image.label}: expected an effect such as cope1, but its header's intent is "
            f"{image.grid.header.get_intent()[0]!r}, which is already scaled by its error"
        )


def check_dispersion_name(image: Image, *, is_variance: bool) -> None:
    """Raise InputError if a file's name says SD where a variance is expected, or the reverse."""
    name = strip_image_extension(image.path.name) if image.path else ""
    # Beside "var", "std" is standard space.
    names_variance = bool(_VARIANCE_NAME.search(name))
    if is_variance and _SD_NAME.search(name) and not names_variance:
        raise InputError(
            f"{image.label}: expected variances, but its name suggests standard deviations; "
            "square it, or rename it if it does hold variances"
        )
    if names_variance and not is_variance:
        raise InputError(
            f"{image.label}: expected standard deviations, but its name suggests variances; pass "
            "it as `variance`, or rename it"
        )


def check_distinct_values(effect: Image, dispersion: Image) -> None:
    """Reject an effect in memory that is also passed as its variance or SD: no path reveals it."""
    if effect.path or dispersion.path:
        return
    values = np.nan_to_num(effect.read_array())
    if values.min() < values.max() and np.array_equal(
        values, np.nan_to_num(dispersion.read_array())
    ):
        raise InputError(
            f"{dispersion.label} has the same values as {effect.label}; expected different images"
        )


def check_effect_images(copes: Sequence[Image], variances: Sequence[Image]) -> None:
    """Check the headers and names of a group model's inputs. `variances` may be empty."""
    for image in (*copes, *variances):
        image.reject_shrunken_posterior()
    for cope in copes if variances else ():
        check_effect_image(cope)
    for variance in variances:
        check_dispersion_name(variance, is_variance=True)
    for cope, variance in zip(copes, variances, strict=False):
        check_distinct_values(cope, variance)
