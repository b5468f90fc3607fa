import itertools
import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import AFFINE, save_image
from hypothesis import given
from hypothesis.extra import numpy as arrays

from bayesimg.errors import InputError
from bayesimg.geometry.voxels import Voxels
from bayesimg.io import sources
from bayesimg.io.bids import Sidecar
from bayesimg.io.image_output import ImageFormat, OutputImage, write_image
from bayesimg.io.images import create_centred_grid, open_image
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.output_directory import OutputDirectory, OutputLayout
from bayesimg.io.tables import read_column
from bayesimg.io.text import read_matrix, read_option_file
from bayesimg.parallel.runner import Runner

pytestmark = pytest.mark.usefixtures("shell")


@given(arrays.arrays(bool, arrays.array_shapes(max_dims=3)))
def test_scatter_undoes_gather(mask):
    voxels, series = Voxels(mask), np.arange(2.0 * mask.size).reshape(*mask.shape, 2)
    np.testing.assert_array_equal(
        voxels.scatter(voxels.gather_series(series)), series * mask[..., None]
    )
    np.testing.assert_array_equal(voxels.gather(series[..., 1]), voxels.gather_series(series)[1])


@pytest.mark.parametrize(
    "kind", ["NIFTI", "NIFTI_GZ", "NIFTI_PAIR", "NIFTI_PAIR_GZ", "NIFTI2", "NIFTI2_PAIR_GZ"]
)
def test_every_output_type_is_read_back_by_nibabel_and_by_us(kind, monkeypatch, rng):
    monkeypatch.setenv("FSLOUTPUTTYPE", kind)
    affine = nib.affines.from_matvec(
        nib.eulerangles.euler2mat(0.2, 0.1, 0.3) * [2, 3, 4], [5, -6, 7]
    )
    nib.save(nib.Nifti1Image(np.ones((4, 5, 6), np.int16), affine), "in.nii")
    data, output = rng.normal(size=(2, 4, 5, 6)).astype(np.float32), ImageFormat.from_environment()
    write_image(Path("a.b_0.05"), OutputImage(lambda: data, 2, open_image("in", "-i").grid), output)
    theirs = nib.load(output.list_file_names("a.b_0.05")[0])
    assert isinstance(theirs.header, nib.Nifti2Header) == ("2" in kind)
    np.testing.assert_array_equal(theirs.get_fdata(), np.moveaxis(data, 0, 3))
    np.testing.assert_allclose(
        [theirs.get_sform(), theirs.get_qform()], [affine, affine], atol=1e-5
    )
    np.testing.assert_array_equal(open_image("a.b_0.05", "-i").read_array(), theirs.get_fdata())


@pytest.mark.parametrize(("slope", "expected"), [(2.0, 7), (0.0, 3), (np.nan, 3)])
@pytest.mark.parametrize("order", "<>")
def test_scaling_byte_order_and_trailing_axes(slope, expected, order):
    header = nib.Nifti1Header(endianness=order)
    header.set_data_shape((2, 3, 4, 1, 1))
    header.set_data_dtype(np.int16)
    header["scl_slope"], header["scl_inter"], header["pixdim"][4] = slope, 1, 0
    with Path("x.nii").open("wb") as file:
        header.write_to(file)
        file.write(np.full(24, 3, f"{order}i2").tobytes())
    np.testing.assert_array_equal(
        open_image("x.nii.gz", "-i").read_volume(), np.full((2, 3, 4), expected)
    )


