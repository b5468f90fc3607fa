import numpy as np
import pytest

from bayesimg.errors import InputError
from bayesimg.io.confounds import read_confounds

MOTION = "trans_x trans_y trans_z rot_x rot_y rot_z"
OLD_MOTION = "X Y Z RotX RotY RotZ"
OLD_TABLE = (
    "CSF WhiteMatter GlobalSignal stdDVARS non-stdDVARS vx-wisestdDVARS FramewiseDisplacement "
    f"tCompCor00 aCompCor00 aCompCor01 Cosine00 NonSteadyStateOutlier00 {OLD_MOTION} "
    "AROMAAggrComp01"
)
CURRENT_TABLE = (
    "global_signal global_signal_derivative1 csf white_matter csf_wm std_dvars dvars rmsd "
    "framewise_displacement t_comp_cor_00 c_comp_cor_00 a_comp_cor_00 edge_comp_00 cosine00 "
    f"non_steady_state_outlier00 {MOTION} trans_x_power2 motion_outlier00"
)


def write_text(tmp_path, text):
    (tmp_path / "table.tsv").write_text(text)
    return tmp_path / "table.tsv"


def select_columns(tmp_path, header, *globs):
    names = header.split()
    rows = [names, *np.arange(3 * len(names)).reshape(3, -1).astype(str)]
    path = write_text(tmp_path, "".join("\t".join(row) + "\n" for row in rows))
    return " ".join(read_confounds(path, "`confounds`", 3, globs)[0])


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (OLD_TABLE, f"NonSteadyStateOutlier00 {OLD_MOTION}"),
        (CURRENT_TABLE, f"non_steady_state_outlier00 {MOTION}"),
        (CURRENT_TABLE.replace("a_comp_cor_00", ""), f"non_steady_state_outlier00 {MOTION}"),
        (f"global_signal {MOTION}", MOTION),
        (f"GlobalSignal {OLD_MOTION} pulse", f"{OLD_MOTION} pulse"),
        (f"{MOTION} csf a_comp_cor_00", f"{MOTION} csf a_comp_cor_00"),
        ("global_signal", "global_signal"),
    ],
)
def test_default_columns(tmp_path, header, expected):
    assert select_columns(tmp_path, header) == expected


def test_fmriprep_table_without_motion_needs_selection(tmp_path):
    with pytest.raises(InputError, match="`confound_columns`"):
        select_columns(tmp_path, "global_signal csf")
    assert select_columns(tmp_path, "global_signal csf", "*") == "global_signal csf"


def test_current_names_select_old_columns(tmp_path):
    selected = select_columns(tmp_path, OLD_TABLE, "rot_?,a_comp_cor_0[0-5]", "WhiteMatter")
    assert selected == "WhiteMatter aCompCor00 aCompCor01 RotX RotY RotZ"


def test_leading_missing_values_get_column_mean(tmp_path, caplog):
    path = write_text(tmp_path, "a\tda\tcsf\tz\n1\tn/a\t5\tn/a\n2\t1\tn/a\tn/a\n5\t3\t6\tn/a\n")
    names, matrix = read_confounds(path, "`confounds`", 3, ["*a,z"])
    assert (names, matrix[:, 1].tolist()) == (["a", "da"], [2, 1, 3])
    assert "column z has no value" in caplog.text
    for globs, volume_count, pattern in (
        (["csf"], 3, "line 3"),
        (["rot*"], 3, "rot"),
        ([], 4, "3 rows"),
    ):
        with pytest.raises(InputError, match=pattern):
            read_confounds(path, "`confounds`", volume_count, globs)


@pytest.mark.parametrize("text", ["1 2\n3 4\n", "/NumWaves 2\n/NumPoints 2\n/Matrix\n1 2\n3 4\n"])
def test_table_without_header_is_read(tmp_path, text):
    assert read_confounds(write_text(tmp_path, text), "", 2)[1].tolist() == [[1, 2], [3, 4]]
