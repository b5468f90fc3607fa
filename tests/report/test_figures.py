"""Figures, their anatomy and orientation, the viewer, and the methods paragraph."""

import io
import json
import os
import re
from importlib import resources
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import nibabel as nib
import numpy as np
import pytest
from browser import find_chromium, open_page
from nibabel.affines import apply_affine
from PIL import Image
from surface_files import AXIS, MESH_FLAGS, SPHERE, save_cifti, write_meshes

from bayesimg.geometry.brain_models import LEFT_CORTEX, BrainModels
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.mesh import MeshDomain
from bayesimg.io.template import get_template_path
from bayesimg.report import viewer
from bayesimg.report.contents import MapPanel, MatrixPanel, ReportContents
from bayesimg.report.figures import draw_plots, draw_slices
from bayesimg.report.layers import Layer, apply_significance
from bayesimg.report.methods import read_references, write_methods
from bayesimg.report.mosaic import Drawing
from bayesimg.report.page import render_page
from bayesimg.report.slices import SlicePanel
from bayesimg.report.surfaces import SurfaceRenderer
from bayesimg.report.volumes import Anatomy, VolumeRenderer
from bayesimg.workflows.anatomy import find_anatomy

PEAK = 20, -12, 8  # in the right hemisphere
MARKUP = "</script><img src=x onerror=alert(1)> & $x$"
# Axis codes, with both signs of the determinant.
ORIENTATIONS = "RAS", "LAS", "PIR", "SLP"
POLY = "bayesimg-fit --data=data --model=poly --degree=1 --noise=white --output=out --jobs=1"


def create_grid(axis_codes):
    shape, affine = (21, 25, 17), nib.affines.from_matvec(4 * np.eye(3), (-40, -48, -32))
    image = nib.Nifti1Image(np.zeros(shape, "f4"), affine).as_reoriented(
        nib.orientations.ornt_transform(*map(nib.orientations.axcodes2ornt, ("RAS", axis_codes)))
    )
    return Grid(image.shape, image.affine, image.header)


def simulate_blob(grid):
    distances = np.linalg.norm(grid.get_voxel_centres() - PEAK, axis=-1)
    return np.where(distances < 9, 12 - distances, 0)


def create_renderer(grid, values, anatomy=None):
    return VolumeRenderer(np.ones(grid.shape, bool), grid, anatomy, lambda name: values)


def read_texts(drawing):
    elements = ElementTree.fromstring(drawing.svg).iter("{http://www.w3.org/2000/svg}text")
    return [(element.text, float(element.get("x"))) for element in elements]


def read_pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB")).astype(int)


def locate_in_tile(drawing, label, is_selected):
    """Return where the selected pixels lie, from -1 at the tile's mark R to 1 at its mark L."""
    texts = read_texts(drawing)
    index = [text for text, _ in texts].index(label)
    (right_mark, right_x), (left_mark, left_x) = texts[index + 1 : index + 3]
    assert (right_mark, left_mark) == ("R", "L")
    columns = np.nonzero(is_selected[60:-30])[1]  # between the colour bar and the labels
    positions = (2 * columns - right_x - left_x) / (left_x - right_x)
    return positions[np.abs(positions) < 1.2]


@pytest.mark.parametrize("axis_codes", ORIENTATIONS)
def test_right_hemisphere_is_drawn_beside_its_mark(axis_codes):
    grid = create_grid(axis_codes)
    # Anatomy on another grid, which is bright only in the left hemisphere.
    other = create_grid("LPS")
    anatomy = Anatomy(1.0 + 9 * (other.get_voxel_centres()[..., 0] < 0), other.affine, "")
    renderer = create_renderer(grid, simulate_blob(grid), anatomy)
    (drawing,) = renderer.draw_panels([MapPanel("thresh", "Map", "", over="anatomy")], "")
    texts = [text for text, _ in read_texts(drawing)]
    assert {"x = 20", "Largest cluster: peak of 12 at (20, -12, 8) mm"} <= set(texts)
    assert texts[2:4] == ["3.06", "12"]  # the range of the blob
    red, _, blue = np.moveaxis(read_pixels(drawing.png), -1, 0)
    stored = draw_slices(SlicePanel.from_volumes("", simulate_blob(grid), grid, colours="autumn"))
    stored_green = read_pixels(stored.png)[..., 1]
    for label in ("y = -12", "z = 8"):
        assert locate_in_tile(drawing, label, red - blue > 100).max() < 0
        assert locate_in_tile(drawing, label, (red == blue) & (red > 200)).min() > -0.2
    assert locate_in_tile(stored, "z = 12", stored_green > 100).max() < 0