def test_grids_are_compared_by_affine_and_conflicting_forms_are_reported(caplog):
    save_image("data", np.ones((4, 4, 4, 2)))
    save_image("flipped", np.ones((4, 4, 4)), AFFINE * [-1, 1, 1, 1])
    with pytest.raises(InputError, match=r"another grid.*\[-3 0 0.*\[3 0 0"):
        open_image("flipped", "-m", open_image("data", "-i"))
    torn = nib.Nifti1Image(np.ones((4, 4, 4), np.float32), AFFINE)
    torn.set_qform(np.eye(4), 1, update_affine=False)
    nib.save(torn, "torn.nii")
    np.testing.assert_array_equal(open_image("torn", "-i").grid.affine, AFFINE)
    assert "sform and qform" in caplog.text


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[: len(b) // 2],
        lambda b: b[:-6] + b"\0" * 6,
        lambda b: b[:900] + b[1000:],
    ],
)
def test_damaged_images_are_rejected(damage, rng):
    save_image("x", rng.normal(size=(8, 8, 8, 3)))
    Path("x.nii.gz").write_bytes(damage(Path("x.nii.gz").read_bytes()))
    with pytest.raises(InputError, match=r"x\.nii\.gz"):
        open_image("x", "-i").read_array()


def test_absurd_headers_and_ambiguous_names_are_rejected():
    header = nib.Nifti1Header()
    header.set_data_shape((900, 900, 900, 900))
    with Path("x.nii").open("wb") as file:
        header.write_to(file)
    with pytest.raises(InputError, match="too small for its shape"):
        open_image("x", "-i")
    save_image("x", np.ones((2, 2, 2)))
    with pytest.raises(InputError, match="ambiguous"):
        open_image("x", "-i")


