"""The outputs of `run_track`, under probtrackx2's names."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesimg.analyses.track.job import TrackingJob
from bayesimg.analyses.track.pipeline import Tracts
from bayesimg.analyses.track.spaces import build_image, get_stored_points
from bayesimg.arrays import Integers
from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.io.images import Image, strip_image_extension
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.surface_masks import SurfaceFile
from bayesimg.io.tracts import write_columns, write_sparse_matrix, write_streamlines
from bayesimg.workflows.track.arguments import TrackArguments
from bayesimg.workflows.track.connectome import list_connectome_files
from bayesimg.workflows.track.profiles import PROFILE_FILES

CLASSIFICATION_NAME = "biggest_target"
_LOOKUP_NAME = "lookup_tractspace_fdt_matrix2"
# By matrix: the argument that requests its file, and the file's name.
_MATRIX_FILES = {
    "targets": ("s2tastext", "matrix_seeds_to_all_targets{}"),
    "network": ("network", "fdt_network_matrix{}"),
    **{f"matrix{n}": (f"omatrix{n}", f"fdt_matrix{n}{{}}.dot") for n in (1, 2, 3)},
}
# By argument: the files that list a matrix's rows or columns, and the masks that define them.
_COORDINATE_FILES = {
    "omatrix1": {"coords_for_fdt_matrix1": "seed"},
    "omatrix2": {"coords_for_fdt_matrix2": "seed", "tract_space_coords_for_fdt_matrix2": "target2"},
    "omatrix3": {"coords_for_fdt_matrix3": "target3"},
    "lrtarget3": {"tract_space_coords_for_fdt_matrix3": "lrtarget3"},
}


def _get_stem(path: Path) -> str:
    return strip_image_extension(path.name).removesuffix(".gii").removesuffix(".surf")


def _write_dense_matrix(path: Path, matrix: Any) -> None:
    write_columns(path, list(matrix.toarray().T))


def _build_coordinate_columns(space: Grid, voxel_sets: list[Integers]) -> list[Integers]:
    """Return the columns x, y, z, the mask's index, and the voxel's position in it from 1."""
    mask_indices = np.repeat(np.arange(len(voxel_sets)), [len(voxels) for voxels in voxel_sets])
    positions = np.concatenate([np.arange(1, len(voxels) + 1) for voxels in voxel_sets])
    return [*get_stored_points(space, np.concatenate(voxel_sets)).T, mask_indices, positions]


class TrackOutputs:
    """Names a run's maps and files, and adds them to `collection`."""

    def __init__(
        self,
        arguments: TrackArguments,
        collection: OutputCollection,
        grid: Grid,
        seeds: list[Image | SurfaceFile],
        targets: list[Image | SurfaceFile],
        target2: Image | None,
    ) -> None:
        self.arguments, self.status_name = arguments, f"{collection.prefix}status"
        self._collection, self._grid, self._target2 = collection, grid, target2
        self._seed_mask_count = len(seeds)
        self._surfaces = {k: seed for k, seed in enumerate(seeds) if isinstance(seed, SurfaceFile)}
        self._suffixes = ("", "_lengths") if arguments.ompl else ("",)
        self.target_names = names = [
            _get_stem(image.path) if image.path else f"target{number}"
            for number, image in enumerate(targets, 1)
        ]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise InputError(
                f"`targetmasks`: two masks are named {duplicates[0]}, and would share the output "
                f"seeds_to_{duplicates[0]}: rename one"
            )

    def _list_matrix_files(self) -> Iterator[tuple[str, str, str]]:
        for matrix_name, (argument_name, pattern) in _MATRIX_FILES.items():
            for suffix in self._suffixes * self.arguments.is_set(argument_name):
                yield pattern.format(suffix), matrix_name, suffix

    def _list_coordinate_files(self) -> dict[str, str]:
        requested = filter(self.arguments.is_set, _COORDINATE_FILES)
        return {name: kind for key in requested for name, kind in _COORDINATE_FILES[key].items()}

    def _list_target_maps(self) -> Iterator[tuple[str, int, int | None]]:
        """Yield each map's name, target index and seed mask index, which is None for all seeds."""
        for target, name in enumerate(self.target_names):
            yield f"seeds_to_{name}", target, None
            for seed_mask in range(self._seed_mask_count) if self._seed_mask_count > 1 else ():
                yield f"seeds_{seed_mask}_to_{name}", target, seed_mask

    def _list_vertex_maps(self) -> dict[int, tuple[str, str]]:
        """Return the names of each surface seed's counts and classification, by its index."""
        return {
            index: (f"surface_{index}_to_targets", f"surface_{index}_{CLASSIFICATION_NAME}")
            for index in (self._surfaces if self.target_names else ())
        }

    def check_names(self, density_names: list[str]) -> None:
        """Reject, before any work, an output name that could not be written."""
        maps = [*density_names, *(name for name, *_ in self._list_target_maps())]
        images = [name + suffix for name in maps for suffix in self._suffixes]
        images += [self.status_name, *[CLASSIFICATION_NAME] * bool(self.target_names)]
        images += [name for names in self._list_vertex_maps().values() for name in names]
        images += [_LOOKUP_NAME] * bool(self._target2)
        files = [name for name, *_ in self._list_matrix_files()]
        files += [*self._list_coordinate_files(), *self.arguments.streamlines]
        files += ["waytotal", "probtrackx.log", f"{self._collection.prefix}logfile"]
        prefix = self._collection.prefix
        files += list_connectome_files(prefix) * self.arguments.is_set("parcellation")
        files += [prefix + name for name in PROFILE_FILES if self.arguments.sample]
        for names in (images, files):
            if len(set(names)) < len(names):
                raise InputError(
                    "expected unique output file names, found the duplicate "
                    f"{max(names, key=names.count)}"
                )
        self._collection.check_names(images, files)

    def add_density_maps(self, name: str, result: Tracts) -> None:
        """Add the streamline density and mean length maps, holding only the visited voxels."""
        visited = np.nonzero(result.paths)
        counts, distances = result.paths[visited].astype(np.int64), result.distances[visited]
        maps = {"": distances if self.arguments.pd else counts, "_lengths": distances / counts}

        def generate_volume(values: NDArray[Any]) -> Iterator[NDArray[Any]]:
            volume = np.zeros(self._grid.shape, values.dtype, order="F")
            volume[visited] = values
            yield volume

        for suffix in self._suffixes:
            generate = partial(generate_volume, maps[suffix])
            self._collection.add_volumes(name + suffix, generate, 1, self._grid)

    def _compute_matrix(self, result: Tracts, matrix_name: str, suffix: str) -> Any:
        counts = result.counts[matrix_name]
        if suffix:
            return result.summed_lengths[matrix_name].multiply(counts.astype(float).power(-1))
        return result.summed_lengths[matrix_name] if self.arguments.pd else counts

    def _add_target_maps(self, seed_mask_indices: Integers, result: Tracts) -> None:
        def generate_volume(
            numerators: Any, counts: Any, target: int, seed_mask: int | None
        ) -> Iterator[NDArray[Any]]:
            selected = True if seed_mask is None else seed_mask_indices == seed_mask

            def scatter_column(matrix: Any) -> NDArray[Any]:
                return result.scatter_to_seeds(matrix[:, [target]].toarray()[:, 0] * selected)

            volume = scatter_column(numerators)
            yield volume if counts is None else volume / np.maximum(scatter_column(counts), 1)

        for suffix in self._suffixes:
            sums = result.summed_lengths if suffix or self.arguments.pd else result.counts
            matrices = sums["targets"].tocsc(), result.counts["targets"].tocsc() if suffix else None
            for name, target, seed_mask in self._list_target_maps():
                generate = partial(generate_volume, *matrices, target, seed_mask)
                self._collection.add_volumes(name + suffix, generate, 1, self._grid)
        classification = result.classify_seeds(weighted=self.arguments.pd)
        self._collection.add_image(CLASSIFICATION_NAME, classification, self._grid)

    def _add_vertex_maps(self, seed_mask_indices: Integers, result: Tracts) -> None:
        matrix = self._compute_matrix(result, "targets", "")
        for index, names in self._list_vertex_maps().items():
            surface = self._surfaces[index]
            values = np.zeros((len(surface.mask.vertices), matrix.shape[1]), np.float32)
            values[surface.mask.is_selected] = matrix[seed_mask_indices == index].toarray()
            classification = (values.argmax(axis=1) + 1) * values.any(axis=1)
            for name, array in zip(names, (values, classification), strict=True):
                self._collection.add_image(name, array, surface.grid)

    def add_connectivity(self, job: TrackingJob, result: Tracts) -> None:
        """Add the status map, the target maps, the matrices and the streamlines."""
        collection = self._collection
        is_seed = result.scatter_to_seeds(np.ones(len(result.seeds))) > 0
        collection.add_image(self.status_name, (result.paths > 0) | is_seed, self._grid)
        if self.target_names:
            self._add_target_maps(job.seed_mask_indices, result)
            self._add_vertex_maps(job.seed_mask_indices, result)
        for name, matrix_name, suffix in self._list_matrix_files():
            write = write_sparse_matrix if name.endswith(".dot") else _write_dense_matrix
            matrix = self._compute_matrix(result, matrix_name, suffix)
            collection.add_file(name, partial(write, matrix=matrix))
        for name, kind in self._list_coordinate_files().items():
            if kind == "target2":
                columns = _build_coordinate_columns(job.space2, job.voxel_sets[kind])[:3]
            else:
                columns = _build_coordinate_columns(job.space, job.voxel_sets[kind])
            collection.add_file(name, partial(write_columns, columns=columns))
        if self._target2:
            lookup, voxels = np.zeros(job.space2.size, np.int32), job.voxel_sets["target2"][0]
            lookup[voxels] = np.arange(1, len(voxels) + 1)
            collection.add_image(_LOOKUP_NAME, build_image(job.space2, lookup), self._target2.grid)
        for name in self.arguments.streamlines:
            collection.add_file(
                name, lambda path: write_streamlines(path, result.streamlines, result.space)
            )
