"""Read and check the runs, mask, settings and design of `run_ica`."""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bayesimg.analyses.ica.components import Settings
from bayesimg.analyses.ica.joint import add_constant_regressor
from bayesimg.analyses.ica.reduction import check_volume_count
from bayesimg.analyses.masking import estimate_brain_mask
from bayesimg.analyses.missing_volumes import screen_run
from bayesimg.arrays import Floats, Mask
from bayesimg.errors import InputError
from bayesimg.geometry.domain import Domain
from bayesimg.geometry.voxels import find_valid_voxels
from bayesimg.io.designs import read_contrasts, read_design
from bayesimg.io.images import Image, find_images, open_image
from bayesimg.io.text import read_path_list
from bayesimg.io.timing import read_timing
from bayesimg.logs import get_logger
from bayesimg.stats.design import Contrasts
from bayesimg.workflows.arguments import ImageSource
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.ica.arguments import IcaArguments

log = get_logger(__name__)

_DEFAULT_BACKGROUND_FRACTION = 0.01
_MAX_EXACT_PCA_VOLUMES = 20_000


def split_paths(text: str) -> list[str]:
    """Split `text` at commas, unless it is the path of one file."""
    # A long list exceeds the file system's limit on the length of a name.
    with contextlib.suppress(OSError):
        if find_images(text) or Path(text).is_file():
            return [text]
    return [path.strip() for path in text.strip(",").split(",")]


def _expand_source(source: ImageSource) -> Sequence[ImageSource]:
    if not isinstance(source, str):
        return [source]
    paths = split_paths(source)
    if paths == [source] and not find_images(source) and Path(source).is_file():
        return read_path_list(source, "`data`")
    return paths


def open_runs(sources: Sequence[ImageSource]) -> list[Image]:
    """Open the runs in images, text lists and comma-separated lists. They must share a grid."""
    first, *others = (item for source in sources for item in _expand_source(source))
    images = [open_image(first, "`data`")]
    images += [open_image(source, "`data`", images[0]) for source in others]
    for path, count in Counter(image.path.resolve() for image in images if image.path).items():
        if count > 1:
            log.warning(
                "`data` names %s %d times, so its noise counts as shared signal", path.name, count
            )
    return images


def _describe_data(arguments: IcaArguments, label: str) -> str:
    return f"{label} less `dummy={arguments.dummy}`" if arguments.dummy else label


class RunReader:
    """Reads and screens runs, and rejects one that is a copy of another."""

    def __init__(self, arguments: IcaArguments, images: Sequence[Image], voxels: Domain) -> None:
        self._arguments, self._images, self._voxels = arguments, images, voxels
        self._index_by_digest: dict[bytes, int] = {}
        self._checked_indices: set[int] = set()

    def _reject_duplicate_run(self, index: int, series: Floats) -> None:
        self._checked_indices.add(index)
        first_index = self._index_by_digest.setdefault(hashlib.sha256(series.data).digest(), index)
        image, first = self._images[index], self._images[first_index]
        # `open_runs` has warned of a file that is named twice, and an empty run is excluded later.
        is_same_file = image.path and first.path and image.path.resolve() == first.path.resolve()
        if first_index != index and not is_same_file and find_valid_voxels(series).any():
            raise InputError(
                f"run {index + 1}, {image.label}, has the same data as run {first_index + 1}, "
                f"{first.label}, and would count as a second run"
            )

    def read_series(self, index: int, design: Floats | None = None) -> Floats:
        """Return a run without its dummy volumes, as [volume, voxel]."""
        image = self._images[index]
        series = image.read_series(self._voxels)[self._arguments.dummy :]
        if len(self._images) > 1 and index not in self._checked_indices:
            self._reject_duplicate_run(index, series)
        screen_run(series, _describe_data(self._arguments, image.label), design)
        return series


def _estimate_mask(arguments: IcaArguments, image: Image) -> tuple[Mask, str]:
    mean = np.nan_to_num(image.read_mean(), posinf=0, neginf=0)
    if np.sum(mean > 0) <= 3 * np.sum(mean < 0):
        raise InputError(
            f"{image.label}: cannot estimate a mask, since the mean image is not mostly positive, "
            "as in demeaned data: pass `mask` or `nomask`"
        )
    if not arguments.nobet:
        return estimate_brain_mask(mean, image.grid.spacing), "the brain in the mean image"
    level = arguments.bgthreshold
    if level is None:
        # An image without background needs no threshold.
        level = 0.0 if 2 * mean.min() > mean.max() else _DEFAULT_BACKGROUND_FRACTION
    threshold = mean.min() + np.ptp(mean) * (level if level < 1 else level / 100)
    return mean >= threshold, f"a mean of {threshold:.4g} or more"


