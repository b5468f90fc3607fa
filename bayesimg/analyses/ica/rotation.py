"""Rotate whitened maps to maximise their negentropy."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bayesimg.analyses.ica.noise import compute_second_moments, multiply_blockwise
from bayesimg.arrays import Floats, Mask
from bayesimg.parallel.runner import Runner, split_into_blocks

# Given maps u, each returns G(u), G'(u), and the sum of G''(u) over voxels.
Nonlinearity = Callable[[Floats], tuple[Floats, Floats, Floats]]
_LBFGS_HISTORY = 10
_ROTATION_45 = np.array([[1, 1], [1, -1]]) / math.sqrt(2)
# Values in a task, and in a tile that stays in the cache.
_TASK_SIZE, _TILE_SIZE = 2**20, 2**16


def _evaluate_cube(u: Floats) -> tuple[Floats, Floats, Floats]:
    square = u * u
    return square * u, 3 * square, 6 * u.sum(axis=1)


def _evaluate_fourth_power(u: Floats) -> tuple[Floats, Floats, Floats]:
    square = u * u
    return square * square, 4 * square * u, 12 * square.sum(axis=1)


def _evaluate_log_cosh(u: Floats) -> tuple[Floats, Floats, Floats]:
    gradient = np.tanh(u)
    return (
        np.abs(u) - np.log(1 + np.abs(gradient)),
        gradient,
        u.shape[1] - np.vecdot(gradient, gradient),
    )


def _evaluate_gaussian(u: Floats) -> tuple[Floats, Floats, Floats]:
    gaussian = np.exp(np.maximum(-0.5 * u * u, -30))
    gradient = -u * gaussian
    return gaussian, gradient, -gaussian.sum(axis=1) - np.vecdot(gradient, u)


# Each nonlinearity with its Gaussian expectation and its negentropy weight (Hyvärinen 1998).
_SKEW, _TANH = (_evaluate_cube, 0.0, 1 / 12), (_evaluate_log_cosh, 0.3745672, 79.047)
CONTRASTS: dict[str, Sequence[tuple[Nonlinearity, float, float]]] = {
    "both": [_SKEW, _TANH],
    "pow3": [_SKEW],
    "pow4": [(_evaluate_fourth_power, 3.0, 1 / 48)],
    "tanh": [_TANH],
    "gauss": [(_evaluate_gaussian, math.sqrt(0.5), 24 / (16 * math.sqrt(3) - 27))],
}


@dataclass(frozen=True, eq=False)
class Rotation:
    """An orthogonal matrix, with its maps' negentropy and its derivatives in each plane."""

    matrix: Floats
    negentropy: float
    gradient: Floats
    curvature: Floats

    @classmethod
    def from_matrix(
        cls, matrix: Floats, whitened: Floats, contrast: str, runner: Runner
    ) -> Rotation:
        """Evaluate the maps `matrix` @ `whitened`."""
        map_count, terms, matrix32 = len(matrix), CONTRASTS[contrast], matrix.astype(np.float32)

        def sum_terms(task: slice) -> Floats:
            block, totals = whitened[:, task], np.zeros((len(terms), map_count, map_count + 2))
            for tile in split_into_blocks(block.shape[1], max(_TILE_SIZE // map_count, 1024)):
                maps = matrix32 @ block[:, tile]
                for total, (nonlinearity, _, _) in zip(totals, terms, strict=True):
                    value, gradient, second_derivative = nonlinearity(maps)
                    total += np.column_stack(
                        [value.sum(axis=1), second_derivative, gradient @ maps.T]
                    )
            return totals

        means = (
            sum(
                runner.imap(
                    sum_terms, split_into_blocks(whitened.shape[1], _TASK_SIZE // map_count)
                )
            )
            / whitened.shape[1]
        )
        negentropy = 0.0
        relative_gradient = np.zeros((map_count, map_count))
        curvature = np.zeros(map_count)
        for mean, (_, gaussian_mean, weight) in zip(np.asarray(means), terms, strict=True):
            excess, products = mean[:, 0] - gaussian_mean, mean[:, 2:]
            negentropy += weight * float(excess @ excess)
            relative_gradient += 2 * weight * excess[:, None] * products
            curvature += 2 * weight * excess * (products.diagonal() - mean[:, 1])
        curvature = np.abs(curvature) + 1e-12
        return cls(
            matrix,
            negentropy,
            relative_gradient - relative_gradient.T,
            curvature[:, None] + curvature,
        )


def orthogonalise_matrix(matrix: Floats) -> Floats:
    """Return the nearest orthogonal matrix."""
    left, _, right = np.linalg.svd(matrix)
    return left @ right


def _compute_lbfgs_step(current: Rotation, history: Sequence[tuple[Floats, Floats]]) -> Floats:
    """Apply L-BFGS's inverse Hessian, which starts from that of independent maps."""
    step, coefficients = current.gradient, []
    for past_step, gradient_change in reversed(history):
        coefficients.append(np.vdot(past_step, step) / np.vdot(past_step, gradient_change))
        step = step - coefficients[-1] * gradient_change
    step = step / current.curvature
    for (past_step, gradient_change), coefficient in zip(
        history, reversed(coefficients), strict=True
    ):
        step = (
            step
            + (coefficient - np.vdot(gradient_change, step) / np.vdot(past_step, gradient_change))
            * past_step
        )
    return step


def _escape_saddle_points(
    matrix: Floats, whitened: Floats, contrast: str, runner: Runner
) -> Floats | None:
    """Rotate by 45 degrees the pairs of maps whose negentropy it raises (Tichavský et al. 2006).

    The sum and difference of two sources are a saddle point, and have correlated magnitudes.
    Return None if there is no such pair.
    """
    magnitudes = multiply_blockwise(matrix, whitened, runner)
    np.abs(magnitudes, out=magnitudes)
    magnitudes -= magnitudes.mean(axis=1, keepdims=True)
    magnitude_covariance = compute_second_moments(magnitudes, runner)
    np.fill_diagonal(magnitude_covariance, -np.inf)
    partners, rotated = magnitude_covariance.argmax(axis=1), matrix.copy()
    for first, second in enumerate(partners):
        if first < second and partners[second] == first:
            pair = matrix[[first, second]]
            before, after = (
                Rotation.from_matrix(rows, whitened, contrast, runner)
                for rows in (pair, _ROTATION_45 @ pair)
            )
            if after.negentropy > 1.01 * before.negentropy:
                rotated[[first, second]] = after.matrix
    return None if np.array_equal(rotated, matrix) else rotated


def maximise_negentropy(
    whitened: Floats,
    start: Floats,
    contrast: str,
    tolerance: float,
    max_iterations: int,
    runner: Runner,
) -> tuple[Floats, int, Mask]:
    """Maximise the negentropy of uncorrelated, standardised maps, [component, voxel].

    Return the rotation, the iteration count, and which maps have converged: those that a
    fixed-point step would rotate by less than 1 - cosine = `tolerance`. The optimiser is that of
    Ablin et al. (2018). Unlike FastICA it is monotonic, so it cannot cycle.
    """
    current = Rotation.from_matrix(orthogonalise_matrix(start), whitened, contrast, runner)
    history: deque[tuple[Floats, Floats]] = deque(maxlen=_LBFGS_HISTORY)
    for iteration in runner.track_progress(range(max_iterations + 1), "rotating"):
        converged = np.sum((current.gradient / current.curvature) ** 2, axis=1) < 2 * tolerance
        if iteration == max_iterations:
            break
        if converged.all():
            if (
                escaped := _escape_saddle_points(current.matrix, whitened, contrast, runner)
            ) is None:
                break
            current = Rotation.from_matrix(escaped, whitened, contrast, runner)
            history.clear()
            continue
        step = _compute_lbfgs_step(current, history)
        step *= min(1.0, 1 / float(np.linalg.norm(step, 2)))
        for _ in range(8):
            rotated = orthogonalise_matrix(np.eye(len(step)) + step) @ current.matrix
            candidate = Rotation.from_matrix(rotated, whitened, contrast, runner)
            # The margin allows for the rounding of float32 sums.
            if candidate.negentropy > current.negentropy * (1 - 1e-7):
                break
            step /= 3
        gradient_change = current.gradient - candidate.gradient
        if np.vdot(step, gradient_change) > 0:
            history.append((step, gradient_change))
        else:
            history.clear()
        current = candidate
    return current.matrix, iteration, converged
