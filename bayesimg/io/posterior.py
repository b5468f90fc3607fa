"""The stored posterior of a linear model: plain arrays in one file, with a format version."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.glm.posterior import EffectsPosterior, ExplicitCovariance, ImplicitCovariance
from bayesimg.engine.linear.regression import DegreesOfFreedom, OrthonormalDesign, RegressionFit
from bayesimg.engine.linear.shrinkage import MultiRunRegression
from bayesimg.errors import InputError
from bayesimg.geometry.voxels import Voxels
from bayesimg.io.archives import CORRUPT_ARCHIVE_ERRORS, check_format_version, read_arrays
from bayesimg.stats.design import Contrasts

FILE_NAME = "posterior.npz"
FORMAT = 1


@dataclass(frozen=True, eq=False)
class StoredPosterior:
    """A posterior, with the contrasts that its run was given. There may be none."""

    posterior: EffectsPosterior
    contrasts: Contrasts
    units: str = "data"  # of the effects: "percent" or "data"


def _serialise_covariance(covariance: ImplicitCovariance | ExplicitCovariance) -> dict[str, Any]:
    if isinstance(covariance, ExplicitCovariance):
        return {"covariance": covariance.matrices, "covariance_units": covariance.units}
    arrays = {"prior_precision": covariance.precision, "noise_scale": covariance.scale}
    for number, fit in enumerate(covariance.runs.fits, 1):
        run_arrays = {
            "basis": fit.design.basis,
            "loadings": fit.design.loadings,
            "partials": fit.partial_correlations,
            "variance": fit.noise_variance,
        }
        arrays |= {f"run{number}_{name}": array for name, array in run_arrays.items()}
    return arrays | {"runs": np.array(len(covariance.runs.fits))}


def write_posterior(path: Path, stored: StoredPosterior) -> None:
    """Write `stored` as an .npz archive."""
    posterior, contrasts = stored.posterior, stored.contrasts
    f_tests = [np.isin(range(len(contrasts.names)), test) for test in contrasts.f_tests]
    is_proper, voxels = posterior.prior_variance is not None, posterior.voxels
    arrays: dict[str, Any] = {
        "format": FORMAT,
        "names": posterior.names,
        "mask": voxels.mask,
        "spacing": voxels.spacing if isinstance(voxels, Voxels) else (np.inf,) * 3,
        "prior": posterior.prior,
        "residual_dof": posterior.degrees_of_freedom.residual,
        "error_share": posterior.degrees_of_freedom.relative_error_variance,
        "lagged": posterior.degrees_of_freedom.lag_sums,
        "units": stored.units,
        "global_mean": posterior.global_mean,
        "design": posterior.design,
        "estimated": posterior.estimated_indices,
        "mean": posterior.mean,
        **({"prior_variance": posterior.prior_variance} if is_proper else {}),
        **_serialise_covariance(posterior.covariance),
        "contrasts": contrasts.weights,
        "contrast_names": np.array(contrasts.names, str),
        "f_tests": np.array(f_tests, bool),
    }
    np.savez(path, **arrays)


def _read_covariance(arrays: Mapping[str, Any]) -> ImplicitCovariance | ExplicitCovariance:
    if "covariance" in arrays:
        return ExplicitCovariance(arrays["covariance"], arrays["covariance_units"])
    fits = []
    for number in range(1, int(arrays["runs"]) + 1):
        basis, loadings, partials, variance = (
            arrays[f"run{number}_{name}"] for name in ("basis", "loadings", "partials", "variance")
        )
        # Covariances do not depend on the runs' own estimates, which are not stored.
        placeholder = np.broadcast_to(0.0, (len(loadings), len(variance)))
        fits.append(
            RegressionFit(
                OrthonormalDesign(basis, loadings), partials, variance, placeholder, 0.0, 0.0
            )
        )
    runs = MultiRunRegression(fits, arrays["estimated"])
    return ImplicitCovariance(runs, arrays["prior_precision"], arrays["noise_scale"])


def _deserialise_posterior(arrays: Mapping[str, Any]) -> StoredPosterior:
    posterior = EffectsPosterior(
        names=tuple(arrays["names"].tolist()),
        voxels=Voxels(arrays["mask"], tuple(arrays["spacing"].tolist())),
        prior=str(arrays["prior"]),
        degrees_of_freedom=DegreesOfFreedom(
            float(arrays["residual_dof"]), float(arrays["error_share"]), arrays["lagged"]
        ),
        global_mean=float(arrays["global_mean"]),
        design=arrays["design"],
        estimated_indices=arrays["estimated"],
        mean=arrays["mean"],
        covariance=_read_covariance(arrays),
        prior_variance=arrays.get("prior_variance"),
    )
    tests = [np.flatnonzero(test).tolist() for test in arrays["f_tests"]]
    names = arrays["contrast_names"].tolist()
    contrasts = Contrasts.from_weights(arrays["contrasts"], names, tests)
    return StoredPosterior(posterior, contrasts, str(arrays.get("units", "data")))


def read_posterior(folder: str | Path, flag: str = "the posterior") -> StoredPosterior:
    """Read the posterior that the `glm` analysis stored.

    Parameters
    ----------
    folder
        The analysis's output directory. Its `mask` image gives the grid. Grayordinates are read as
        voxels without neighbours.
    flag
        Names the argument in error messages.

    Returns
    -------
    StoredPosterior
        The posterior, the contrasts and the units of the effects.
    """
    path = Path(folder) / FILE_NAME
    try:
        arrays = read_arrays(path)
        check_format_version(f"{flag}: {path}", "a posterior", int(arrays["format"]), FORMAT)
        return _deserialise_posterior(arrays)
    except InputError:
        raise
    except CORRUPT_ARCHIVE_ERRORS as error:
        raise InputError(f"{flag}: cannot read {path} as a stored posterior: {error}") from error
