import json

import nibabel as nib
import numpy as np
import pytest

from bayesimg.errors import InputError
from bayesimg.io.images import open_image
from bayesimg.io.timing import read_timing

CLUSTERED_ONSETS = [0, 1, 9, 10]


@pytest.fixture
def open_run(tmp_path):
    def write_and_open(step=2.0, units="sec", toffset=0.0, **fields):
        image = nib.Nifti1Image(np.zeros((2, 2, 2, 4), np.float32), np.eye(4))
        image.header.set_xyzt_units("mm", units)
        image.header["pixdim"][4], image.header["toffset"] = step, toffset
        nib.save(image, tmp_path / "sub-1_bold.nii")
        (tmp_path / "sub-1_bold.json").write_text(json.dumps(fields))
        return open_image(tmp_path / "sub-1_bold", "`data`")

    return write_and_open


@pytest.mark.parametrize(
    ("metadata", "arguments", "expected_times"),
    [
        ({"step": 720, "units": "msec"}, {}, [0, 0.72, 1.44, 2.16]),
        ({"step": 1, "RepetitionTime": 3}, {}, [0, 3, 6, 9]),
        ({"step": 2000, "RepetitionTime": 2}, {}, [0, 2, 4, 6]),
        ({"RepetitionTime": 3}, {"tr": 2}, [0, 2, 4, 6]),
        ({"StartTime": 0.5, "SliceTimingCorrected": True}, {}, [0.5, 2.5, 4.5, 6.5]),
        ({"StartTime": 0.5}, {"slice_time_ref": 0.5}, [1, 3, 5, 7]),
        ({"step": 2000, "units": "msec", "toffset": 500}, {}, [0.5, 2.5, 4.5, 6.5]),
        ({"SliceTiming": [0, 1]}, {}, [0.5, 2.5, 4.5, 6.5]),
        ({"SliceTiming": [0, 1]}, {"slice_time_ref": 0}, [0, 2, 4, 6]),
        ({"DelayTime": 1}, {"slice_time_ref": 0.25}, [0.5, 2.5, 4.5, 6.5]),
        ({"DelayAfterTrigger": 3, "NumberOfVolumesDiscardedByUser": 4}, {}, [0, 2, 4, 6]),
        ({"VolumeTiming": [0, 3, 6, 9]}, {}, [0, 3, 6, 9]),
    ],
)
def test_regular_volume_times(open_run, caplog, metadata, arguments, expected_times):
    assert read_timing(open_run(**metadata), **arguments).times == pytest.approx(expected_times)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    "fields",
    [{"AcquisitionDuration": 0.8}, {"FrameAcquisitionDuration": 0.8}, {"SliceTiming": [0, 0.4]}],
)
def test_slice_time_ref_is_fraction_of_acquisition_under_volume_timing(open_run, fields):
    image = open_run(VolumeTiming=CLUSTERED_ONSETS, **fields)
    timing = read_timing(image, slice_time_ref=0.5, allow_irregular=True)
    assert timing.times == pytest.approx([0.4, 1.4, 9.4, 10.4])


def test_image_without_path_uses_header_timing():
    image = nib.Nifti1Image(np.zeros((2, 2, 2, 4), np.float32), np.eye(4))
    image.header.set_xyzt_units("mm", "sec")
    image.header["pixdim"][4], image.header["toffset"] = 2, 0.5
    assert read_timing(open_image(image, "`data`")).times == pytest.approx([0.5, 2.5, 4.5, 6.5])


def test_irregular_times_are_rejected_by_default(open_run):
    with pytest.raises(InputError, match=r"VolumeTiming.*multiples of one TR"):
        read_timing(open_run(VolumeTiming=CLUSTERED_ONSETS))


@pytest.mark.parametrize(
    ("metadata", "arguments", "pattern"),
    [
        ({"units": "unknown"}, {}, "give `tr`"),
        ({"step": 720}, {}, "header.*milliseconds"),
        ({"RepetitionTime": 2000}, {}, "RepetitionTime.*milliseconds"),
        ({"SliceTimingCorrected": True}, {}, "SliceTimingCorrected.*`slice_time_ref`"),
        ({"SliceTiming": [0, 1000]}, {}, "SliceTiming.*1000"),
        ({"StartTime": 8}, {}, "StartTime.*found 8"),
        ({"toffset": 8}, {}, "toffset.*found 8"),
        ({"DelayTime": 6}, {}, "DelayTime.*found 6"),
        ({"DelayTime": 1.5}, {"slice_time_ref": 0.5}, "at most 0.25.*DelayTime"),
        ({"VolumeTiming": [0, 1, 2]}, {}, "4 volumes, found 3"),
        ({"VolumeTiming": [0, 2, 1, 3]}, {}, "VolumeTiming.*increasing"),
        ({"VolumeTiming": [0, 1000, 9000, 10000]}, {}, "VolumeTiming.*seconds"),
        ({"VolumeTiming": CLUSTERED_ONSETS}, {"tr": 2}, "VolumeTiming.*`tr`"),
        ({"VolumeTiming": CLUSTERED_ONSETS, "RepetitionTime": 1}, {}, "RepetitionTime"),
        ({"VolumeTiming": CLUSTERED_ONSETS}, {"slice_time_ref": 0.5}, "AcquisitionDuration"),
    ],
)
def test_invalid_timing_field_is_named_in_error(open_run, metadata, arguments, pattern):
    with pytest.raises(InputError, match=pattern):
        read_timing(open_run(**metadata), **arguments, allow_irregular=True)


def test_conflicting_trs_are_reported_with_both_sources(open_run, caplog):
    assert read_timing(open_run(RepetitionTime=3)).tr == 3
    assert "3 s by RepetitionTime in sub-1_bold.json, but 2 s by the header" in caplog.text
    assert read_timing(open_run(RepetitionTime=2), tr=2.5).tr == 2.5
    assert "2.5 s by `tr`, but 2 s by RepetitionTime" in caplog.text


def test_phase_series_is_rejected(open_run):
    path = open_run().path
    phase_path = path.rename(path.with_name("sub-1_part-phase_bold.nii"))
    with pytest.raises(InputError, match="expected a magnitude series"):
        read_timing(open_image(phase_path, "`data`"))
