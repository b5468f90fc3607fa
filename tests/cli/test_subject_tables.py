"""The tables of subjects that shape and dcm read."""

from pathlib import Path

import pytest

from bayesimg.errors import InputError
from bayesimg.workflows.dcm import subjects


def test_shape_checks_its_table_before_reading_images(shell):
    line = "bayesimg-shape group --labels=labels --table=t.csv -o out"
    for text, phrase in (
        ("subject,age\nsub-01,20\n1,30\n2,45\n3,50\n", "'1' twice"),
        ("subject,visit\na,507\nb,130\nc,945\nd,250\n", "--covariates"),
        ("subject,scan_id\na,507\nb,130\nc,945\nd,250\n", "expected a covariate that varies"),
        ("subject,age,months\na,20,241\nb,30,360\nc,45,541\nd,50,600\ne,61,733\n", "collinear"),
    ):
        Path("t.csv").write_text(text)
        shell.assert_fails(line, phrase)


def test_dcm_excludes_subjects_with_missing_cells(tmp_path):
    path, labels = tmp_path / "t.csv", [f"sub-0{k}" for k in range(1, 6)]
    path.write_text("id,drug,age\n5,DA,50\n4,DA,40\n3,NA,NA\n2,NA,20\n1,NA,10\n")
    table = subjects.read_participants(path, labels)
    table, retained = subjects.drop_incomplete_subjects(table, labels, ["drug", "age"])
    assert retained == ["sub-01", "sub-02", "sub-04", "sub-05"]
    columns = subjects.read_covariates(table, ["drug", "age"])
    assert {name: values.tolist() for name, values in columns.items()} == {
        "drug: NA - DA": [1, 1, 0, 0],
        "age": [10, 20, 40, 50],
    }
    with pytest.raises(InputError, match="two data files"):
        subjects.read_participants(path, ["sub-01", "1"])


def test_dcm_rejects_two_subjects_with_one_file(tmp_path):
    (tmp_path / "a.tsv").write_text("V1\n1\n")
    (tmp_path / "b.tsv").symlink_to("a.tsv")
    with pytest.raises(InputError, match="same file"):
        subjects.find_subjects(f"{tmp_path}/{{subject}}.tsv")
