"""Build the priors of a bilinear model from the fields of an SPM12 DCM structure."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bayesimg.analyses.dcm.fit import SPM_NOISE
from bayesimg.arrays import Floats
from bayesimg.engine.variational_laplace.spectral_noise import NoisePrior
from bayesimg.errors import InputError
from bayesimg.io.matlab import MatlabStruct
from bayesimg.logs import get_logger
from bayesimg.models.network import Network, NetworkParameters

log = get_logger(__name__)

_DEFAULT_MAX_NODES = 8
# SPM hides a region by fixing its noise at a log precision so low that its data have no weight.
_HIDDEN_NOISE = NoisePrior(-4.0, np.exp(-16.0))
_MAX_LOG_PRECISION = 50


def _get_shapes(network: Network) -> dict[str, tuple[int, ...]]:
    """Return the shape of each of SPM's parameter fields, in SPM's order."""
    region_count, input_count = len(network.regions), len(network.inputs)
    return dict(
        zip(
            NetworkParameters._fields,
            [
                (region_count, region_count),
                (region_count, region_count, input_count),
                (region_count, input_count),
                (region_count,),
                (),
                (),
            ],
            strict=True,
        )
    )


def _flatten_fields(fields: dict[str, Any]) -> Floats:
    """Flatten arrays of SPM's shapes into a network's parameter vector."""
    arrays = fields | {"B": np.moveaxis(fields["B"], 2, 0)}
    return np.concatenate([np.ravel(arrays[name]) for name in NetworkParameters._fields])


def _read_parameter_struct(struct: MatlabStruct, network: Network) -> Floats:
    shapes = _get_shapes(network)
    for name in struct.fields.keys() - shapes:
        if struct.get_array(name).size and (name != "D" or struct.get_array(name).any()):
            raise InputError(f"{struct.name}.{name} is not a parameter of a bilinear model of fMRI")
    return _flatten_fields({name: struct.get_array(name, shape) for name, shape in shapes.items()})


class ParameterLayout:
    """Reads parameters that are stored as a structure, or as SPM's vector of its fields."""

    def __init__(self, dcm: MatlabStruct, network: Network) -> None:
        self._network = network
        # The later structure takes precedence, as in SPM.
        self._parents = dcm.get_struct("options"), dcm.get_struct("M")
        shapes = _get_shapes(network)
        sizes = {name: int(np.prod(shape)) for name, shape in shapes.items()}
        if (parent := self.find_parent("pE")) and parent.is_struct("pE"):
            means = parent.get_struct("pE")
            sizes |= {name: means.get_array(name).size for name in means.fields.keys() - sizes}
            order = list(dict.fromkeys([*means.fields, *sizes]))
        else:
            sizes["D"] = dcm.get_array("d").size
            order = [*NetworkParameters._fields[:3], "D", *NetworkParameters._fields[3:]]
        starts = dict(zip(order, np.cumsum([0, *(sizes[name] for name in order)]), strict=False))
        self._size = sum(sizes.values())
        self._indices = _flatten_fields(
            {
                name: starts[name] + np.arange(sizes[name]).reshape(shape, order="F")
                for name, shape in shapes.items()
            }
        ).astype(int)

    def find_parent(self, name: str) -> MatlabStruct | None:
        """Return DCM.M if it has the field, or else DCM.options if that has."""
        return next((parent for parent in reversed(self._parents) if name in parent), None)

    def read_vector(self, name: str) -> Floats | None:
        """Return the field pE or P as a parameter vector, or None if it is absent."""
        if not (parent := self.find_parent(name)):
            return None
        if parent.is_struct(name):
            return _read_parameter_struct(parent.get_struct(name), self._network)
        return parent.get_array(name, (self._size,))[self._indices]

    def read_covariance(self, parent: MatlabStruct) -> Floats:
        """Return the field pC of `parent` as a matrix."""
        if parent.is_struct("pC"):
            return np.diag(_read_parameter_struct(parent.get_struct("pC"), self._network))
        if parent.get_array("pC").ndim < 2:
            covariance = np.diag(parent.get_array("pC", (self._size,)))
        else:
            covariance = parent.get_array("pC", (self._size, self._size))
        if np.delete(np.diag(covariance), self._indices).any():
            raise InputError(
                f"{parent.name}.pC: expected a prior variance of 0 for parameters that a bilinear "
                "model lacks, found non-zero values"
            )
        return covariance[np.ix_(self._indices, self._indices)]


