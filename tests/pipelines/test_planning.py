"""The metadata check, the matching of field maps, and Stats Models, on images that are not read."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from bayesimg.errors import InputError
from bayesimg.pipelines.arguments import BidsArguments
from bayesimg.pipelines.group_design import Participants
from bayesimg.pipelines.planning import plan_study
from bayesimg.pipelines.stats_model import read_stats_model

READOUT = {"PhaseEncodingDirection": "j-", "TotalReadoutTime": 0.03}
ECHOES = {"EchoTime1": 0.005, "EchoTime2": 0.00746}
EVENTS = "onset\tduration\ttrial_type\n4\t10\tface\n24\t10\thouse\n44\t10\tface\n"
ROOT = Path("study.v1")


def write_text(name, content):
    (ROOT / name).parent.mkdir(parents=True, exist_ok=True)
    (ROOT / name).write_text(content if isinstance(content, str) else json.dumps(content))


def write_scan(directory, name, volume_count=1, **sidecar):
    stem = f"{directory}/{'_'.join(directory.split('/')[:-1])}_{name}"
    write_text(f"{stem}.json", sidecar)
    nib.save(
        nib.Nifti1Image(np.zeros((4, 4, 3, volume_count), np.uint8), np.eye(4)),
        ROOT / f"{stem}.nii.gz",
    )


def write_phase_difference(directory, name="", **sidecar):
    write_scan(f"{directory}/fmap", f"{name}phasediff", **ECHOES | sidecar)
    write_scan(f"{directory}/fmap", f"{name}magnitude1")


@pytest.fixture(autouse=True)
def study(shell):
    write_text("dataset_description.json", {"Name": "test"})
    write_text("task-a_bold.json", {"RepetitionTime": 2, **READOUT})
    write_text("task-a_events.tsv", EVENTS)
    for subject in ("sub-01", "sub-02", "sub-03"):
        write_scan(f"{subject}/anat", "T1w")
        write_scan(f"{subject}/func", "task-a_bold", 30)


def plan_subject(**options):
    arguments = BidsArguments(bids_directory=str(ROOT), output_directory="out", **options)
    return plan_study(arguments, Path("out").absolute()).subjects[-1]


def get_field_step(subject, name="task-a_bold-register"):
    assert subject.problems == []
    return subject.graph.steps[name].arguments["inputs"]["fmap"].step


def test_dry_run_lists_selected_steps_and_writes_nothing(shell):
    output = shell.assert_succeeds(
        f"bayesimg-bids {ROOT} out group --dry-run --participant-label sub-01 03"
    )
    assert [line for line in output.splitlines() if line[:4] == "sub-"] == ["sub-01", "sub-03"]
    assert output.count("task-a_glm") == 2
    assert not Path("out").exists()


def test_shards_divide_the_subjects(shell):
    for shard, expected in (("1/2", ["sub-01", "sub-03"]), ("2/2", ["sub-02"]), ("4/4", [])):
        output = shell.assert_succeeds(
            f"bayesimg-bids {ROOT} out participant --dry-run --shard={shard} --resume"
        )
        assert [line for line in output.splitlines() if line[:4] == "sub-"] == expected


def test_all_problems_are_reported_before_any_work(shell):
    write_scan("sub-01/func", "task-a_bold", 30, RepetitionTime=2000, SliceTiming=[0, 1])
    write_phase_difference("sub-02", IntendedFor="func/sub-02_task-a_bold.nii.gz", EchoTime2=None)
    (link := ROOT / "sub-03/anat/sub-03_T1w.nii.gz").unlink()
    link.symlink_to("annex/missing")
    process = shell.run(f"bayesimg-bids {ROOT} out participant")
    assert process.returncode == 1
    for phrase in ("3 subject(s)", "found 2000", "lists 2 times", "EchoTime2", "datalad get"):
        assert phrase in process.stderr
    assert not Path("out").exists()


def test_failed_subjects_are_listed_with_their_causes(shell):
    (ROOT / "sub-01/anat/sub-01_T1w.nii.gz").write_text("corrupt")
    (ROOT / "sub-02/anat/sub-02_T1w.nii.gz").unlink()
    process = shell.run(f"bayesimg-bids {ROOT} out group --skip-invalid --participant-label 01 02")
    assert process.returncode == 1
    for text in (process.stderr, Path("out/index.html").read_text()):
        assert "sub-01: cannot read" in text and "expected a T1w" in text
    assert not Path("out/group").exists()
    shell.assert_fails(
        f"bayesimg-bids {ROOT} out group --participant-label 01 --fwhm=8", "--fwhm 5.0"
    )


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (f"{ROOT}/sub-01 group", "overlaps the raw data"),
        ("out group --participant-label=04", "found 04"),
        ("out group --task=b", "found b"),
        ("out group --contrast='face - car'", "fits no task"),
        ("out group --covariates=age", "participants.tsv"),
        ("out group --group-contrast='a - b'", "--covariates"),
        ("out group --shard=1/2", "participant level"),
    ],
)
def test_invalid_option_is_named(shell, arguments, phrase):
    shell.assert_fails(f"bayesimg-bids {ROOT} {arguments}", phrase)


def test_identifier_takes_precedence_over_intention():
    write_phase_difference(
        "sub-03", "acq-x_", IntendedFor="bids::sub-03/func/sub-03_task-a_bold.nii.gz"
    )
    write_phase_difference("sub-03", "acq-y_", B0FieldIdentifier="y")
    assert "acq-x" in get_field_step(plan_subject()).arguments["magnitude"].path.name
    write_scan("sub-03/func", "task-a_bold", 30, B0FieldSource="y")
    assert "acq-y" in get_field_step(plan_subject()).arguments["magnitude"].path.name


def test_single_opposite_scan_is_paired_with_its_target():
    target = "func/sub-03_task-a_bold.nii.gz"
    write_scan(
        "sub-03/fmap", "dir-PA_epi", IntendedFor=target, **READOUT | {"PhaseEncodingDirection": "j"}
    )
    scans = get_field_step(plan_subject()).arguments["scans"]
    assert [scan["readout"]["PhaseEncodingDirection"] for scan in scans] == ["j-", "j"]
    write_scan("sub-03/fmap", "dir-PA_epi", IntendedFor=target, **READOUT)
    assert "expected opposite" in plan_subject().problems[0]


@pytest.mark.parametrize(
    ("targets", "phrase"),
    [
        ([None], "assigned to no scan"),
        (["task-b"], "does not exist"),
        (["task-a"] * 2, "expected one field map"),
    ],
)
def test_ambiguous_field_map_is_a_problem(targets, phrase):
    for run, target in enumerate(targets, 1):
        write_phase_difference(
            "sub-03", f"run-{run}_", IntendedFor=target and f"func/sub-03_{target}_bold.nii.gz"
        )
    assert phrase in plan_subject().problems[0]
    assert plan_subject(ignore=("fieldmaps",)).problems == []


def test_sessions_share_a_t1_and_runs_share_a_glm():
    write_scan("sub-04/ses-1/anat", "T1w")
    for session, run in ((1, 1), (1, 2), (2, 1)):
        write_scan(f"sub-04/ses-{session}/func", f"task-a_run-{run}_bold", 30)
    steps = plan_subject().graph.steps
    assert [len(steps[f"ses-{k}_task-a_glm"].arguments["data"]) for k in (1, 2)] == [2, 1]
    assert [name for name in steps if name.endswith("warp")] == ["ses-1_T1w-warp"]


def test_table_without_events_gives_no_glm():
    write_text("task-a_events.tsv", "onset\tduration\ttrial_type\n")
    subject = plan_subject()
    assert "task-a_glm" not in subject.graph.steps
    assert (subject.problems, subject.warnings) == (
        [],
        ["sub-03_task-a has no events, so no GLM is fitted"],
    )


def test_multi_echo_bold_is_rejected():
    for echo in (1, 2):
        write_scan("sub-03/func", f"task-a_run-2_echo-{echo}_bold", 30)
    assert "multi-echo" in plan_subject().problems[0]


def write_model(run_changes=None, dataset_changes=None):
    conditions = ["trial_type.face", "trial_type.house"]
    run = {
        "Level": "Run",
        "Name": "run",
        "GroupBy": ["run", "subject"],
        "Model": {
            "X": ["trial_type.*", "trans_*", 1],
            "HRF": {"Variables": ["trial_type.*"], "Model": "spm"},
        },
        "Contrasts": [
            {"Name": "both", "ConditionList": conditions, "Weights": ["1/2", 0.5], "Test": "t"}
        ],
    }
    dataset = {
        "Level": "Dataset",
        "Name": "group",
        "GroupBy": ["contrast"],
        "Transformations": {"Instructions": [{"Name": "Demean", "Input": ["age"]}]},
        "Model": {"X": ["sex.*", "age"]},
        "Contrasts": [
            {"Name": "sex", "ConditionList": ["sex.M", "sex.F"], "Weights": [1, -1], "Test": "t"}
        ],
    }
    write_text(
        "model.json", {"Nodes": [run | (run_changes or {}), dataset | (dataset_changes or {})]}
    )
    return str(ROOT / "model.json")


def test_stats_model_gives_both_designs():
    arguments = plan_subject(model=write_model()).graph.steps["task-a_glm"].arguments
    assert (arguments["conditions"], arguments["confound_columns"]) == (
        ["trial_type.*"],
        ["trans_*"],
    )
    assert arguments["contrasts"]["both"].count("0.50") == 2
    write_text(
        "participants.tsv",
        "participant_id\tage\tsex\nsub-03\t40\tM\nsub-01\t20\tF\nsub-02\t30\tM\n",
    )
    [node] = read_stats_model(write_model()).dataset_nodes
    design = Participants(ROOT).build_model_design(
        node, ["sub-01", "sub-02", "sub-03"], ["both"] * 3
    )
    matrix, weights = (
        np.loadtxt(text.splitlines(), comments="/") for text in design.files.values()
    )
    np.testing.assert_array_equal(matrix, [[1, 0, -10], [0, 1, 0], [0, 1, 10]])
    np.testing.assert_array_equal(weights, [-1, 1, 0])


@pytest.mark.parametrize(
    ("run_changes", "dataset_changes", "phrase"),
    [
        (
            {"Transformations": {"Instructions": [{"Name": "Threshold", "Input": "rt"}]}},
            {},
            "Threshold",
        ),
        ({"Model": {"X": ["a.b"], "HRF": {"Variables": ["a.b"], "Model": "glover"}}}, {}, "glover"),
        ({"Model": {"X": [1], "Formula": "1"}}, {}, "Formula"),
        ({}, {"GroupBy": ["contrast", "sex"]}, "sex"),
        ({"Model": {}}, {}, "'X'"),
    ],
)
def test_unsupported_model_is_rejected_by_name(run_changes, dataset_changes, phrase):
    with pytest.raises(InputError, match=phrase):
        read_stats_model(write_model(run_changes, dataset_changes))


def test_reconstructions_of_one_run_are_not_fitted_together():
    write_scan("sub-03/func", "task-a_rec-moco_bold", 30)
    assert "two versions of one" in plan_subject().problems[0]


def test_selected_confounds_still_censor_non_steady_volumes():
    step = plan_subject(confound_columns=("csf",)).graph.steps["task-a_glm"]
    assert step.arguments["confound_columns"] == ("csf", "non_steady_state_outlier*")


def test_contrast_enhanced_t1_is_not_averaged_with_a_plain_one():
    write_scan("sub-03/anat", "ce-gad_T1w")
    subject = plan_subject()
    assert subject.graph.steps["T1w-brainmask"].arguments["head"].path.name == "sub-03_T1w.nii.gz"
    assert "ce-gad" in subject.warnings[0]


def test_field_map_of_another_session_gives_a_warning():
    write_scan("sub-04/ses-1/anat", "T1w")
    write_phase_difference("sub-04/ses-1", B0FieldIdentifier="x")
    write_scan("sub-04/ses-2/func", "task-a_bold", 30, B0FieldSource="x")
    assert "of another session" in plan_subject().warnings[0]


def test_subject_that_the_study_lacks_gives_a_warning(shell):
    Path("out/work/sub-09").mkdir(parents=True)
    process = shell.run(f"bayesimg-bids {ROOT} out group --dry-run")
    assert "earlier derivatives of sub-09" in process.stdout


def test_spreadsheet_rows_are_matched_to_one_subject_each():
    write_text(
        "participants.tsv", "\ufeffParticipant_ID;age;sex\r\n3;40,5;m\r\n1;20;F\r\n2;29,5;M\r\n"
    )
    rows = (participants := Participants(ROOT)).select_rows(["sub-02", "sub-03", "sub-01"])
    np.testing.assert_array_equal(rows.get_numbers("age"), [29.5, 40.5, 20])
    [node] = read_stats_model(write_model()).dataset_nodes
    design = participants.build_model_design(node, ["sub-01", "sub-02", "sub-03"], ["both"] * 3)
    matrix = np.loadtxt(design.files["designfile"].splitlines(), comments="/")
    np.testing.assert_array_equal(matrix, [[1, 0, -10], [0, 1, -0.5], [0, 1, 10.5]])
    with pytest.raises(InputError, match="sub-01 and sub-1 match one row"):
        participants.select_rows(["sub-01", "sub-1"])


@pytest.mark.parametrize("name", ["sub-01", "index.html"])
def test_unrelated_files_in_the_output_directory_are_not_overwritten(shell, name):
    Path("out").mkdir()
    Path("out", name).write_text("unrelated")
    shell.assert_fails(f"bayesimg-bids {ROOT} out participant", f"found {name} without")