@pytest.mark.parametrize(
    "text",
    [
        "1 0.5\n-2 30\n",
        "\ufeff1\t0.5\t\r\n\r\n-2\t3e1\t\r\n",
        "My design\na,b\n1,0.5\n,\n-2, 30",
        '"1";"0,5"\r-2;30\r',
        "1 0,5\n-2 30 # a remark\n",
        "/NumWaves\t2\n/NumPoints 2\n/PPheights 1 1\n\n/Matrix\n1.0e+00\t5.0E-01 \n-2 30\n",
    ],
)
def test_matrix_formats_give_the_same_values(text):
    Path("m").write_bytes(text.encode())
    np.testing.assert_array_equal(read_matrix("m", "--basis"), [[1, 0.5], [-2, 30]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1 2\n3\n", "line 2: expected 2 numbers"),
        (b"1 x\n3 4\n", "line 1: expected a number, found 'x'"),
        (b"a b c\nabout 0.1 0.2 0.3\n1 2 3\n", "line 2: expected a number, found 'about'"),
        (b"#DIV/0!\t2\n3\t4\n", "line 1: expected a number, found '#DIV/0!'"),
        (b"1\n#N/A\n3\n", "line 2: expected a number, found '#N/A'"),
        (b"1,234;5\n", "thousands"),
        (b"/NumPoints 3\n/Matrix\n1\n2\n", "declares"),
        (b"", "no rows"),
        ("1 2".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_ambiguous_matrices_name_the_cause(content, message):
    Path("m").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_matrix("m", "--basis")


@pytest.mark.parametrize(
    "text",
    [
        "volume_type\nlabel\ncontrol\n",
        '\ufeffScan 1\r\n"Volume_Type" \r\nLabel \r\n\r\nCONTROL',
        "n,volume_type\n1,label\n2,control\n,\n",
    ],
)
def test_table_formats_give_the_same_values(text):
    Path("t").write_bytes(text.encode())
    assert read_column("t", "list", "volume_type") == ["label", "control"]


@pytest.mark.parametrize(
    "text",
    [
        "--casl --data='a b' # why\n--tau=1.4",
        "\ufeff# why\r\ncasl\r\n\r\ndata = a b\r\ntau=1.4 # why",
    ],
)
def test_option_file_syntaxes_give_the_same_flags(text):
    Path("o").write_bytes(text.encode())
    assert read_option_file("o", "-@") == ["--casl", "--data=a b", "--tau=1.4"]


def test_sidecars_are_inherited_and_slices_may_run_backwards():
    files = {
        "dataset_description": {},
        "asl": {"A": 1, "B": 1, "SliceTiming": [0, 0.2, 0.1], "SliceEncodingDirection": "j-"},
        "sub-2_asl": {"A": 9},
        "sub-1/sub-1_asl": {"B": 2},
    }
    Path("sub-1").mkdir()
    for name, content in files.items():
        Path(f"{name}.json").write_text(json.dumps(content))
    sidecar = Sidecar.from_image_path(Path("sub-1/sub-1_run-1_asl.nii.gz"))
    assert (sidecar.get_number("A"), sidecar.get_number("B")) == (1, 2)
    assert sidecar.get_slice_times((5, 3, 4), None).tolist() == [[[0.1], [0.2], [0.0]]]


def create_directory(*, overwrite):
    return OutputDirectory(Path("new/out"), OutputLayout("test"), ImageFormat(), overwrite)


def commit_images(names, draw=None, inputs=()):
    outputs, directory = OutputCollection(), create_directory(overwrite=True)
    for name in names:
        outputs.add_image(name, np.ones((2, 2, 2)), create_centred_grid((2, 2, 2), 1))
    with sources.track_inputs(), directory.lock():
        for path in inputs:
            open_image(path, "--in")
        directory.commit(outputs, {}, Runner(1), draw)


def read_output_files():
    return {
        str(path.relative_to("new/out")): path.read_bytes()
        for path in Path("new/out").rglob("*")
        if path.is_file()
    }


def test_rerun_removes_only_stale_outputs():
    commit_images(["a", "old/b", "read"])
    Path("new/out/theirs.txt").write_text("mine")
    Path("outside.txt").write_text("mine")
    stored = Path("new/out/bayesimg-test.json")
    stored.write_text(stored.read_text().replace('"a.nii.gz"', '"../../outside.txt"'))
    commit_images(["a"], inputs=[Path("new/out/read.nii.gz")])
    assert sorted(read_output_files()) == [
        "a.nii.gz",
        "bayesimg-test.json",
        "read.nii.gz",
        "theirs.txt",
    ]
    assert Path("outside.txt").exists() and not Path("new/out/old").exists()


def test_a_failure_while_writing_changes_nothing():
    def full_disk(*_):
        raise OSError("No space left on device")

    with pytest.raises(OSError):
        commit_images(["a"], full_disk)
    assert not Path("new").exists()
    commit_images(["a"])
    before = read_output_files()
    with pytest.raises(OSError):
        commit_images(["b"], full_disk)
    assert read_output_files() == before


@pytest.mark.parametrize("failure_index", range(3))
@pytest.mark.parametrize("exception", [KeyboardInterrupt, OSError])
def test_interrupted_renames_are_completed(exception, failure_index, monkeypatch):
    commit_images(["a", "old/b"])
    moves, replace = itertools.count(), Path.replace

    def failing(path, target):
        if next(moves) == failure_index:
            raise exception
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(exception):
        commit_images(["a", "new/c"])
    if exception is OSError:
        assert "bayesimg-test.json" not in read_output_files()
        directory = create_directory(overwrite=False)
        with pytest.raises(InputError, match="exists"), directory.lock():
            pass
    assert sorted(read_output_files()) == ["a.nii.gz", "bayesimg-test.json", "new/c.nii.gz"]


@pytest.mark.parametrize("plan", ["{", '{"names": [], "leftovers": ["../mine"]}'])
def test_damaged_rename_plan_is_rejected(plan):
    commit_images(["a"])
    Path("new/mine").touch(), Path("new/out/bayesimg-test.pending").mkdir()
    Path("new/out/bayesimg-test.pending/.plan.json").write_text(plan)
    with pytest.raises(InputError, match="plan is corrupt"):
        commit_images(["a"])
    assert Path("new/mine").exists()


def test_only_z_statistics_have_z_score_intent():
    commit_images(["zstat1", "stats/zfstat12", "cope1", "thresh_zstat1"])
    intents = {p.name: nib.load(p).header.get_intent()[0] for p in Path("new").rglob("*.gz")}
    assert {name for name in intents if intents[name] == "z score"} == {
        "zstat1.nii.gz",
        "zfstat12.nii.gz",
    }