def _build_default_prior(dcm: MatlabStruct, network: Network) -> tuple[Floats, Floats]:
    """Return the prior means and variances that a, b, c and options.precision give."""
    shapes, options = _get_shapes(network), dcm.get_struct("options")
    a, b, c = (dcm.get_array(name, shapes[name.upper()]) for name in "abc")
    for name, values in (("b", b), ("c", c)):
        if values.min() < 0:
            raise InputError(f"DCM.{name}: expected values of 0 or more, found {values.min():g}")
    variance = network.expand_free_parameters(np.diag(network.prior_covariance), 0.0)
    variances, mean = network.unpack_parameters(variance), network.prior_mean.copy()
    if len(a) == 1:
        # SPM takes a 1 x 1 matrix for a vector of modes, which has a prior of its own.
        variances.A[:] = 1.0
        mean[0] = -options.get_number("decay", 1.0) * (a.item() == 0)
    if "precision" in options:
        variances.A[:] = np.exp(-_read_log_precision(options, "precision", ()))
    # The values of b and c are prior variances, whereas those of a are only switches.
    variances.A[a == 0], variances.B[:], variances.C[:] = 0, np.moveaxis(b, 2, 0), c
    network.unpack_parameters(mean).A[(a == 0) & ~np.eye(len(a), dtype=bool)] = 0
    return mean, variance


def _check_switches(network: Network, expected: Floats, actual: Floats, label: str) -> None:
    """Compare the variances that a, b and c give with those of the stored prior `label`.

    `network` has every connection.
    """
    for index, (source, target, modulator) in enumerate(network.connections):
        field = f"DCM.{network.parameter_fields[index].lower()}"
        name = network.parameter_names[index]
        # SPM12 frees every self-connection, whatever the diagonal of a holds.
        if actual[index] and not expected[index] and (source != target or modulator):
            raise InputError(
                f"{field} switches off {name}, but {label} gives it a prior variance of "
                f"{actual[index]:g}: correct one of them, or remove the stored priors"
            )
        if bool(actual[index]) != bool(expected[index]):
            state = "frees" if actual[index] else "fixes"
            log.warning("%s %s %s, and takes precedence over %s", label, state, name, field)


def _project_onto_modes(covariance: Floats, series: Floats, mode_count: int) -> Floats:
    """Confine A to the leading principal modes of [scan, region] (Seghier and Friston 2013)."""
    modes = np.linalg.svd(series, full_matrices=False)[2][:mode_count]
    projector = np.kron(modes.T @ modes, modes.T @ modes)
    size, projected = len(projector), covariance.copy()
    projected[:size] = projector @ projected[:size]
    projected[:, :size] = projected[:, :size] @ projector
    return projected


