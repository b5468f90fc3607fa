"""FSL's real clients run our commands through the links, and find every output."""

import numpy as np
import pytest
from helpers import load_image, run_interface

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")


def test_fast(simulate_input):
    sim = simulate_input("segment", 5)
    actual = run_interface(
        "FAST", "tissue_class_files", "probability_maps", "restored_image", "bias_field", "mixeltype",
        in_files=[sim("T1"), sim("T2")], segments=True, probability_maps=True, img_type=1,
        output_biasfield=True, output_biascorrected=True, bias_iters=4, hyper=0.1,
    )  # fmt: skip
    white = load_image(actual["partial_volume_files"][2].removesuffix(".nii.gz"))
    assert np.corrcoef(white.ravel(), load_image("sim/truth/pve_2").ravel())[0, 1] > 0.95


def test_film_and_smm(simulate_input):
    sim = simulate_input("glm", 10)
    actual = run_interface(
        "FILMGLS", "param_estimates", "residual4d", "dof_file", "sigmasquareds", "thresholdac", "copes", "varcopes", "zstats",
        in_file=sim("bold"), design_file=sim("design.mat"), tcon_file=sim("design.con"),
        threshold=100.0, smooth_autocorr=True, mask_size=5,
    )  # fmt: skip
    run_interface(
        "SMM", "null_p_map", "activation_p_map", "deactivation_p_map",
        spatial_data_file=actual["zstats"], mask=sim("mask"),
    )  # fmt: skip


def test_flameo(simulate_input):
    sim = simulate_input("group", 12)
    actual = run_interface(
        "FLAMEO", "pes", "copes", "var_copes", "tstats", "zstats", "tdof", "res4d", "weights", "mrefvars",
        cope_file=sim("cope"), var_cope_file=sim("varcope"), mask_file=sim("mask"), run_mode="flame12",
        design_file=sim("design.mat"), t_con_file=sim("design.con"), cov_split_file=sim("design.grp"),
    )  # fmt: skip
    assert np.size(actual["zstats"]) == np.size(actual["copes"])


def test_melodic_and_fslpys_reader(simulate_input):
    from fsl.data import melodicanalysis, melodicimage

    sim = simulate_input("ica", 10)
    run_interface(
        "MELODIC",
        "out_dir",
        "report_dir",
        in_files=[sim("bold")],
        mask=sim("mask"),
        out_dir="run.ica",
        dim=3,
        no_bet=True,
        out_stats=True,
        report=True,
        tr_sec=2.0,
    )
    assert melodicanalysis.isMelodicDir("run.ica")
    image = melodicimage.MelodicImage("run.ica")
    assert image.numComponents() == 3
    assert len(image.getComponentPowerSpectrum(0)) == -(-len(image.getComponentTimeSeries(0)) // 2)


def test_xfibres_bedpostx_and_probtrackx(simulate_input):
    sim = simulate_input("fibres", 15)
    scan = {
        "dwi": sim("data"),
        "mask": sim("nodif_brain_mask"),
        "bvals": sim("bvals"),
        "bvecs": sim("bvecs"),
    }
    short = {"n_fibres": 2, "model": 2, "n_jumps": 100, "burn_in": 100, "sample_every": 5}
    run_interface(
        "XFibres5",
        "dyads",
        "fsamples",
        "thsamples",
        "phsamples",
        "mean_fsamples",
        "mean_dsamples",
        "mean_S0samples",
        **scan,
        **short,
    )
    actual = run_interface(
        "BEDPOSTX5",
        "merged_thsamples",
        "merged_fsamples",
        "mean_phsamples",
        "dyads",
        "dyads_dispersion",
        **scan,
        **short,
    )
    samples = {f"{kind}samples": actual[f"merged_{kind}samples"] for kind in ("th", "ph", "f")}
    run_interface(
        "ProbTrackX2",
        "fdt_paths",
        "way_total",
        "log",
        **samples,
        mask=scan["mask"],
        seed=scan["mask"],
        n_samples=5,
        out_dir=".",
    )


def test_fslpys_wrappers(simulate_input, monkeypatch, tmp_path, shell):
    from fsl import wrappers

    sim = simulate_input("segment", 5)
    shell.assert_succeeds("bayesimg fsl-links devel --only fast")
    monkeypatch.setenv("FSLDEVDIR", str(tmp_path / "devel"))
    actual = wrappers.fast(sim("T1"), out=wrappers.LOAD, n_classes=3, b=True, segments=True)
    assert {"out_pve_0", "out_seg", "out_seg_2", "out_bias"} <= set(actual)
    assert np.unique(actual["out_seg"].get_fdata()).tolist() == [0, 1, 2, 3]
