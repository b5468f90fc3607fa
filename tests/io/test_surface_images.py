"""CIFTI-2 and GIFTI as images, and the geometry of their grayordinates."""

from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import scipy
from helpers import save_image
from surface_files import (
    AXIS,
    MESHES,
    SPHERE,
    VERTEX_COUNT,
    create_axis,
    save_cifti,
    save_gifti,
    write_meshes,
)

from bayesimg.errors import InputError
from bayesimg.geometry.voxels import Voxels
from bayesimg.io.image_output import ImageFormat, write_image
from bayesimg.io.images import open_image
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.surface_images import accept_surface_data
from bayesimg.io.surfaces import format_surface


@pytest.fixture(autouse=True)
def use_meshes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_meshes(tmp_path)


def open_surface(source, like=None, meshes=(None, None)):
    with accept_surface_data(*meshes):
        return open_image(source, "input", like)


def test_cifti_series_and_maps_are_written_as_the_input_was(rng):
    values = rng.normal(size=(4, len(AXIS))).astype(np.float32)
    save_cifti("bold", values, tr=0.8)
    image, outputs = open_surface("bold"), OutputCollection()
    assert image.repetition_time == pytest.approx(0.8)
    outputs.add_image("res4d", image.read_array(), image.grid)
    outputs.add_image("zstat1", image.read_array()[..., 0], replace(image.grid, description="text"))
    for name, output in outputs.images.items():
        write_image(Path(name), output, ImageFormat())
    series, scalar = nib.load("res4d.dtseries.nii"), nib.load("zstat1.dscalar.nii")
    np.testing.assert_array_equal(series.dataobj, values)
    assert series.header.get_axis(0).step == pytest.approx(0.8)
    assert scalar.header.get_axis(1) == AXIS and scalar.nifti_header["intent_code"] == 3006
    reopened = open_surface("zstat1")
    assert (reopened.description, reopened.grid.header["intent_code"]) == ("text", 5)


def test_gifti_keeps_its_hemisphere(rng):
    values = rng.normal(size=(3, VERTEX_COUNT)).astype(np.float32)
    image = open_surface(save_gifti("sub-1_hemi-R_bold", values, None))
    outputs = OutputCollection()
    outputs.add_image("copy", image.read_array(), image.grid)
    write_image(Path("copy"), outputs.images["copy"], ImageFormat())
    copy = nib.load("copy.func.gii")
    np.testing.assert_array_equal(copy.agg_data(), values)
    assert copy.meta["AnatomicalStructurePrimary"] == "CortexRight"
    with pytest.raises(InputError, match="of cortex_right, found 642 vertices of cortex_left"):
        open_surface(save_gifti("left", values), image)


def test_other_vertex_sets_are_matched_by_index():
    like, axis = open_surface(save_cifti("like", np.ones(len(AXIS)))), create_axis(0.5)[::-1]
    axis = axis[np.argsort(axis.name, kind="stable")]

    def encode(axis):
        return axis.vertex + 1000 * (axis.name == AXIS.name[0]) + axis.voxel @ [1, 10, 100]

    values = open_surface(save_cifti("other", encode(axis), axis), like).read_volume().ravel()
    is_present = np.isfinite(values)
    assert is_present.sum() == len(axis) < len(AXIS)
    np.testing.assert_array_equal(values[is_present], encode(AXIS)[is_present])