def select_voxels(arguments: IcaArguments, run: RunContext, image: Image) -> Domain:
    """Return the voxels of `mask`, or else of a mask that is estimated from `image`."""
    if arguments.mask is not None:
        mask = open_image(arguments.mask, "`mask`", image, replaceable=True).read_mask()
        source = "`mask`"
    elif arguments.nomask:
        mask, source = np.ones(image.grid.shape, bool), "`nomask`"
    elif image.grid.brain_models:
        mask, source = np.ones(image.grid.shape, bool), "all grayordinates"
    else:
        mask, source = _estimate_mask(arguments, image)
    if arguments.remendslices:
        mask = mask.copy()
        mask[..., [0, -1]] = False
        if not mask.any():
            raise InputError(
                "`remendslices`: the mask is empty after removing the first and last slices"
            )
    run.record_constant("voxels in the mask", int(mask.sum()), source)
    return image.grid.create_domain(mask)


def resolve_tr(arguments: IcaArguments, run: RunContext, image: Image) -> float | None:
    """Return the repetition time, if it is known. It only scales the report's axes."""
    try:
        timing = read_timing(image, arguments.tr or None, slice_time_ref=0)
    except InputError as error:
        if arguments.tr:
            raise
        log.info("time is measured in volumes, since %s", error)
        return None
    return run.record_constant("TR", timing.tr, timing.tr_source)


def _read_initial_values(
    arguments: IcaArguments, reference: Image, volume_count: int
) -> tuple[Floats | None, Floats | None]:
    """Return `init_ica` as (maps, None) if it is an image, or else as (None, time courses)."""
    if (source := arguments.init_ica) is None:
        return None, None
    if not isinstance(source, str) or find_images(source):
        maps = open_image(source, "`init_ica`", reference)
        return maps.read_array().reshape(*maps.grid.shape, -1), None
    matrix = read_design(source, "`init_ica`", volume_count, _describe_data(arguments, "`data`"))
    if not (np.isfinite(matrix).all() and np.ptp(matrix, axis=0).all()):
        raise InputError(
            f"`init_ica`: {source}: expected finite, non-constant columns, found a constant or "
            "non-finite column"
        )
    return None, matrix


def build_settings(arguments: IcaArguments, images: Sequence[Image]) -> Settings:
    """Check the arguments against the runs' lengths, and return the decomposition's settings."""
    lengths = [max(image.volume_count - arguments.dummy, 0) for image in images]
    volume_count, order, is_group = sum(lengths), arguments.dim, len(images) > 1
    maps, time_courses = _read_initial_values(arguments, images[0], volume_count)
    if maps is not None and order <= 0:
        order = maps.shape[-1]
    for image, length in zip(images, lengths, strict=True):
        check_volume_count(length, 0 if is_group else order, _describe_data(arguments, image.label))
    if order >= (rank := volume_count - len(images)):
        raise InputError(
            f"`dim`: expected under {rank} components for {volume_count} volumes, found {order}"
        )
    if arguments.migpn and is_group and arguments.migpn <= order:
        raise InputError(f"`migpn`: expected more than `dim`, {order}; found {arguments.migpn}")
    if arguments.disablemigp and volume_count > _MAX_EXACT_PCA_VOLUMES:
        raise InputError(
            f"`disablemigp`: expected up to {_MAX_EXACT_PCA_VOLUMES} volumes in total, found "
            f"{volume_count}"
        )
    return Settings(
        components=order,
        criterion=arguments.dimest,
        normalise=not arguments.vn,
        contrast=arguments.nl,
        tolerance=arguments.epsilon,
        max_iterations=arguments.maxit,
        restarts=arguments.stability,
        migp_size=volume_count if arguments.disablemigp else arguments.migpn or 0,
        task_correlation=arguments.task_correlation,
        seed=arguments.seed,
        initial_maps=maps,
        initial_time_courses=time_courses,
    )


def read_task_model(
    arguments: IcaArguments, images: Sequence[Image]
) -> tuple[Floats, Floats, Contrasts]:
    """Return the design with a constant, the contrast weights for it, and the contrasts."""
    if len(images) > 1:
        raise InputError(f"`design` takes one run, but `data` names {len(images)}")
    path, label = str(arguments.design), _describe_data(arguments, images[0].label)
    design = read_design(path, "`design`", images[0].volume_count - arguments.dummy, label)
    contrasts = Contrasts.from_weights(np.eye(design.shape[1]))
    if arguments.con:
        contrasts = read_contrasts(arguments.con, "`con`")
    design, weights = add_constant_regressor(design, contrasts, f"`design` ({path})")
    check_volume_count(len(design), arguments.dim, label, design.shape[1])
    return design, weights, contrasts