def test_surface_views_show_the_side_that_they_name():
    models = BrainModels(
        AXIS, meshes={LEFT_CORTEX: MeshDomain.from_arrays(SPHERE.vertices, SPHERE.faces)}
    )
    x, y, z = models.compute_positions().T
    values = 1.0 * ((x < -0.3 * SPHERE.vertices.max()) & (y > 0) & (z > 0) & AXIS.surface_mask)
    renderer = SurfaceRenderer(np.ones(len(x), bool), models, lambda *_: None, lambda _: values)
    (drawing,) = renderer.draw_panels([MapPanel("thresh", "", "", over="anatomy")], "")
    positions = dict(read_texts(drawing))
    assert {"Left, medial", "cortex_right: value against vertex index", "R"} <= positions.keys()
    pixels = read_pixels(drawing.png)[100:-50]  # between the colour bar and the labels
    rows, columns = np.nonzero(pixels[..., 0] - pixels[..., 2] > 50)
    # Seen from the left, anterior is on the left.
    assert columns.max() < positions["Left, lateral"] + 15 and rows.max() < len(pixels) / 2 + 15


def test_surface_report_uses_the_meshes_while_they_exist(shell, rng):
    write_meshes(Path())
    path = save_cifti("subjects", rng.normal(size=(8, len(AXIS))))
    shell.assert_succeeds(f"bayesimg-glm --stack --in={path} {MESH_FLAGS} -o out --jobs=1")
    for expected in ("Right, lateral", "value against vertex index"):
        with mock.patch("bayesimg.report.figures.draw_plots", return_value=Drawing(b"", b"")):
            shell.assert_succeeds("bayesimg report out")
        assert expected in next(Path("out").glob("*_figures/*-z.svg")).read_text()
        Path("left.surf.gii").unlink(missing_ok=True)
    assert "fitted in each grayordinate" in Path("out/bayesimg-glm.html").read_text()


def test_unknown_orientation_is_not_marked():
    grid = create_grid("RAS")
    grid.header["sform_code"] = grid.header["qform_code"] = 0
    (drawing,) = create_renderer(grid, simulate_blob(grid)).draw_panels([MapPanel("", "", "z")], "")
    assert not {"R", "L", "x = 20"} & {text for text, _ in read_texts(drawing)}


def test_colour_bar_states_the_outlier_that_it_omits():
    grid = create_grid("RAS")
    values = np.random.default_rng(0).uniform(1, 2, grid.shape)
    values[0, 0, 0], values[1, 0, 0] = 500, np.inf
    (drawing,) = create_renderer(grid, values).draw_panels([MapPanel("sd", MARKUP, "")], "")
    assert [text for text, _ in read_texts(drawing)][:4] == [MARKUP, "1", "2", "max 500"]


def test_significance_hides_voxels_above_five_percent():
    panel = MapPanel("z", "", "z", significance="corrp")
    images = {"corrp": 1 - np.float32([0.01, 0.05, 0.051, 1])}
    values = apply_significance(panel, np.array([6.0, 4, 5, 1]), images.__getitem__)
    layer = Layer.from_values(panel, "", values, np.ones(4, bool))
    np.testing.assert_array_equal(layer.values, [6, 4, np.nan, np.nan])
    assert (layer.scale.low, layer.scale.high) == (4, 6)


@pytest.mark.parametrize(("units", "high"), [("%", 2), ("z", 60)])
def test_only_thresholded_effects_saturate(units, high):
    values = np.append(np.linspace(1, 2, 200), 60)
    layer = Layer.from_values(MapPanel("thresh", "", units, over="z"), "", values, values > 0)
    assert (layer.scale.low, layer.scale.high) == pytest.approx((1, high), abs=0.05)


def test_matrix_keeps_its_values_and_row_names():
    values = np.array([[1, -0.254, 0], [0.5, np.nan, -3]])
    panel = MatrixPanel.from_array("", "", ["<face>"], values)
    np.testing.assert_allclose(panel.decode_values(), [[1, -0.25, 0], [0.5, 0, -1]])
    assert "<face>" in ElementTree.fromstring(draw_plots([panel]).svg).itertext()


@pytest.mark.parametrize(
    ("shift", "code", "is_template"), [(0, 2, True), (0, 4, True), (25, 2, False), (0, 1, False)]
)
def test_template_is_used_only_in_its_space(shift, code, is_template, tmp_path):
    image = nib.load(get_template_path("brain_mask_2mm")).slicer[::3, ::3, ::3]
    image.header["sform_code"] = code
    affine = nib.affines.from_matvec(np.eye(3), (0, shift, 0)) @ image.affine
    grid = Grid(image.shape, affine, image.header)
    provenance = {"command": "group", "outputs": []}
    anatomy = find_anatomy(provenance, tmp_path, image.get_fdata() > 0, grid)
    assert (anatomy is not None) == is_template