def read_prior(
    dcm: MatlabStruct, network: Network, layout: ParameterLayout, adjusted_series: Floats
) -> Network:
    """Return `network`, which has every connection, under the prior that `dcm` specifies."""
    options, region_count = dcm.get_struct("options"), len(network.regions)
    mode_count = options.get_count("maxnodes", options.get_count("nmax", _DEFAULT_MAX_NODES))
    mean, variance = _build_default_prior(dcm, network)
    covariance = np.diag(variance)
    if (stored_mean := layout.read_vector("pE")) is not None:
        mean = stored_mean
    if parent := layout.find_parent("pC"):
        label, covariance = f"{parent.name}.pC", layout.read_covariance(parent)
        nonzero = np.flatnonzero(covariance.any(axis=0) | covariance.any(axis=1))
        block = covariance[np.ix_(nonzero, nonzero)]
        tolerance = 1e-8 * np.abs(covariance).max()
        if not (
            len(block)
            and np.allclose(block, block.T, atol=tolerance)
            and np.linalg.eigvalsh(block)[0] > -tolerance
        ):
            raise InputError(f"{label}: expected a symmetric, positive semi-definite covariance")
        stored_variance = np.diag(covariance).copy()
        if region_count > mode_count:
            # An estimated model's prior is already projected, which frees all of A.
            stored_variance[: region_count**2] = variance[: region_count**2]
        _check_switches(network, variance, stored_variance, label)
        expected, actual = (
            network.unpack_parameters(values).A.max() for values in (variance, stored_variance)
        )
        if "precision" in options and not np.isclose(expected, actual):
            raise InputError(
                f"DCM.options.precision contradicts {label} (maximum prior variance of A: "
                f"{expected:g} and {actual:g}): remove one of them"
            )
    elif fixed := np.array(network.regions)[
        np.diag(network.unpack_parameters(variance).A) == 0
    ].tolist():
        log.warning(
            "DCM.a has 0 on its diagonal, which fixes the self-connection of %s; SPM12 estimates "
            "it regardless, so set it to 1 to agree with SPM12",
            ", ".join(fixed),
        )
    if region_count > mode_count:
        log.info("DCM.options.maxnodes confines A to %d principal modes", mode_count)
        covariance = _project_onto_modes(covariance, adjusted_series, mode_count)
    free = np.flatnonzero(np.diag(covariance) > 0)
    return replace(
        network, prior_mean=mean, prior_covariance=covariance[np.ix_(free, free)], free_indices=free
    )


def _read_log_precision(parent: MatlabStruct, name: str, shape: tuple[int, ...]) -> Floats:
    values = parent.get_array(name, shape, broadcast=True)
    if np.abs(values).max() >= _MAX_LOG_PRECISION:
        raise InputError(
            f"{parent.name}.{name}: expected a log precision within ±{_MAX_LOG_PRECISION}, found "
            f"{values.tolist()}"
        )
    return values


def _read_noise_variance(parent: MatlabStruct, region_count: int) -> Floats:
    if parent.get_array("hC").ndim < 2:
        covariance = np.diag(parent.get_array("hC", (region_count,), broadcast=True))
    else:
        covariance = parent.get_array("hC", (region_count, region_count))
    variance = np.diag(covariance)
    if not (np.all(variance > 0) and np.array_equal(covariance, np.diag(variance))):
        raise InputError(
            f"{parent.name}.hC: expected variances above 0, without covariances; found "
            f"{covariance.tolist()}"
        )
    return variance


def read_noise_prior(dcm: MatlabStruct, region_count: int, hidden: Sequence[int]) -> NoisePrior:
    """Return the prior on the regions' log precisions. `hidden` holds zero-based indices."""
    is_hidden = np.isin(np.arange(region_count), hidden)
    parents = dcm.get_struct("options"), dcm.get_struct("M")
    means = {
        f"{parent.name}.hE": _read_log_precision(parent, "hE", (region_count,))
        for parent in parents
        if "hE" in parent
    }
    variances = {
        f"{parent.name}.hC": _read_noise_variance(parent, region_count)
        for parent in parents
        if "hC" in parent
    }
    return NoisePrior(
        np.where(is_hidden, _HIDDEN_NOISE.mean, select_value(means, SPM_NOISE.mean, ~is_hidden)),
        np.where(
            is_hidden,
            _HIDDEN_NOISE.variance,
            select_value(variances, SPM_NOISE.variance, ~is_hidden),
        ),
    )


def select_value(candidates: dict[str, Floats], default: Any, where: Any = ...) -> Any:
    """Return a field, or else its copy in DCM.M, which SPM rebuilds at each estimation.

    The two are compared at the index `where`.
    """
    if len(candidates) > 1:
        (name, value), (copy_name, copy) = candidates.items()
        if not np.allclose(value[where], copy[where], atol=0):
            log.warning("%s differs from %s, and takes precedence, as in SPM", name, copy_name)
    return next(iter(candidates.values()), default)
