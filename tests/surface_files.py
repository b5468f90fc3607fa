"""Small CIFTI-2 and GIFTI files: two spheres without a medial wall, and a block of voxels."""

import nibabel as nib
import numpy as np
from meshes import create_sphere
from nibabel import cifti2, gifti

from bayesimg.io.surfaces import format_surface

SPHERE = create_sphere(3)
VERTEX_COUNT = len(SPHERE.vertices)
VOLUME_AFFINE = np.diag([-4.0, 4, 4, 1])
MESH_FLAGS = "--surface-left=left.surf.gii --surface-right=right.surf.gii"
MESHES = {"surface_left": "left.surf.gii", "surface_right": "right.surf.gii"}


def create_axis(medial_fraction=0.8):
    is_cortex = SPHERE.vertices[:, 0] < medial_fraction * SPHERE.vertices[:, 0].max()
    return (
        cifti2.BrainModelAxis.from_mask(is_cortex, "CortexLeft")
        + cifti2.BrainModelAxis.from_mask(is_cortex, "CortexRight")
        + cifti2.BrainModelAxis.from_mask(np.ones((5, 6, 4)), "ThalamusLeft", VOLUME_AFFINE)
    )


AXIS = create_axis()


def write_meshes(directory):
    for name, offset in (("left", -100), ("right", 100)):
        metadata = {"AnatomicalStructurePrimary": f"Cortex{name.capitalize()}"}
        text = format_surface(SPHERE.vertices + np.array([offset, 0, 0]), SPHERE.faces, metadata)
        (directory / f"{name}.surf.gii").write_text(text)


def save_cifti(name, values, axis=AXIS, tr=None):
    values = np.atleast_2d(values).astype(np.float32)
    rows = cifti2.SeriesAxis(0, tr, len(values)) if tr else cifti2.ScalarAxis(["map"] * len(values))
    path = f"{name}.{'dtseries' if tr else 'dscalar'}.nii"
    nib.save(cifti2.Cifti2Image(values, (rows, axis)), path)
    return path


def save_gifti(name, values, structure="CortexLeft"):
    arrays = [gifti.GiftiDataArray(row) for row in np.atleast_2d(values).astype(np.float32)]
    metadata = gifti.GiftiMetaData({"AnatomicalStructurePrimary": structure} if structure else {})
    nib.save(gifti.GiftiImage(meta=metadata, darrays=arrays), path := f"{name}.func.gii")
    return path


def load_cifti(name):
    image = nib.load(f"{name}.dscalar.nii")
    assert image.header.get_axis(1) == AXIS
    return image.get_fdata().squeeze()
