"""Check a model's declared linearity and derivatives, since errors give plausible wrong maps."""

from dataclasses import replace

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.engine.forward_model.model import Model
from bayesimg.engine.forward_model.problem import VoxelBlock
from bayesimg.errors import InputError


def _draw_test_points(block: VoxelBlock, rng: np.random.Generator) -> Floats:
    """Draw points around the prior mean, on both sides of zero for linear parameters."""
    problem = block.problem
    widths = [
        min(p.sd, problem.data_scale if p.linear else 0.2 * float(np.abs(centre).mean()) or 0.2)
        for p, centre in zip(problem.free_parameters, block.prior_mean, strict=True)
    ]
    return block.prior_mean + np.array(widths)[:, None] * rng.standard_normal(
        block.initial_values.shape
    )


def _has_mismatch(actual: Floats, expected: Floats, tolerance: float) -> bool:
    """Return whether over 5% of the points differ. Finite differences can straddle a kink."""
    magnitude = np.abs(expected).max(axis=0) + np.abs(actual).max(axis=0)
    return bool(np.mean(np.abs(actual - expected).max(axis=0) > tolerance * magnitude) > 0.05)


def validate_model(block: VoxelBlock) -> None:
    """Reject a signal that is never finite, wrongly declared linearity, and wrong derivatives."""
    problem, inputs = block.problem, block.inputs
    rng = np.random.default_rng(0)
    first, second = _draw_test_points(block, rng), _draw_test_points(block, rng)
    if not np.isfinite(problem.predict_signal(inputs, block.prior_mean)).all(axis=0).any():
        raise InputError("the model's signal is not finite at the prior means (the initial values)")

    linear = np.array([parameter.is_marginalisable for parameter in problem.free_parameters])
    second[~linear] = first[~linear]
    signals = problem.predict_signal(inputs, first), problem.predict_signal(inputs, second)
    if _has_mismatch(
        problem.predict_signal(inputs, 3 * first - 2 * second),
        3 * signals[0] - 2 * signals[1],
        1e-8,
    ):
        names = ", ".join(p.name for p in problem.free_parameters if p.is_marginalisable)
        raise InputError(
            f"the signal is not linear in the parameters declared as linear: {names}. An "
            "amplitude must multiply its whole term, as in m0 * abs(...)"
        )

    model = problem.model
    if any(term.derivatives for term in model.terms):
        numerical_model = Model(
            model.parameters, [replace(term, derivatives={}) for term in model.terms]
        )
        indices = range(len(model.free_parameters))
        analytic = problem.evaluate_jacobian(inputs, first, indices)
        differences = replace(problem, model=numerical_model).evaluate_jacobian(
            inputs, first, indices
        )
        for p, parameter in enumerate(model.free_parameters):
            if _has_mismatch(analytic[p], differences[p], 1e-3):
                raise InputError(
                    f"the derivative given for {parameter.name} does not match finite differences"
                )
