"""A row of the table, and the measures in it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

HEADER = (
    "| Command | Of what | Data | Coverage | False positives | Claimed | Bias |\n"
    "|---|---|---|--:|--:|--:|--:|"
)
# The z of a one-sided 1%.
Z_AT_ONE_PERCENT = 2.326


@dataclass(frozen=True)
class Row:
    """Fractions from 0 to 1. `claimed` is the nominal false positive rate."""

    subject: str
    data: str
    coverage: float | None = None
    bias: float | None = None
    false: float | None = None
    claimed: float | None = None

    def format_cells(self) -> list[str]:
        """Format the data and the figures, with those that would mislead in bold."""
        return [
            self.data,
            _format_cell(self.coverage, ".0%", bold=round(self.coverage or 0, 2) < 0.9),
            _format_cell(self.false, ".1%", bold=(self.false or 0) > 2 * (self.claimed or 0.025)),
            _format_cell(self.claimed, ".1%", bold=False),
            _format_cell(self.bias, "+z.0%", bold=round(abs(self.bias or 0), 2) > 0.1),
        ]


def _format_cell(fraction: float | None, format_spec: str, *, bold: bool) -> str:
    if fraction is None:
        return ""
    text = format(fraction, format_spec).replace("-", "−")
    return f"**{text}**" if bold else text


def compute_bias(estimate: ArrayLike, truth: ArrayLike) -> float:
    """Return the mean error away from 0, over the truth's mean size."""
    return np.mean(np.subtract(estimate, truth) * np.sign(truth)) / np.mean(np.abs(truth))


def compute_coverage_and_bias(
    mean: ArrayLike, sd: ArrayLike, truth: ArrayLike
) -> tuple[float, float]:
    """Return the coverage of the mean ± 1.96 SD, and the bias. A failed fit is a miss."""
    return np.mean(np.abs(np.subtract(mean, truth)) <= 1.96 * np.asarray(sd)), compute_bias(
        mean, truth
    )