def test_geometry_is_that_of_the_meshes_and_the_lattice(rng):
    shuffled = AXIS[np.lexsort((rng.random(len(AXIS)), AXIS.name))]
    grid = open_surface(save_cifti("a", np.ones(len(AXIS)), shuffled), None, MESHES.values()).grid
    domain = grid.create_domain(rng.random(grid.shape) < 0.9)
    axis, values = shuffled[domain.indices], rng.normal(size=len(domain))
    smooth = domain.smooth_maps(values[None], 5 / domain.element_size)[0]

    is_voxel, volume = axis.vertex < 0, np.zeros((2, 5, 6, 4))
    volume[:, *axis.voxel[is_voxel].T] = values[is_voxel], np.ones(is_voxel.sum())
    total, weight = scipy.ndimage.gaussian_filter(
        volume, 5 / 4, mode="constant", truncate=2.5, axes=(1, 2, 3)
    )[:, *axis.voxel[is_voxel].T]
    np.testing.assert_allclose(smooth[is_voxel], total / weight, atol=1e-5)

    positions = grid.brain_models.compute_positions()[domain.indices]
    neighbours, weights, _, component_count = domain.build_adjacency()
    lengths = np.linalg.norm(positions[neighbours] - positions[:, None], axis=2)
    assert component_count == 3 and lengths.max() < 1.5 * SPHERE.element_size
    np.testing.assert_allclose(weights[is_voxel] * 16, lengths[is_voxel] / 4)

    is_selected = values > 0.5
    indices, offsets = domain.build_cluster_offsets()
    rows, columns = np.broadcast_arrays(indices[:, None], indices[:, None] + offsets)
    graph = scipy.sparse.csr_array((np.ones(rows.size), (rows.ravel(), columns.ravel())))
    count, expected = scipy.sparse.csgraph.connected_components(graph[is_selected][:, is_selected])
    labels = domain.label_clusters(is_selected)[is_selected]
    assert count == labels.max() == len(set(zip(labels, expected, strict=True)))


def test_bad_surface_input_is_named(rng):
    path = save_cifti("a", np.ones(len(AXIS)))
    grid = open_surface(path, None, ("left.surf.gii", None)).grid
    with pytest.raises(InputError, match=r"smoothing needs .* cortex_right: pass `surface_right`"):
        grid.create_domain(np.ones(grid.shape, bool)).require_neighbours("smoothing")
    with pytest.raises(InputError, match="expected NIfTI, found a Cifti2Image"):
        open_image(path, "input")
    with pytest.raises(InputError, match="is a mesh of cortex_right"):
        open_surface(path, None, ("right.surf.gii", "left.surf.gii"))
    with pytest.raises(InputError, match="expected the 9 vertices"):
        open_surface(save_gifti("small", np.ones(9)), None, MESHES.values())
    with pytest.raises(InputError, match="found a mesh"):
        open_surface("left.surf.gii")
    save_image("volume", np.ones((len(AXIS), 1, 1)), np.eye(4))
    with pytest.raises(InputError, match="another grid"):
        open_surface("volume", open_surface(path))
    Path("cut.dscalar.nii").write_bytes(Path(path).read_bytes()[:-100])
    with pytest.raises(InputError, match="truncated"):
        open_surface("cut")
    assert isinstance(open_surface("volume").read_series_above(None)[0], Voxels)


def test_inflated_mesh_is_rejected():
    mesh = nib.GiftiImage.from_bytes(format_surface(SPHERE.vertices, SPHERE.faces).encode())
    mesh.darrays[0].meta["GeometricType"] = "VeryInflated"
    nib.save(mesh, "inflated.surf.gii")
    with pytest.raises(InputError, match="midthickness"):
        open_surface(save_gifti("a", np.ones(VERTEX_COUNT)), None, ("inflated.surf.gii", None))


@pytest.mark.parametrize("row_count", [-3, 0, 2])
def test_row_count_must_match_the_xml(row_count):
    path = Path(save_cifti("series", np.ones((3, len(AXIS))), tr=2.0))
    content = bytearray(path.read_bytes())
    content[56:64] = np.int64(row_count).tobytes()  # dim[5] of NIfTI-2
    path.write_bytes(content)
    with accept_surface_data(None, None), pytest.raises(InputError, match="series"):
        open_image(path, "`data`")


@pytest.mark.parametrize("key", ["Dimensionality", "NumberOfDataArrays"])
def test_absurd_gifti_counts_are_rejected(key):
    path = Path(save_gifti("series", np.ones((3, VERTEX_COUNT))))
    path.write_text(path.read_text().replace(f'{key}="', f'{key}="99999999999'))
    with accept_surface_data(None, None), pytest.raises(InputError, match=r"GIFTI.*99999999999"):
        open_image(path, "`data`")


def test_strided_pairs_give_the_same_local_means():
    radius, heights = 25 + 4 * SPHERE.element_size, SPHERE.vertices[:, 2]
    means = []
    for stride in (1, 2.5):
        first, second, _ = SPHERE.find_pairs_within(radius, stride)
        assert len(set(first)) == np.ceil(len(SPHERE) / stride)
        means.append(np.bincount(second, heights[first]) / np.bincount(second))
    assert np.std(means[0] - means[1]) < 0.05 * radius
