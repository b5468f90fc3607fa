"""A gradient table, normalised and validated."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.logs import get_logger

log = get_logger(__name__)

# Up to this b-value, in s/mm², a volume counts as unweighted.
MAX_UNWEIGHTED_B_VALUE = 50.0
MAX_B_VALUE = 2e5


@dataclass(frozen=True, eq=False)
class Gradients:
    """b-values in s/mm², and unit vectors [volume, axis]. Both are 0 for unweighted volumes."""

    values: Floats
    vectors: Floats

    @classmethod
    def of(
        cls, bvals: ArrayLike, bvecs: ArrayLike, labels: tuple[str, str] = ("bvals", "bvecs")
    ) -> Gradients:
        """Validate and normalise a gradient table.

        Parameters
        ----------
        bvals : array [volume]
            A row or column of b-values in s/mm². Those up to 50 count as unweighted.
        bvecs : array [3, volume] or [volume, 3]
            Gradient directions, of any norm.
        labels
            The names of the two in error messages.
        """
        values, vectors = (
            np.atleast_2d(np.asarray(table, dtype=float)) for table in (bvals, bvecs)
        )
        shapes = ["x".join(map(str, table.shape)) for table in (values, vectors)]
        if min(values.shape) > 1 or 3 not in vectors.shape:
            hint = "; the two appear to be swapped" * (
                3 in values.shape and min(vectors.shape) == 1
            )
            raise InputError(
                f"expected one row or column in {labels[0]} and three in {labels[1]}, found "
                f"{shapes[0]} and {shapes[1]}{hint}"
            )
        values, vectors = values.ravel(), vectors.T if len(vectors) == 3 else vectors
        if len(values) != len(vectors):
            raise InputError(
                f"{labels[0]} lists {len(values)} values, but {labels[1]} has {len(vectors)} "
                "vectors"
            )
        if not np.all((values >= 0) & (values <= MAX_B_VALUE)):
            invalid_value = values[~((values >= 0) & (values <= MAX_B_VALUE))][0]
            raise InputError(
                f"{labels[0]}: expected b-values in s/mm², from 0 to {MAX_B_VALUE:g}; found "
                f"{invalid_value:g}"
            )
        is_weighted, norms = values > MAX_UNWEIGHTED_B_VALUE, np.linalg.norm(vectors, axis=1)
        if not is_weighted.any():
            raise InputError(
                f"{labels[0]} has no diffusion-weighted volume: expected b-values above "
                f"{MAX_UNWEIGHTED_B_VALUE:g} s/mm², found at most {values.max():g}"
            )
        if len(undirected := np.flatnonzero(is_weighted & ~((norms > 0) & np.isfinite(norms)))):
            raise InputError(
                f"{labels[1]}: volume {undirected[0]} (counting from 0) has b = "
                f"{values[undirected[0]]:g} but no direction; a derived image, such as a trace, "
                "must be removed first"
            )
        if (
            norms[is_weighted].min() < 0.9 * norms[is_weighted].max()
            and np.ptp(values[is_weighted]) < 0.05 * values.max()
        ):
            log.warning(
                "the vectors in %s differ in length while b does not: if their length encodes b, "
                "%s is wrong",
                labels[1],
                labels[0],
            )
        unit_vectors = np.divide(
            vectors, norms[:, None], out=np.zeros_like(vectors), where=is_weighted[:, None]
        )
        table = cls(values * is_weighted, unit_vectors)
        if np.linalg.matrix_rank(table.build_tensor_design()[:, 1:], rtol=1e-3) < 6:
            raise InputError(
                f"{labels[1]}: expected six or more directions that do not lie in a plane or cone, "
                f"found a rank-deficient tensor design from {is_weighted.sum()} diffusion-weighted "
                "volume(s)"
            )
        if np.ptp(table.values) < 0.2 * values.max():
            raise InputError(
                f"{labels[0]} has one shell and no unweighted volume, so S0 and diffusivity "
                "are not identifiable"
            )
        return table

    @property
    def scaled_vectors(self) -> Floats:
        """Each direction times the square root of its b-value."""
        return np.sqrt(self.values)[:, None] * self.vectors

    def build_tensor_design(self) -> Floats:
        """Return the design matrix from log S0 and a tensor's upper triangle to log signal."""
        i, j = np.triu_indices(3)
        products = self.scaled_vectors[:, i] * self.scaled_vectors[:, j] * (1 + (i != j))
        return np.column_stack([np.ones(len(products)), -products])
