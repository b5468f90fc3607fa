from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from bayesimg.errors import InputError
from bayesimg.io.tables import read_column
from bayesimg.io.template import get_template_path, open_template


def test_template_has_its_licence_and_fits_in_six_megabytes():
    directory = get_template_path("T1_head_1mm").parent
    assert "Louis Collins" in (directory / "LICENSE").read_text()
    assert sum(path.stat().st_size for path in directory.iterdir()) < 6e6


def test_tissue_priors_sum_to_one_inside_the_brain():
    total = sum(open_template(f"{name}_2mm").read_volume() for name in ("csf", "gm", "wm"))
    mask = open_template("brain_mask_2mm").read_mask()
    assert np.median(total[mask]) == pytest.approx(1, abs=0.01)
    assert total.max() < 1.02 and total[~mask].mean() < 0.02


def test_resolutions_agree_in_world_coordinates():
    centres = []
    for name in ("brain_mask_1mm", "brain_mask_2mm"):
        image = nib.load(get_template_path(name))
        centres.append(image.affine @ [*np.argwhere(image.dataobj).mean(axis=0), 1])
    np.testing.assert_allclose(*centres, atol=0.1)


def test_atlas_table_names_every_label():
    table = get_template_path("cerebra_1mm").with_name("cerebra.tsv")
    labels = open_template("cerebra_1mm").read_exact_volume()
    indices = [int(index) for index in read_column(table, "the table", "index")]
    assert np.flatnonzero(np.bincount(labels.ravel("K")))[1:].tolist() == indices


def test_unknown_name_is_rejected():
    with pytest.raises(InputError, match=r"T1_brain_2mm.*found MNI152"):
        get_template_path("MNI152")


def test_share_locates_files_and_directories(shell):
    path = get_template_path("gm_2mm")
    assert Path(shell.assert_succeeds("bayesimg share --path template").strip()) == path.parent
    assert shell.assert_succeeds("bayesimg share --path template/gm_2mm.nii.gz") == f"{path}\n"
    shell.assert_fails("bayesimg share template", "template/LICENSE")
    shell.assert_fails("bayesimg share template/gm_2mm.nii.gz", "pass --path")
