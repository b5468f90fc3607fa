"""nipype's interfaces to FSL's field mapping and unwarping programs run unedited."""

import nibabel as nib
import numpy as np
import pytest
from helpers import load_image, run_interface, save_image

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")


def load_output(path):
    return load_image(path.removesuffix(".nii.gz"))


def correlate_in_mask(first, second, mask_name):
    mask = load_image(mask_name) > 0
    return np.corrcoef(first[mask].ravel(), second[mask].ravel())[0, 1]


@pytest.mark.filterwarnings("ignore:This has not been fully tested")
def test_prelude(simulate_input):
    sim = simulate_input("phase", 6)
    outputs = run_interface(
        "PRELUDE", "unwrapped_phase_file",
        phase_file=sim("phase"), magnitude_file=sim("magnitude"), mask_file=sim("mask"),
        process3d=True, num_partitions=8, savemask_file="used.nii.gz",
    )  # fmt: skip
    unwrapped = load_output(outputs["unwrapped_phase_file"])
    assert correlate_in_mask(unwrapped, load_image("sim/truth/unwrapped"), "used") > 0.98


def test_prepare_fieldmap_and_fugue(simulate_input):
    sim = simulate_input("fieldmap", 6)
    prepared = run_interface(
        "PrepareFieldmap", "out_fieldmap",
        in_phase=sim("phasediff"), in_magnitude=sim("magnitude_brain"), delta_TE=2.46,
    )  # fmt: skip
    outputs = run_interface(
        "FUGUE", "unwarped_file", "shift_out_file",
        in_file=sim("AP"), fmap_in_file=prepared["out_fieldmap"], dwell_time=0.05 / 36,
        unwarp_direction="y-", save_unmasked_shift=True,
    )  # fmt: skip
    shifts = load_output(outputs["shift_out_file"])
    assert correlate_in_mask(shifts, load_image("sim/truth/field"), "sim/truth/mask") > 0.95


def test_topup_and_applytopup(simulate_input):
    sim = simulate_input("fieldmap", 6)
    pair = np.stack([load_image("sim/AP"), load_image("sim/PA")], -1)
    save_image("pair", pair, nib.load(sim("AP")).affine)
    outputs = run_interface(
        "TOPUP", "out_fieldcoef", "out_movpar", "out_field", "out_corrected", "out_logfile",
        "out_warps", "out_jacs", "out_mats",
        in_file="pair.nii.gz", encoding_direction=["y-", "y"], readout_times=[0.05],
    )  # fmt: skip
    field = load_output(outputs["out_field"])
    assert correlate_in_mask(field, load_image("sim/truth/field"), "sim/truth/mask") > 0.99
    applied = run_interface(
        "ApplyTOPUP", "out_corrected",
        in_files=[sim("AP"), sim("PA")], encoding_file=outputs["out_enc_file"], method="jac",
        in_topup_fieldcoef=outputs["out_fieldcoef"], in_topup_movpar=outputs["out_movpar"],
        datatype="float",
    )  # fmt: skip
    expected = load_output(outputs["out_corrected"]).mean(-1)
    assert np.std(load_output(applied["out_corrected"]) - expected) < 0.5
