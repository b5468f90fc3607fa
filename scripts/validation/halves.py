"""Split a user's own scan in two, and compare the halves' results with their stated uncertainty."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import nibabel as nib
import numpy as np

import bayesimg
from bayesimg.analyses.gradient_tables.gradients import Gradients
from bayesimg.io.images import open_image
from bayesimg.io.text import read_matrix
from validation.scores import Row

# In s/mm²: b-values that round to the same multiple form a shell.
SHELL_WIDTH = 200
# The fractions from which a fibre is compared, and from which it can be the other half's match.
MIN_FRACTIONS = {"first": 0.2, "second": 0.1}
MIN_CANDIDATE_FRACTION = 0.05


def select_volumes(path: str, indices: np.ndarray) -> nib.Nifti1Image:
    """Return the volumes `indices` of an image."""
    image = open_image(path, "the series")
    return nib.Nifti1Image(image.read_array()[..., indices], None, image.grid.header, dtype="f4")


def compare_asl_halves(
    series: str, cycle_length: int, skipped_count: int, flags: Sequence[str]
) -> Iterator[Row]:
    """Fit the odd and the even cycles of `cycle_length` volumes, after `skipped_count` volumes."""
    volume_count = open_image(series, "the series").volume_count - skipped_count
    if volume_count % cycle_length or volume_count < 2 * cycle_length:
        sys.exit(f"expected two or more cycles of {cycle_length} volumes, found {volume_count}")
    cycles = skipped_count + np.arange(volume_count).reshape(-1, cycle_length)
    with tempfile.TemporaryDirectory() as scratch:
        for half in (0, 1):
            nib.save(select_volumes(series, cycles[half::2].ravel()), f"{scratch}/{half}.nii")
            argv = ["asl", f"-i{scratch}/{half}.nii", f"-o{scratch}/out{half}", *flags]
            if subprocess.call([sys.executable, "-m", "bayesimg.cli", *argv], stdout=sys.stderr):
                sys.exit(1)

        def read_maps(name: str) -> np.ndarray:
            paths = (Path(scratch, f"out{half}", "native_space", name) for half in (0, 1))
            return np.array([open_image(path, name).read_volume() for path in paths])

        for name in ("perfusion", "arrival"):
            if name == "arrival" and not any(Path(scratch).glob("out0/*/arrival_var.*")):
                continue
            means, variances = read_maps(name), read_maps(f"{name}_var")
            is_within = np.abs(means[0] - means[1]) <= 1.96 * np.sqrt(variances.sum(axis=0))
            yield Row(name, "split halves", is_within[variances.all(axis=0)].mean())


def compare_fibre_halves(data: str, bvals: str, bvecs: str, mask: str) -> Iterator[Row]:
    """Fit alternate volumes of each shell, and compare each half's fibres with the other's."""
    table = Gradients.of(read_matrix(bvals, "bvals"), read_matrix(bvecs, "bvecs"))
    order = np.argsort(np.round(table.values / SHELL_WIDTH), kind="stable")
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        paths = {"bvals": f"{scratch}/bvals", "bvecs": f"{scratch}/bvecs"}
        for indices in (np.sort(order[0::2]), np.sort(order[1::2])):
            np.savetxt(paths["bvals"], table.values[None, indices])
            np.savetxt(paths["bvecs"], table.vectors[indices].T)
            settings = {"nfibres": 3, "model": 2, "njumps": 1250, "sampleevery": 25, **paths}
            results.append(
                bayesimg.run_fibres(select_volumes(data, indices), mask=mask, **settings)
            )
    is_fitted = np.all([result.maps["noise_sd"].get_fdata() > 0 for result in results], axis=0)

    def read_maps(pattern: str, numbers: Sequence[int] = (1, 2, 3)) -> np.ndarray:
        """Return the maps that `pattern` names, as [half, fibre, voxel, ...]."""
        images = [[result.maps[pattern.format(k)] for k in numbers] for result in results]
        return np.array([[image.get_fdata()[is_fitted] for image in half] for half in images])

    fractions, axes, cones = map(read_maps, ("mean_f{}samples", "dyads{}", "cone{}"))
    # An absent fibre has an arbitrary axis and a wide cone, which would match anything.
    is_candidate = (fractions > MIN_CANDIDATE_FRACTION) | (np.arange(3) == 0)[:, None]
    for fibre, (name, min_fraction) in enumerate(MIN_FRACTIONS.items()):
        cosines = np.abs(np.sum(axes[:, [fibre]] * axes[::-1], axis=-1))
        nearest = np.where(is_candidate[::-1], cosines, -1).argmax(axis=1, keepdims=True)
        cosines, other_cones = (
            np.take_along_axis(values, nearest, 1)[:, 0] for values in (cosines, cones[::-1])
        )
        angles = np.degrees(np.arccos(np.minimum(cosines, 1)))
        is_within = angles <= np.hypot(cones[:, fibre], other_cones)
        if (is_selected := fractions[:, fibre] > min_fraction).any():
            subject = f"{name} fibre, of fraction over {min_fraction}"
            yield Row(subject, "split halves", is_within[is_selected].mean())
    totals = read_maps("f{}samples").sum(axis=1)
    for name, draws in (("sum of fractions", totals), ("d", read_maps("dsamples", [1])[:, 0])):
        means, variances = draws.mean(axis=-1), draws.var(axis=-1, ddof=1)
        is_within = np.abs(means[0] - means[1]) <= 1.96 * np.sqrt(variances.sum(axis=0))
        yield Row(name, "split halves", is_within.mean())
