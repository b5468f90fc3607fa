import re
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    compute_diffusion_signal,
    create_gradient_table,
    load_image,
    load_provenance,
    save_image,
)

BVALS, BVECS = create_gradient_table(30)
AXES = np.array([[0.6, 0, 0.8], [0, 1, 0]])
SHAPE = (5, 6, 2)
XFIBRES = "bayesimg-fibres -k s/data -m s/nodif_brain_mask -b s/bvals -r s/bvecs --ld=out --nj=500 --se=10"


@pytest.fixture
def subject(shell, rng):
    signal = compute_diffusion_signal(BVALS, BVECS, np.array([0.4, 0.25]), AXES, 1.2e-3, 0.2)
    data = rng.normal(1000 * signal, 10, (*SHAPE, len(BVALS)))
    save_image("s/data", data)
    save_image("s/nodif_brain_mask", np.arange(5)[:, None, None] * np.ones(SHAPE) / 7)
    np.savetxt("s/bvals", BVALS[None])
    np.savetxt("s/bvecs", BVECS.T)
    return data


def compute_unit_vectors(theta, phi):
    return np.stack(
        [np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)], axis=-1
    )


def test_xfibres_outputs_are_in_the_bvec_frame(shell, subject):
    assert "WARNING" not in shell.assert_succeeds(
        f"{XFIBRES} --nf=2 --model=2 --cnonlinear --forcedir --jobs=1"
    )
    for k, fraction in ((1, 0.4), (2, 0.25)):
        sampled_axes = compute_unit_vectors(
            load_image(f"out/th{k}samples"), load_image(f"out/ph{k}samples")
        )[1:]
        assert sampled_axes.shape == (4, 6, 2, 50, 3)
        assert (
            np.abs(sampled_axes @ AXES[k - 1]).mean() > 0.995
            and np.abs(load_image(f"out/dyads{k}")[1:] @ AXES[k - 1]).min() > 0.99
        )
        np.testing.assert_allclose(
            load_image(f"out/mean_f{k}samples"),
            load_image(f"out/f{k}samples").mean(axis=3),
            atol=1e-6,
        )
        assert load_image(f"out/mean_f{k}samples")[1:].mean() == pytest.approx(fraction, abs=0.01)
    assert load_image("out/prob_nfibres2")[1:].min() == 1 and not load_image("out/dyads1")[0].any()
    assert load_image("out/dsamples").shape == load_image("out/d_stdsamples").shape == (*SHAPE, 50)
    assert load_provenance("out", "fibres")["settings"]["schedule"]["burn_in"] == 1000


def test_merge_records_the_prior_that_the_shards_estimated(shell, subject):
    command = f"{XFIBRES} --nf=2 --model=2"
    assert re.search(r"Unconverged voxels: \d+ of 48", shell.assert_succeeds(command))
    sharded = command.replace("--ld=out", "--ld=merged")
    for shard in ("1/2", "2/2"):
        shell.assert_succeeds(f"{sharded} --shard={shard}")
    shell.assert_succeeds("bayesimg merge merged")
    priors = load_provenance("merged", "fibres")["priors"]
    assert priors == load_provenance("out", "fibres")["priors"]
    assert priors["fibres"]["count_probabilities"]["2"] > 0.7
    np.testing.assert_array_equal(load_image("merged/f2samples"), load_image("out/f2samples"))


def test_thresholded_dyads_depend_only_on_mean_fraction(shell, subject, rng):
    # Among many noisy voxels, some have a large but improbable second fibre.
    save_image("s/data", rng.normal(np.tile(subject, (1, 1, 4, 1)), 150))
    save_image("s/nodif_brain_mask", np.ones((5, 6, 8)))
    shell.assert_succeeds("bayesimg-fibres s -j 250 -s 5")
    for k in (3, 2):
        is_above_threshold = load_image(f"s.bedpostX/mean_f{k}samples")[..., None] >= 0.05
        np.testing.assert_array_equal(
            load_image(f"s.bedpostX/dyads{k}_thr0.05"),
            load_image(f"s.bedpostX/dyads{k}") * is_above_threshold,
        )
    assert (is_above_threshold[..., 0] & (load_image("s.bedpostX/prob_nfibres1") > 0.5)).any()


