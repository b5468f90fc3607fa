"""False positive rates on a user's data, rearranged so that every discovery is false."""

import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from numpy.random import Generator

import bayesimg
from bayesimg.errors import AnalysisWarning
from bayesimg.workflows.result import WorkflowResult
from validation.scores import Z_AT_ONE_PERCENT, Row

FALSE_DISCOVERY_RATE = 0.05


def _score_fit(fit: WorkflowResult, *, is_flat_prior: bool) -> dict[tuple[str, float], float]:
    """Return the false positive rates of a fit's first contrast, by description and claim."""
    thresholded = {"ppm": bayesimg.run_ppm(fit, fdr=FALSE_DISCOVERY_RATE).maps["thresh"]}
    scores = {}
    # A shrunken posterior has no z map.
    if is_flat_prior:
        z = fit.maps["zstat1"].get_fdata()
        scores["voxels at p < 0.01", 0.01] = np.mean(z[z != 0] > Z_AT_ONE_PERCENT)
        for name, threshold in (("mixture", "fdr"), ("mixture --bh", "bh")):
            result = bayesimg.run_mixture(
                fit.maps["zstat1"],
                nonspatial=threshold == "bh",
                **{threshold: FALSE_DISCOVERY_RATE},
            )
            thresholded[name] = result.maps["thresh_activation"]
    for name, image in thresholded.items():
        scores[f"maps with a discovery by `{name}`", FALSE_DISCOVERY_RATE] = image.get_fdata().any()
    return scores


def _average_scores(
    data: str, fits: Iterable[WorkflowResult], *, is_flat_prior: bool = True
) -> list[Row]:
    with warnings.catch_warnings(action="ignore", category=AnalysisWarning):
        scores = [_score_fit(fit, is_flat_prior=is_flat_prior) for fit in fits]
    return [
        Row(
            subject, data, false=np.mean([score[subject, claim] for score in scores]), claimed=claim
        )
        for subject, claim in scores[0]
    ]


def run_group_null_tests(
    rng: Generator,
    copes: Sequence[str],
    varcopes: Sequence[str] = (),
    mask: str | None = None,
    repeat_count: int = 100,
) -> Iterator[Row]:
    """Run `group`, `ppm` and `mixture` on subjects' maps with random signs, and in random groups.

    `copes` and `varcopes` are an image per subject, or one with a volume per subject.
    """
    subject_count = sum(int(np.prod(nib.load(path).shape[3:])) for path in copes)

    def fit_design(design: Any, contrast: list[int]) -> WorkflowResult:
        with tempfile.TemporaryDirectory() as directory:
            paths = {name: Path(directory, name) for name in ("designfile", "tcontrastsfile")}
            np.savetxt(paths["designfile"], design)
            np.savetxt(paths["tcontrastsfile"], [contrast])
            return bayesimg.run_group(list(copes), varcope=list(varcopes), mask=mask, **paths)

    # A regressor of random signs is equivalent to the mean of the flipped maps.
    signs = rng.choice([-1, 1], (repeat_count, subject_count))
    yield from _average_scores("random signs", (fit_design(row, [1]) for row in signs))
    groups = (rng.permutation(subject_count) % 2 for _ in range(repeat_count))
    fits = (fit_design(np.eye(2)[labels], [1, -1]) for labels in groups)
    yield from _average_scores("two random groups", fits)


def _draw_events(rng: Generator, run_duration: float, *, has_blocks: bool) -> str:
    """Return an events table: blocks of 10 to 30 s, or 1 s events every 4 to 16 s."""
    if has_blocks:
        duration = rng.uniform(10, 30)
        onsets = np.arange(rng.uniform(0, 2 * duration), run_duration, 2 * duration)
    else:
        duration, onsets = 1.0, np.cumsum(rng.uniform(4, 16, int(run_duration / 4)))
    rows = (f"{onset}\t{duration}\ttask\n" for onset in onsets[onsets < run_duration - duration])
    return "onset\tduration\ttrial_type\n" + "".join(rows)


def run_resting_null_tests(
    rng: Generator,
    bold: str,
    tr: float,
    mask: str | None = None,
    priors: Sequence[str] = ("flat",),
    repeat_count: int = 50,
) -> Iterator[Row]:
    """Run `glm`, `ppm` and `mixture` on a resting run with random designs. `tr` is in seconds.

    The designs share one run's noise, so the rates vary more than `repeat_count` suggests.
    """
    run_duration = nib.load(bold).shape[3] * tr

    def fit_events(table: str, prior: str) -> WorkflowResult:
        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory, "events.tsv")).write_text(table)
            return bayesimg.run_glm(bold, mask=mask, events=path, tr=tr, prior=prior)

    for name in ("blocks", "events"):
        tables = [
            _draw_events(rng, run_duration, has_blocks=name == "blocks")
            for _ in range(repeat_count)
        ]
        for prior in priors:
            fits = (fit_events(table, prior) for table in tables)
            data = f"random {name}, {prior} prior"
            yield from _average_scores(data, fits, is_flat_prior=prior == "flat")
