"""The files of tractography: fibre samples, lists of masks, matrices, streamlines."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from bayesimg.analyses.track.field import FibreField
from bayesimg.arrays import Floats, Integers
from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.voxels import Voxels
from bayesimg.io.images import Image, find_images, is_other_file, open_image
from bayesimg.io.text import read_matrix, read_numbered_lines

STREAMLINE_FORMATS = (".tck", ".trk")
_SURFACE_SUFFIXES = (".gii", ".gii.gz", ".asc", ".vtk", ".label", ".surf", ".white", ".pial")
_ROWS_PER_CHUNK = 2**16


def open_fibre_samples(prefix: str, label: str, mask: Image | None) -> list[list[Image]]:
    """Open theta, phi and the fraction of each fibre, and reject missing or short images."""
    if Path(prefix).is_dir():
        prefix = (
            str(Path(prefix, "merged"))
            if find_images(f"{prefix}/merged_th1samples")
            else f"{prefix}/"
        )
    stem = prefix if prefix.endswith("/") else f"{prefix}_"
    names = [
        [f"{stem}{kind}{number}samples" for kind in ("th", "ph", "f")] for number in range(1, 10)
    ]
    fibre_count = max(
        (number for number, row in enumerate(names, 1) if any(map(find_images, row))), default=1
    )
    if missing := [name for row in names[:fibre_count] for name in row if not find_images(name)]:
        raise InputError(f"{label}: the samples are incomplete: there is no {', '.join(missing)}")
    reference = mask or open_image(names[0][0], label, None)
    fibres = [[open_image(name, label, reference) for name in row] for row in names[:fibre_count]]
    for image in itertools.chain(*fibres):
        if image.volume_count != fibres[0][0].volume_count:
            raise InputError(
                f"the samples are incomplete: {image.label} has {image.volume_count} volumes, but "
                f"{fibres[0][0].path} has {fibres[0][0].volume_count}"
            )
    return fibres


def read_fibre_field(
    fibres: list[list[Image]], mask: Image | None, threshold: float = 0.01
) -> FibreField:
    """Read and pack the samples, a fibre at a time. `mask` defaults to the voxels with samples."""
    voxels = Voxels(mask.read_mask() if mask else np.any(fibres[0][2].read_array() > 0, axis=3))
    series = ([image.read_series(voxels) for image in fibre] for fibre in fibres)
    return FibreField.from_series(series, len(fibres), voxels, fibres[0][0].grid, threshold)


def reject_surface(source: object, label: str) -> None:
    """Raise `InputError` if `source` is the path of a surface."""
    if isinstance(source, str) and source.lower().endswith(_SURFACE_SUFFIXES):
        raise InputError(f"{label}: {source} is a surface, but only a volume is supported here")


def is_gifti_path(source: object) -> bool:
    """Return whether `source` is the path of a GIFTI file."""
    return isinstance(source, str) and source.lower().endswith(".gii")


def resolve_mask_paths(name: str, label: str, *, allow_gifti: bool = False) -> list[str]:
    """Return an image's name, or the names in a text file.

    Relative names are resolved against the working directory, and then the list's directory.
    """

    def is_allowed_surface(path: str) -> bool:
        return allow_gifti and is_gifti_path(path)

    if is_allowed_surface(name):
        return [name]
    reject_surface(name, label)
    if not is_other_file(name):
        return [name]

    def exists(path: str) -> bool:
        return Path(path).is_file() if is_gifti_path(path) else bool(find_images(path))

    def find_mask_path(token: str) -> str | None:
        token = token.strip(",;\t \"'")
        candidates = token, str(Path(name).parent / token)
        return next(
            (candidate for candidate in candidates if len(token) < 255 and exists(candidate)),
            None,
        )

    names = []
    for number, line in read_numbered_lines(name, label):
        for token in [line] if find_mask_path(line) else re.findall(r'"[^"]+"|[^\s,;"]+', line):
            if not is_allowed_surface(entry := token.strip('"')):
                reject_surface(entry, label)
            if not (path := find_mask_path(token)):
                hint = "; coordinates need `simple`" * bool(re.fullmatch(r"[\d\s.,;]+", line))
                raise InputError(
                    f"{label}: {name}, line {number}: the image {token[:200]} was not found{hint}"
                )
            names.append(path)
    if not names:
        raise InputError(f"{label}: {name} lists no image")
    return names


def read_voxel_indices(path: str, label: str) -> Integers:
    """Read the distinct voxel indices in a text file, as [voxel, xyz]."""
    table = read_matrix(path, label)
    if table.shape[1] != 3 and len(table) == 3:  # probtrackx2 also accepts a seed per column
        table = table.T
    if table.shape[1] != 3 or not np.all(np.abs(table - np.round(table)) < 1e-6):
        raise InputError(
            f"{label}: {path}: expected three integers in each row: voxel indices, not millimetres"
        )
    return np.array(list(dict.fromkeys(map(tuple, np.round(table).astype(int).tolist()))))


def write_columns(path: Path, columns: Sequence[Any], footer: str = "") -> None:
    """Write equally long columns of numbers as text, followed by `footer`."""
    line = "  ".join("%d" if column.dtype.kind in "iu" else "%.7g" for column in columns) + "\n"
    with path.open("w") as file:
        for start_row in range(0, len(columns[0]), _ROWS_PER_CHUNK):
            chunks = [
                column[start_row : start_row + _ROWS_PER_CHUNK].tolist() for column in columns
            ]
            values = tuple(itertools.chain.from_iterable(zip(*chunks, strict=True)))
            file.write(line * len(chunks[0]) % values)
        file.write(footer)


def write_sparse_matrix(path: Path, matrix: Any) -> None:
    """Write FSL's .dot: row, column and value from 1, column by column, and last the shape."""
    entries = matrix.tocsc().tocoo()
    shape = f"{matrix.shape[0]}  {matrix.shape[1]}  0\n"
    write_columns(path, [entries.row + 1, entries.col + 1, entries.data], shape)


def write_streamlines(path: Path, streamlines: Sequence[Floats], grid: Grid) -> None:
    """Write streamlines, given in world coordinates, as MRtrix's .tck or TrackVis's .trk."""
    formats: Any = nib.streamlines
    tractogram = formats.Tractogram(streamlines, affine_to_rasmm=np.eye(4))
    header = {
        formats.Field.VOXEL_TO_RASMM: grid.affine,
        formats.Field.VOXEL_SIZES: grid.fsl_spacing,
        formats.Field.DIMENSIONS: grid.shape,
        formats.Field.VOXEL_ORDER: "".join(nib.orientations.aff2axcodes(grid.affine)),
    }
    if path.suffix.lower() == ".trk":
        formats.TrkFile(tractogram, header).save(str(path))
    else:
        formats.TckFile(tractogram).save(str(path))
