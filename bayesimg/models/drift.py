"""Discrete cosine regressors for low-frequency drift."""

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.errors import InputError

DEFAULT_HIGH_PASS = 128.0


def build_dct_basis(volume_count: int, cosine_count: int, indices: Floats | None = None) -> Floats:
    """Return the DCT-II basis without its constant, as [volume, cosine].

    It is sampled at each volume, or at fractional volume `indices`.
    """
    positions = 0.5 + (np.arange(volume_count) if indices is None else indices)
    return np.cos(np.pi * np.outer(positions, np.arange(1, cosine_count + 1)) / volume_count)


def build_cosine_drift(
    volume_count: int, tr: float, high_pass: float = DEFAULT_HIGH_PASS, onsets: Floats | None = None
) -> Floats:
    """Return the cosines with periods of `high_pass` seconds or more, as [volume, cosine].

    The constant is excluded, and `high_pass=0` gives no columns. Irregular `onsets`, in seconds and
    with a mean interval of `tr`, set the sampling times.
    """
    if high_pass and not high_pass > 4 * tr:
        raise InputError(
            f"expected the high-pass as a period in seconds, above four TRs ({4 * tr:g}), or 0 for "
            f"none; found {high_pass:g}"
        )
    cosine_count = int(2 * volume_count * tr / high_pass + 1e-9) if high_pass else 0
    return build_dct_basis(
        volume_count, cosine_count, None if onsets is None else (onsets - onsets[0]) / tr
    )
