"""The commands that read CIFTI-2 and GIFTI, against the same values as NIfTI and against truth."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import compute_coverage, load_image, save_image
from meshes import draw_smooth_noise
from surface_files import (
    AXIS,
    MESH_FLAGS,
    MESHES,
    SPHERE,
    VERTEX_COUNT,
    load_cifti,
    save_cifti,
    save_gifti,
    write_meshes,
)

import bayesimg

VOLUME_COUNT = 80
BLOCKS = (np.arange(VOLUME_COUNT) // 10 % 2).astype(float)


def draw_maps(rng, kernel_sd, count):
    """Return standard normal [map, grayordinate], which is smooth on the surfaces."""
    maps = rng.normal(size=(count, len(AXIS)))
    for name in AXIS.nvertices:
        columns = AXIS.name == name
        maps[:, columns] = draw_smooth_noise(rng, SPHERE, kernel_sd, count)[:, AXIS.vertex[columns]]
    return maps


def save_as_nifti(name, values):
    save_image(name, np.atleast_2d(values).T[:, None, None].astype(np.float32))


@pytest.fixture
def effect(shell, rng):
    """Write a run with a smooth effect, as CIFTI and as NIfTI, and return the effect."""
    write_meshes(shell.directory)
    truth = 4 * np.maximum(draw_maps(rng, 20, 1)[0] - 0.5, 0) * (AXIS.vertex >= 0)
    series = 1000 + np.outer(BLOCKS, truth) + rng.normal(0, 4, (VOLUME_COUNT, len(AXIS)))
    save_cifti("bold", series, tr=2.0)
    save_as_nifti("flat", series)
    np.savetxt("design.txt", BLOCKS - 0.5)
    return truth


def test_glm_and_ppm_match_nifti_without_a_mesh(shell, effect):
    for name in ("bold", "flat"):
        shell.assert_succeeds(f"bayesimg-glm --in={name} --pd=design.txt --noest -o {name}_glm")
        shell.assert_succeeds(f"bayesimg-ppm --in={name}_glm -o {name}_ppm")
    for name in ("glm/cope1", "glm/varcope1", "glm/zstat1", "ppm/ppm"):
        np.testing.assert_array_equal(
            load_cifti(f"bold_{name}"), load_image(f"flat_{name}").ravel()
        )
    assert nib.load("bold_glm/res4d.dtseries.nii").header.get_axis(0).step == 2
    is_discovery = load_cifti("bold_ppm/thresh") != 0
    assert is_discovery[effect > 4].all() and np.mean(effect[is_discovery] == 0) < 0.1

    glm = "bayesimg-glm --in=bold --pd=design.txt"
    shell.assert_fails(f"{glm} -o bold_glm", "exists")
    shell.assert_fails(f"{glm} --prior=spatial -o x", "--surface-left and --surface-right")
    shell.assert_fails(f"{glm} --fwhm=6 --surface-left=left.surf.gii -o x", "--surface-right")
    shell.assert_fails(
        "bayesimg-mixture --sdf=bold_glm/zstat1 --ld=x", "--surface-left", "--nonspatial"
    )
    shell.assert_fails("bayesimg-dim -i bold", "--surface-left")


def test_spatial_prior_mixture_and_evidence_use_the_meshes(shell, effect):
    glm = f"bayesimg-glm --in=bold --pd=design.txt {MESH_FLAGS}"
    errors = {}
    for prior in ("flat", "shrinkage", "spatial"):
        shell.assert_succeeds(f"{glm} --prior={prior} -o {prior}")
        errors[prior] = np.std(load_cifti(f"{prior}/cope1") - effect)
    assert errors["spatial"] < 0.6 * errors["flat"]
    sd = np.sqrt(load_cifti("spatial/varcope1"))
    assert 0.9 < compute_coverage(load_cifti("spatial/cope1"), sd, effect) < 0.99
    shell.assert_succeeds(f"bayesimg-mixture --sdf=flat/zstat1 --ld=mm {MESH_FLAGS}")
    probability = load_cifti("mm/w2_mean")
    assert probability[effect > 2].mean() > 0.9 and probability[effect == 0].mean() < 0.1
    shell.assert_succeeds("bayesimg-bms --evidence a=shrinkage --evidence b=spatial -o bms")
    assert len(list(Path("bms").glob("*.dscalar.nii"))) > 3


def test_gifti_gives_gifti_in_python(shell, rng):
    series = 100 + rng.normal(size=(VOLUME_COUNT, VERTEX_COUNT)) + BLOCKS[:, None]
    np.savetxt("design.txt", BLOCKS - 0.5)
    result = bayesimg.run_glm(nib.load(save_gifti("run", series)), design="design.txt", noest=True)
    expected = np.polyfit(BLOCKS, series, 1)[0]
    np.testing.assert_allclose(result.maps["cope1"].agg_data(), expected, atol=1e-4)
    result.save("out")
    assert nib.load("out/cope1.func.gii").meta["AnatomicalStructurePrimary"] == "CortexLeft"


@pytest.mark.parametrize("source_count", [0, 3])
def test_order_and_components_allow_for_smooth_noise(shell, rng, source_count):
    write_meshes(shell.directory)
    sources = np.maximum(draw_maps(rng, 8, 3) - 1.3, 0)[:source_count]
    series = 1000 + draw_maps(rng, 5, 60) + 5 * rng.normal(size=(60, source_count)) @ sources
    save_cifti("bold", series, tr=2.0)
    assert bayesimg.run_dim("bold", **MESHES).values["component_count"] == source_count
    if source_count:
        shell.assert_succeeds("bayesimg-ica -i bold -d 3 -o ica")
        correlations = np.corrcoef(load_cifti("ica/melodic_IC"), sources)[:3, 3:]
        assert np.abs(correlations).max(axis=0).min() > 0.85


def test_empirical_null_of_overdispersed_noise(shell, rng):
    write_meshes(shell.directory)
    save_cifti("mean", 1.4 * draw_maps(rng, 2.5, 1))
    save_cifti("sd", np.ones(len(AXIS)))
    result = bayesimg.run_ppm(mean="mean", sd="sd", **MESHES)
    assert result.provenance["null"]["widening"] == pytest.approx(1.4, abs=0.15)


def test_hrf_matches_nifti(shell, effect):
    onsets = "".join(f"{onset}\t20\ta\n" for onset in range(20, 160, 40))
    Path("events.tsv").write_text(f"onset\tduration\ttrial_type\n{onsets}")
    for name in ("bold", "flat"):
        shell.assert_succeeds(f"bayesimg-hrf -i {name} --events=events.tsv --tr=2 -o {name}_hrf")
    expected = load_image("flat_hrf/mean_height_a").ravel()
    np.testing.assert_array_equal(load_cifti("bold_hrf/mean_height_a"), expected)
    assert nib.load("bold_hrf/mean_response_a.dtseries.nii").shape[1] == len(AXIS)


def test_prf_matches_nifti(shell):
    shell.assert_succeeds("bayesimg simulate prf -o sim --voxel-size=15")
    series = load_image("sim/bold")[load_image("sim/mask") > 0].T
    save_gifti("bold", series)
    save_as_nifti("flat", series)
    for name in ("bold", "flat"):
        shell.assert_succeeds(
            f"bayesimg-prf -i {name} --apertures=sim/apertures --width=20 --tr=1.5 -o {name}_prf"
        )
    expected = load_image("flat_prf/mean_x").ravel()
    np.testing.assert_array_equal(nib.load("bold_prf/mean_x.func.gii").agg_data(), expected)
