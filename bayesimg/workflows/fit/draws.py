"""Summarise posterior draws of `run_fit`: derived maps, quantiles and the draws themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from bayesimg.arrays import Arrays, Floats
from bayesimg.engine.forward_model.transforms import to_constrained
from bayesimg.engine.methods.result import VoxelwiseFit
from bayesimg.errors import InputError
from bayesimg.logs import get_logger
from bayesimg.models.custom import DerivedQuantity
from bayesimg.numerics.linalg import compute_cholesky
from bayesimg.parallel.runner import Runner, concatenate_blocks, split_into_blocks
from bayesimg.workflows.fit.arguments import FitArguments

log = get_logger(__name__)

# These keep only moments, and a Gaussian with those moments would hide the skew that they found.
_METHODS_WITHOUT_DRAWS = "grid", "importance"
_VALUES_PER_BLOCK = 2**18


@dataclass(frozen=True, eq=False)
class DrawSummaries:
    """What to compute from `draw_count` draws in each voxel."""

    derived: Mapping[str, DerivedQuantity]
    levels: Sequence[float]
    saves_draws: bool
    draw_count: int
    seed: int

    @classmethod
    def from_arguments(
        cls, arguments: FitArguments, derived: Mapping[str, DerivedQuantity]
    ) -> DrawSummaries:
        """Collect the requests, and reject those that the method cannot meet."""
        if arguments.method in _METHODS_WITHOUT_DRAWS:
            reason = f"`method={arguments.method}` gives no draws; `method=mcmc` is also exact"
            if arguments.quantile or arguments.save_draws:
                raise InputError(
                    f"`{'quantile' if arguments.quantile else 'save_draws'}`: {reason}"
                )
            if derived:
                log.warning("the derived maps %s are omitted: %s", ", ".join(derived), reason)
            derived = {}
        draw_count = arguments.njumps // arguments.sampleevery
        return cls(derived, arguments.quantile, arguments.save_draws, draw_count, arguments.seed)

    @property
    def needs_draws(self) -> bool:
        """Whether anything is requested."""
        return bool(self.derived or self.levels or self.saves_draws)

    def _draw_block(self, fit: VoxelwiseFit, block: slice) -> dict[str, Floats]:
        """Return each free parameter's draws in its own units, [draw, voxel]."""
        posterior, parameters = fit.posterior.take(block), fit.problem.free_parameters
        if posterior.draws is not None:
            return {p.name: posterior.draws[:, k].astype(float) for k, p in enumerate(parameters)}
        factor, _ = compute_cholesky(posterior.fitted_covariance.astype(float))
        rng = np.random.default_rng([self.seed, block.start])
        normal = rng.standard_normal((self.draw_count, *posterior.fitted_mean.shape))
        draws = {}
        for k, parameter in enumerate(parameters):
            deviations = np.einsum("jv,djv->dv", factor[k, : k + 1], normal[:, : k + 1])
            values = posterior.fitted_mean[k] + deviations
            draws[parameter.name] = to_constrained(parameter.transform, values)[0]
        return draws

    @np.errstate(all="ignore")
    def _summarise_block(self, fit: VoxelwiseFit, fixed: Arrays, block: slice) -> Arrays:
        draws = self._draw_block(fit, block)
        values = draws | {name: value[block] for name, value in fixed.items()}
        shape = next(iter(draws.values())).shape
        maps = {}
        for name, quantity in self.derived.items():
            draws[name] = np.broadcast_to(quantity.evaluate(values), shape)
            maps[f"mean_{name}"] = draws[name].mean(axis=0, keepdims=True)
            maps[f"std_{name}"] = draws[name].std(axis=0, keepdims=True)
        for index, (name, rows) in enumerate(draws.items()):
            if self.saves_draws:
                maps[f"draws_{name}"] = rows
            if self.levels and (name in self.derived or fit.posterior.draws is not None):
                maps[f"quantiles_{name}"] = np.quantile(rows, self.levels, axis=0)
            elif self.levels:  # which a Gaussian gives without Monte Carlo error
                z = np.array([NormalDist().inv_cdf(level) for level in self.levels])[:, None]
                sd = np.sqrt(fit.posterior.fitted_covariance[index, index, block])
                maps[f"quantiles_{name}"] = to_constrained(
                    fit.problem.free_parameters[index].transform,
                    fit.posterior.fitted_mean[index, block] + z * sd,
                )[0]
        return {name: rows.astype(np.float32) for name, rows in maps.items()}

    def compute_maps(self, fit: VoxelwiseFit, jobs: int | None) -> Arrays:
        """Return the images, [volume, voxel], by name. They are NaN where the fit failed."""
        if not self.needs_draws:
            return {}
        fixed = {p.name: fit.get_moments(p.name)[0] for p in fit.model.parameters if not p.sd}
        blocks = split_into_blocks(len(fit.voxels), max(_VALUES_PER_BLOCK // self.draw_count, 1))
        results = Runner(jobs).imap(lambda block: self._summarise_block(fit, fixed, block), blocks)
        maps = concatenate_blocks(blocks, results)
        for name in self.derived:
            is_undefined = ~np.isfinite(maps[f"mean_{name}"][0]) & np.isfinite(
                fit.posterior.mean[0]
            )
            if count := np.count_nonzero(is_undefined):
                log.warning(
                    "the derived %s is not finite for some draws in %d voxel(s)", name, count
                )
        return maps
