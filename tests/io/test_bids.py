"""Sidecar inheritance."""

from pathlib import Path

import pytest

from bayesimg.errors import InputError
from bayesimg.io.bids import Sidecar

IMAGE_NAME = "sub-1_task-a_bold.nii.gz"


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """Make a dataset with one top-level sidecar the working directory."""
    root = tmp_path / "dataset"
    (root / "code").mkdir(parents=True)
    (tmp_path / "external/func").mkdir(parents=True)
    (root / "dataset_description.json").write_text("{}")
    (root / "task-a_bold.json").write_text('{"RepetitionTime": 3}')
    (root / "sub-1").symlink_to(tmp_path / "external/func")
    monkeypatch.chdir(root)


@pytest.mark.usefixtures("dataset")
@pytest.mark.parametrize(
    ("directory", "inherits"),
    [("../external", False), ("sub-1/..", False), ("sub-1", True), ("code/../sub-1", True)],
)
def test_only_images_inside_a_dataset_inherit_its_sidecars(directory, inherits):
    assert ("RepetitionTime" in Sidecar.from_image_path(Path(directory, IMAGE_NAME))) == inherits


@pytest.mark.usefixtures("dataset")
def test_broken_sidecar_symlink_is_an_error():
    for name in ("dataset_description.json", "task-a_bold.json"):
        Path(name).unlink()
        Path(name).symlink_to("annex/missing")
    with pytest.raises(InputError, match=r"task-a_bold\.json"):
        Sidecar.from_image_path(Path("code", IMAGE_NAME))
