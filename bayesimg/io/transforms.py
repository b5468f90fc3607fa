"""Read and write FSL's matrices and warp fields, and reject other suites' by name.

Other suites use other coordinate systems, so their files would parse but give a wrong result.
"""

from pathlib import Path

import nibabel as nib
import numpy as np

from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.geometry.transforms import Warp, validate_matrix
from bayesimg.io import sources
from bayesimg.io.coefficients import FNIRT_DEGREES, read_fnirt_coefficients
from bayesimg.io.images import (
    FSL_COEFFICIENT_INTENTS,
    VECTOR_INTENT,
    Image,
    find_images,
    is_other_file,
    open_image,
)
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.text import MAX_BYTES, read_matrix

_CONVERTER = "bayesimg-transform convert"
_ITK = "an ITK/ANTs transform, in LPS world coordinates", _CONVERTER
_HDF5 = "an HDF5 transform, as ITK/ANTs write in LPS coordinates", _CONVERTER
# Byte strings that identify a file, with its description and the tool that converts it.
_FOREIGN_SIGNATURES = {
    b"#Insight Transform File": _ITK,
    b"Transform_double_": _ITK,
    b"Transform_float_": _ITK,
    b"TransformBase_": _ITK,
    b"\x89HDF": _HDF5,
    b"nxforms": ("a FreeSurfer LTA transform", "lta_convert --outfsl"),
    b"MNI Transform File": ("an MNI .xfm transform, in world coordinates", "lta_convert --outfsl"),
    b"command_history": ("an MRtrix transform, in world coordinates", "wb_command -convert-affine"),
    b"3dAllineate": ("an AFNI transform, in LPS world coordinates", "nitransforms"),
}
# These files may exceed the size limit of text files, or be compressed.
_FOREIGN_SUFFIXES = {".h5": _HDF5, ".m3z": ("a FreeSurfer morph", "mri_warp_convert --outfsl")}
_DISPLACEMENT_INTENT, _FSL_DIRECTION_INTENT = 1006, 2003
_RELATIVE_FIELD_INTENT = 2006


def _identify_foreign_format(path: str) -> tuple[str, str] | None:
    if foreign_format := _FOREIGN_SUFFIXES.get(Path(path).suffix.lower()):
        return foreign_format
    try:
        content = sources.register_input(path).read_bytes(MAX_BYTES)
    except OSError:  # read_matrix reports it
        return None
    return next((value for key, value in _FOREIGN_SIGNATURES.items() if key in content), None)


def _read_fsl_text(path: str, label: str) -> Floats:
    if foreign_format := _identify_foreign_format(path):
        description, converter = foreign_format
        raise InputError(
            f"{label}: {path}: expected a transform in FSL's format, found {description}; convert "
            f"it, for example with {converter}"
        )
    return read_matrix(path, label)


def _validate_flirt_matrix(values: Floats, label: str) -> Floats:
    matrix = validate_matrix(values, label)
    if (determinant := np.linalg.det(matrix)) < 0:
        raise InputError(
            f"{label}: expected a matrix with a positive determinant, found {determinant:.3g}: it "
            "would mirror the image, and exchange left and right"
        )
    return matrix


def read_flirt_matrix(path: str, label: str) -> Floats:
    """Read a 4x4 matrix between the scaled-voxel coordinates of two images."""
    return _validate_flirt_matrix(_read_fsl_text(path, label), f"{label} ({path})")


def read_flirt_matrices(path: str, label: str) -> list[Floats]:
    """Read one matrix or several: stacked in a file, or as MAT_0000... in a directory."""
    if Path(path).is_dir():
        if not (paths := sorted(Path(path).glob("MAT_[0-9]*"), key=lambda p: (len(p.name), p))):
            raise InputError(f"{label}: expected the files MAT_0000... in {path}, found none")
        return [read_flirt_matrix(str(each), label) for each in paths]
    rows = _read_fsl_text(path, label)
    blocks = np.split(rows, len(rows) // 4) if len(rows) % 4 == 0 else [rows]
    return [_validate_flirt_matrix(block, f"{label} ({path})") for block in blocks]


def format_flirt_matrix(matrix: Floats) -> str:
    """Return the text of a matrix file."""
    return "".join(
        "  ".join(f"{value + 0:.10g}" for value in row) + "\n" for row in matrix.round(12)
    )


def add_warp(outputs: OutputCollection, name: str, warp: Warp) -> None:
    """Add a field. Only a relative one gets FNIRT's intent code, which FSL reads as relative."""
    outputs.add_image(name, warp.field, warp.grid, _RELATIVE_FIELD_INTENT * bool(warp.is_relative))


def _describe_unsupported_field(image: Image) -> str | None:
    """Return what `image` is, with the remedy, unless it may be an FSL warp field."""
    header = image.grid.header
    intent, convert = int(header["intent_code"]), "convert it with wb_command -convert-warpfield"
    if intent in FSL_COEFFICIENT_INTENTS:
        return f"topup's or cosine coefficients (intent {intent})"
    if header["intent_name"] == b"NREG_TRANS":
        return "a NiftyReg transform, in RAS world coordinates; convert it to FNIRT's format"
    if intent == _DISPLACEMENT_INTENT:
        return f"a displacement field in RAS world coordinates (intent {intent}); {convert}"
    if intent == VECTOR_INTENT:
        return f"an ITK/ANTs field in LPS world coordinates; convert it with {_CONVERTER}"
    if len(header.get_data_shape()) > 4 and header["dim"][5] > 1:
        return (
            "a 5D field in world coordinates, as ITK/ANTs and AFNI (LPS) or NiftyReg and SPM "
            f"(RAS) write; {convert}"
        )
    if image.description.startswith("MRtrix"):
        return f"a field written by MRtrix, which uses RAS world coordinates; {convert}"
    if intent == _FSL_DIRECTION_INTENT:
        return f"an image of directions (intent {intent})"
    return None if image.volume_count == 3 else f"{image.volume_count} volume(s)"


def read_transform(source: str | nib.Nifti1Pair, label: str) -> Floats | Warp:
    """Read a FLIRT matrix, or FNIRT's coefficients or field, relative or absolute."""
    if isinstance(source, str) and (is_other_file(source) or not find_images(source)):
        return read_flirt_matrix(source, label)
    image = open_image(source, label)
    if (intent := int(image.grid.header["intent_code"])) in FNIRT_DEGREES:
        return read_fnirt_coefficients(image)
    if description := _describe_unsupported_field(image):
        raise InputError(
            f"{image.label}: expected an FSL warp field of 3 volumes, found {description}"
        )
    if not np.isfinite(field := image.read_array()).all():
        raise InputError(f"{image.label}: expected finite values in a warp field, found NaN or inf")
    return Warp(field, image.grid, intent == _RELATIVE_FIELD_INTENT or None)
