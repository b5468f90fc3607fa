"""Open the packaged ICBM152 2009 symmetric template, which is not FSL's MNI152."""

from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine

from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.io.images import Image, open_image, strip_image_extension
from bayesimg.io.share import get_share_directory

# NIfTI's codes for Talairach, MNI and other template coordinates.
_TEMPLATE_CODES = (3, 4, 5)
# The right, posterior and inferior corner of the usual boxes of SPM (two), FSL and ICBM152 2009.
_STANDARD_CORNERS = (78, -112, -50), (78, -112, -70), (90, -126, -72), (96, -132, -78)


def get_template_path(name: str) -> Path:
    """Return the path of a template image.

    Parameters
    ----------
    name
        `T1_head`, `T1_brain` or `brain_mask` followed by `_1mm` or `_2mm`; a tissue prior,
        `csf_2mm`, `gm_2mm` or `wm_2mm`; or the atlas, `cerebra_1mm`.
    """
    directory = get_share_directory() / "template"
    paths = {strip_image_extension(path.name): path for path in directory.glob("*.nii.gz")}
    if name not in paths:
        raise InputError(
            f"template image in {directory}: expected one of {', '.join(sorted(paths))}; "
            f"found {name}"
        )
    return paths[name]


def open_template(name: str) -> Image:
    """Open the template image `name`, as listed for `get_template_path`."""
    return open_image(get_template_path(name), "the template")


def has_standard_box(grid: Grid) -> bool:
    """Return whether `grid` has the axes and a corner of a usual bounding box in MNI space."""
    steps = np.abs(grid.affine[:3, :3])
    spacing = steps.max(axis=1)
    ends = apply_affine(grid.affine, [[0, 0, 0], np.array(grid.shape) - 1])
    errors = np.abs(np.array([ends[:, 0].max(), *ends[:, 1:].min(axis=0)]) - _STANDARD_CORNERS)
    is_aligned = np.allclose(steps.sum(axis=1), spacing, atol=1e-4)
    return is_aligned and bool(np.all(errors <= spacing / 2, axis=1).any())


def is_in_template_space(grid: Grid) -> bool:
    """Return whether the header's code says so, or the box does: SPM and ANTs set no such code."""
    code = int(grid.header["sform_code"] or grid.header["qform_code"])
    return code in _TEMPLATE_CODES or (code > 0 and has_standard_box(grid))
