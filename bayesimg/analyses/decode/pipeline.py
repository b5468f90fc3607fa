"""Fit the decoder to all volumes, and cross-validate it over runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr

from bayesimg.analyses.decode.patterns import PatternBuilder
from bayesimg.analyses.decode.runs import Experiment, RunSegment
from bayesimg.analyses.decode.validation import CrossValidation, score_predictions
from bayesimg.analyses.low_pass import find_cutoff, sample_voxels
from bayesimg.arrays import Floats
from bayesimg.engine.linear.collinearity import remove_nuisance
from bayesimg.engine.linear.greedy_search import GreedySearchFit, run_greedy_search
from bayesimg.errors import InputError
from bayesimg.parallel.runner import Jobs, Runner

# The test is approximate, so its level is well below the nominal false positive rate of 5%.
SIGNIFICANCE_LEVEL = 0.01
_MAX_FOLDS = 16
# The time of a fit grows with the cube of the smaller of its volume and voxel counts.
_MAX_RANK = 6000


@dataclass(frozen=True, eq=False)
class DecodingResult:
    """The voxels' posterior weights, the evidence, and the results in held-out runs."""

    weights: Floats
    sd: Floats
    pattern_count: int
    subset_sizes: list[int]
    log_evidence: list[float]  # of each step of the search
    null_log_evidence: float
    validation: CrossValidation

    @property
    def log_bayes_factor(self) -> float:
        """The best step against the null. It is not corrected for the search, so is not a test."""
        return max(self.log_evidence) - self.null_log_evidence

    @property
    def probability(self) -> Floats:
        """The probability that each weight has the sign of its mean."""
        return ndtr(np.abs(self.weights) / np.maximum(self.sd, 1e-300))

    def is_decodable(self, test_count: int = 1) -> bool:
        """Whether cross-validation is significant, Bonferroni-corrected for `test_count` models."""
        return self.validation.p * test_count < SIGNIFICANCE_LEVEL


def _train_decoder(
    segments: Sequence[RunSegment], rows: Sequence[Floats], pattern_builder: PatternBuilder
) -> tuple[GreedySearchFit, Any, Floats]:
    """Return the fit, its patterns, and the training series."""
    series = np.concatenate(rows)
    target = np.concatenate([segment.adjusted_target[segment.has_target] for segment in segments])
    if not series.any():
        raise InputError(
            "`series`: expected non-zero variance in the training runs after confound regression, "
            f"found 0 in all {series.shape[1]} voxel(s)"
        )
    basis = pattern_builder.build_patterns(series)
    return (
        run_greedy_search(series @ basis, target, sum(segment.dof for segment in segments)),
        basis,
        series,
    )


def _estimate_bandwidth(series: Floats, experiment: Experiment) -> float:
    """Return the fraction of the frequencies below any low-pass cutoff of the longest run."""
    run = max(experiment.runs, key=lambda run: len(run.volume_indices))
    adjusted = run.remove_confounds(sample_voxels(series))
    cutoff = find_cutoff(adjusted, remove_nuisance(adjusted, run.adjusted_target[:, None]))
    return 1.0 if cutoff is None else (cutoff + 1) / len(run.volume_indices)


def check_problem_size(volume_count: int, voxel_count: int) -> None:
    """Reject a problem whose fit would take hours."""
    if min(volume_count, voxel_count) > _MAX_RANK:
        raise InputError(
            f"expected at most {_MAX_RANK} volumes or at most as many voxels, found {volume_count} "
            f"volumes of {voxel_count} voxels; use a smaller region"
        )


def decode(
    series: Floats,
    experiment: Experiment,
    positions: Floats,
    prior: str = "sparse",
    jobs: Jobs = None,
) -> DecodingResult:
    """Decode a target variable from a region by multivariate Bayes.

    Parameters
    ----------
    series : array of shape (volume, voxel)
        The region's data, with the runs concatenated.
    experiment
        The target, the confounds and the runs.
    positions : array of shape (voxel, 3)
        The voxels' coordinates in millimetres.
    prior
        One of "sparse", "smooth", "singular" and "support".
    jobs
        The number of threads.

    Returns
    -------
    DecodingResult
        The posterior weights, the evidence and the cross-validation.
    """
    if np.shape(series) != (expected := (len(experiment.target), len(positions))):
        raise InputError(f"`series`: expected the shape {expected}, found {np.shape(series)}")
    if not np.isfinite(series).all():
        raise InputError(
            f"`series`: expected finite values, found {np.sum(~np.isfinite(series))} non-finite "
            "value(s)"
        )
    check_problem_size(int(np.isfinite(experiment.target).sum()), len(positions))
    pattern_builder, segments = PatternBuilder(prior, positions), experiment.test_segments
    runner = Runner.from_jobs(jobs)

    def fit_all_runs(runs: Sequence[RunSegment]) -> tuple[Floats, Floats, GreedySearchFit, Floats]:
        cleaned, adjusted = np.zeros(series.shape), [run.remove_confounds(series) for run in runs]
        for run, values in zip(runs, adjusted, strict=True):
            cleaned[run.volume_indices] = values
        fit, basis, _ = _train_decoder(
            runs,
            [*map(RunSegment.select_target_rows, runs, adjusted, strict=True)],
            pattern_builder,
        )
        return basis @ fit.mean, np.sqrt(fit.compute_contrast_variance(basis)), fit, cleaned

    ((weights, sd, fit, cleaned),) = runner.map(fit_all_runs, [experiment.runs])
    adjusted = runner.map(lambda segment: segment.remove_confounds(cleaned), segments)
    # Runs in which the target is constant are never held out, so every fold has training data.
    order = np.cumsum([segment.is_informative for segment in segments]) - 1
    folds = np.where([segment.is_informative for segment in segments], order % _MAX_FOLDS, -1)

    def fit_fold(fold: int) -> tuple[Floats, float]:
        training = [segments[k] for k in np.flatnonzero(folds != fold)]
        rows = [segments[k].select_target_rows(adjusted[k]) for k in np.flatnonzero(folds != fold)]
        fold_fit, basis, training_series = _train_decoder(training, rows, pattern_builder)
        fitted = training_series @ (fold_weights := basis @ fold_fit.mean)
        classes = np.concatenate(
            [experiment.classes[segment.volume_indices[segment.has_target]] for segment in training]
        )
        class_means = [
            fitted[classes == k].mean() if np.any(classes == k) else 0.0 for k in (-1, 1)
        ]
        return fold_weights, float(np.mean(class_means))

    decoders = runner.map(fit_fold, range(folds.max() + 1), "held-out runs")
    validation = score_predictions(
        experiment,
        [values @ decoders[fold][0] for values, fold in zip(adjusted, folds, strict=True)],
        [decoders[fold][1] for fold in folds],
        _estimate_bandwidth(series, experiment),
    )
    return DecodingResult(
        weights,
        sd,
        len(fit.mean),
        fit.subset_sizes,
        fit.log_evidence,
        fit.null_log_evidence,
        validation,
    )