def test_anatomy_and_figure_files_follow_the_run(shell):
    grid, rng = create_grid("LAS"), np.random.default_rng(0)
    series = rng.normal(100, 1, (6, 6, 6, 12)).astype("f4")
    nib.save(nib.Nifti1Image(series, grid.affine), "data.nii")
    nib.save(nib.Nifti1Image(series[..., 0], grid.affine), "T1.nii")
    far_affine = nib.affines.from_matvec(np.eye(3), apply_affine(grid.affine, (90, 0, 0)))
    nib.save(nib.Nifti1Image(series[..., 0], far_affine), "far.nii")
    page, figures = Path("out/bayesimg-fit.html"), Path("out/bayesimg-fit_figures")

    shell.assert_fails(f"{POLY} --background=absent", "--background", "absent")
    shell.assert_succeeds(f"{POLY} --background=T1")
    shell.assert_succeeds("bayesimg report out")
    assert "Background: T1.nii" in page.read_text()
    assert "by variational Bayes (Chappell et al. 2009), with white" in page.read_text()
    stems = [path.stem for path in figures.glob("*.png")]
    assert len(stems) > 4 and all(ElementTree.parse(figures / f"{stem}.svg") for stem in stems)
    assert "does not overlap" in shell.assert_succeeds("bayesimg report out --background=far")
    assert "Background: the mean of data.nii" in page.read_text()

    provenance = json.loads(page.with_suffix(".json").read_text())
    nib.save(nib.Nifti1Image(series + 1, grid.affine), "data.nii")
    assert find_anatomy(provenance, Path("out"), np.ones((6, 6, 6), bool), grid) is None

    (edited := figures / f"{stems[0]}.svg").write_text("edited")
    shell.assert_succeeds(f"{POLY} --overwrite")
    assert list(figures.iterdir()) == [edited]


def describe_run(command, arguments, constants=(), **details):
    return {
        "command": command,
        "command_line": [MARKUP],
        "versions": {"bayesimg": "1.0"},
        "seed": 0,
        "warnings": [],
        "arguments": arguments,
        "constants": {name: {"value": value, "source": ""} for name, value in constants},
        **details,
    }


def test_methods_cite_only_what_was_used():
    arguments = {"variance_groups": None, "permutations": None, "cluster_z": 2.3}
    settings = {"mode": "ols", "outliers": False, "uses_variances": False}
    plain = write_methods(describe_run("group", arguments, settings=settings))
    assert "ordinary least squares. The maps are not corrected" in plain.text
    assert plain.references == []
    arguments["permutations"], settings["mode"], settings["outliers"] = 500, "flame12", True
    full = write_methods(describe_run("group", arguments, settings=settings))
    assert "500 permutations" in full.text and "z = 2.3." in full.text
    assert [entry.split()[0] for entry in full.references] == ["Nichols", "Woolrich", "Woolrich"]
    incomplete = write_methods(describe_run("group", {}))
    assert incomplete.text == "The analysis was run with bayesimg-group (bayesimg 1.0)."


def test_every_citation_has_a_reference():
    paths = resources.files("bayesimg.report.methods").iterdir()
    texts = "".join(path.read_text("utf-8") for path in paths if path.name.endswith(".jinja"))
    cited = set(re.findall('"([^"]+)"', "".join(re.findall(r"cite\((.*?)\)", texts))))
    assert len(cited) > 30 and cited <= read_references().keys()


@pytest.mark.skipif(
    not (os.environ.get("CI") or (find_chromium() and viewer.read_scripts())),
    reason="needs Chromium and nilearn",
)
def test_viewer_works_offline(tmp_path):
    grid = create_grid("PIR")
    renderer = create_renderer(grid, simulate_blob(grid))
    panels = [MapPanel("a", MARKUP, MARKUP, over="anatomy"), MapPanel("b", "Root", "", root=True)]
    contents, provenance = ReportContents(MARKUP, "status", panels), describe_run("none", {})
    path = tmp_path / "report.html"
    path.write_text(render_page(contents, provenance, renderer, [renderer.scene]).page, "utf-8")
    location = "document.getElementById('viewer-location')?.textContent"

    with open_page(path, tmp_path / "profile") as page:
        page.wait_until(f"{location} && !{location}.includes('JavaScript')")
        assert page.evaluate(location) == f"(20, -12, 8) mm: 12 {MARKUP}"
        assert page.evaluate("document.querySelector('option').textContent") == MARKUP
        assert page.evaluate("[...document.images].map((i) => i.naturalWidth > 0)") == [True] * 2
        bounds = page.evaluate("document.querySelector('canvas').getBoundingClientRect().toJSON()")
        pixels = read_pixels(page.capture_png())[int(bounds["top"]) : int(bounds["bottom"])]
        rows, columns = np.nonzero(pixels[..., 0] - pixels[..., 2] > 100)
        is_axial = columns < columns.min() + bounds["width"] / 8
        x, y = columns[is_axial].mean(), bounds["top"] + rows[is_axial].mean()
        # As in the figures, the subject's left is to the right of the blob.
        page.click_point(x + 180, y)
        assert re.fullmatch(r"\(-\d+, -12, 8\) mm: no value", page.evaluate(location))
        page.click_point(x, y)
        page.evaluate("s = document.querySelector('select'); s.value = 1; s.onchange({target: s})")
        page.wait_until(f"{location}.includes('(20, -12, 8) mm: 3.46')")

    methods = [event.get("method") for event in page.events]
    assert not {"Runtime.exceptionThrown", "Log.entryAdded", "Network.loadingFailed"} & set(methods)
    requests = [e["params"]["request"] for e in page.events if "request" in e.get("params", ())]
    assert {request["url"].partition(":")[0] for request in requests} <= {"file", "data", "blob"}