def test_subject_directory_gives_bedpostx_outputs(shell, subject):
    Path("s/bvals").rename("s/bvals.txt")
    shell.assert_succeeds("bayesimg-fibres s/ -j 250 -s 5 --report")
    names = {path.name.removesuffix(".nii.gz") for path in Path("s.bedpostX").iterdir()}
    expected_names = {
        f"{kind}_{name}{k}samples"
        for kind in ("merged", "mean")
        for name in ("th", "ph", "f")
        for k in (1, 2, 3)
    }
    expected_names |= {
        "dyads3_dispersion",
        "dyads2_thr0.05",
        "dyads3_thr0.05_modf3",
        "mean_fsumsamples",
        "mean_d_stdsamples",
        "nodif_brain_mask",
        "bvecs",
    }
    assert expected_names < names and Path("s.bedpostX/xfms/eye.mat").exists()
    assert load_image("s.bedpostX/mean_fsumsamples")[1:].mean() == pytest.approx(0.65, abs=0.02)
    page = Path("s.bedpostX/bayesimg-fibres.html").read_text()
    assert "Probability of 2 fibres" in page
    assert "not checked" in page and "no axis error" not in page
    shell.assert_fails("bayesimg-fibres s", "exists")
    nipype_command = "bayesimg-fibres s -b 0 --burnin_noard=0 --forcedir -n 1 -j 50 -model 1 -s 1 --updateproposalevery=40"
    assert "WARNING: a burn-in of 0" in shell.assert_succeeds(nipype_command)
    assert not list(Path("s.bedpostX").glob("*2*"))


def test_gradient_deviations_are_stored_column_by_column(shell, subject, rng):
    deviation = np.array([[0.1, 0.3, 0], [0, 0, 0], [0, -0.2, 0]])
    signal = compute_diffusion_signal(
        BVALS, BVECS @ (np.eye(3) + deviation).T, np.array([0.5]), AXES[:1], 1.2e-3, 1e-3
    )
    save_image("s/data", rng.normal(1000 * signal, 5, subject.shape))
    save_image("s/grad_dev", np.broadcast_to(deviation.T.ravel(), (*SHAPE, 9)))
    shell.assert_succeeds("bayesimg-fibres s -g -n 1 -model 1")
    assert np.abs(load_image("s.bedpostX/dyads1")[1:] @ AXES[0]).min() > 0.999


def test_empty_slice_gives_zeros(shell, subject):
    save_image("s/data", subject[:, :, :1])
    save_image("s/nodif_brain_mask", np.zeros((5, 6, 1)))
    shell.assert_succeeds(f"{XFIBRES} --nf=2 --report")
    assert (
        load_image("out/th2samples").shape == (5, 6, 1, 50) and not load_image("out/dyads2").any()
    )


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("-b s/bvecs -r s/bvals", ["appear to be swapped"]),
        ("-k short", ["34 values", "33 volumes"]),
        ("-b zeros", ["no diffusion-weighted"]),
        ("--se=600", ["500 sweeps", "600"]),
        ("--nf=4", ["--nf", "4"]),
        ("--gradnonlin=short", ["9 volumes"]),
    ],
)
def test_invalid_input_is_rejected_by_name(shell, subject, flags, phrases):
    save_image("short", subject[..., 1:])
    np.savetxt("zeros", 0 * BVALS)
    command = XFIBRES
    for flag in re.findall(r"(?<!\S)-[\w-]+", flags):
        command = re.sub(rf" {flag}[ =]\S+", "", command)
    shell.assert_fails(f"{command} {flags}", *phrases)
