"""`group` and `permute` on CIFTI-2 and GIFTI, against the same values as NIfTI."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import load_image, load_provenance, save_image
from surface_files import (
    AXIS,
    MESH_FLAGS,
    SPHERE,
    VERTEX_COUNT,
    load_cifti,
    save_cifti,
    save_gifti,
    write_meshes,
)

from bayesimg.io.tables import read_table
from bayesimg.report.methods import write_methods

COMMAND_LINES = {
    "group": "bayesimg-group --dm=ones --tc=one --permutations=50 --cope={} --ld={}",
    "permute": "bayesimg-permute -1 -n 50 -x -i {} -o {}/",
}
IS_CAP = (AXIS.name == "CIFTI_STRUCTURE_CORTEX_RIGHT") & (
    SPHERE.vertices[AXIS.vertex, 2] > 0.8 * SPHERE.vertices[:, 2].max()
)


@pytest.fixture
def values(shell, rng, tmp_path):
    write_meshes(tmp_path)
    np.savetxt("ones", np.ones(12)), np.savetxt("one", [1])
    values = rng.normal(size=(12, len(AXIS))) + 3 * (IS_CAP | (AXIS.vertex < 0))
    save_cifti("cifti", values)
    return values


@pytest.mark.parametrize("command", COMMAND_LINES)
def test_voxelwise_tests_need_no_mesh_and_match_nifti(shell, values, command):
    line = COMMAND_LINES[command]
    save_image("nifti", values.T[:, None, None])
    shell.assert_succeeds(line.format("nifti", "volume"))
    shell.assert_succeeds(line.format("cifti.dscalar.nii", "surface") + " --report")
    for name in ("tstat1", "vox_corrp_tstat1"):
        expected = load_image(f"volume/{name}").ravel()
        np.testing.assert_allclose(load_cifti(f"surface/{name}"), expected, 1e-6)
    assert not list(Path("surface").glob("cluster*"))
    methods = write_methods(load_provenance("surface", command)).text
    assert "family-wise" in methods and "cluster" not in methods
    shell.assert_fails(line.format("cifti.dscalar.nii", "tfce") + " --tfce", "--surface-left")


@pytest.mark.parametrize(
    ("command", "flags", "table_name"),
    [("group", "", "tstat1"), ("permute", "-c 3.1 -v 5", "clustere_tstat1")],
)
def test_clusters_follow_the_meshes(shell, values, command, flags, table_name):
    line = COMMAND_LINES[command].format("cifti.dscalar.nii", "out")
    shell.assert_succeeds(f"{line} {flags} --tfce {MESH_FLAGS} --report")
    is_significant = load_cifti("out/tfce_corrp_tstat1") > 0.95
    assert is_significant[IS_CAP].all() and is_significant[AXIS.vertex < 0].all()
    assert not is_significant[AXIS.name == "CIFTI_STRUCTURE_CORTEX_LEFT"].any()
    table = read_table(f"out/clusters_{table_name}.tsv", "").select_rows([0, 1])
    assert table.get_strings("structure") == ["thalamus_left", "cortex_right"]
    assert table.get_numbers("volume_mm3").tolist() == [120 * 4**3, 0]
    # A cap of height 0.2 r has an area of 0.4 π r².
    area = 0.4 * np.pi * SPHERE.vertices[:, 2].max() ** 2
    assert table.get_numbers("area_mm2") == pytest.approx([0, area], rel=0.1)
    peak = SPHERE.vertices[int(table.get_strings("peak_vertex")[1])]
    assert table.get_numbers("peak_x")[1] == pytest.approx(peak[0] + 100, abs=0.01)


def test_permute_reads_and_writes_gifti(shell, rng, values):
    path = save_gifti("maps", rng.normal(2, 1, (12, VERTEX_COUNT)))
    shell.assert_succeeds(f"bayesimg-permute -i {path} -o a -1 -T -n 50 {MESH_FLAGS}")
    assert nib.load("a_tfce_corrp_tstat1.func.gii").agg_data().min() > 0.95
