"""The worked examples of docs/model-selection.md, on smaller studies."""

import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import ROOT, load_image, save_image
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from bayesimg.models.surprise import compute_surprise

SUBJECTS = [f"study/sub-0{number}" for number in range(1, 9)]
GLM = "bayesimg-glm --mask=study/regions --prior=shrinkage --jobs=1"


def run_script(command):
    name, *argv = shlex.split(command)
    with mock.patch.object(sys, "argv", [name, *argv]):
        runpy.run_path(str(ROOT / "scripts" / name), run_name="__main__")


def compare_models(shell, models):
    """Return the command, and each region's mean exceedances."""
    command = f"bayesimg-bms --evidence {' '.join(f'{m}=study/sub-*/{m}' for m in models)} -o out"
    shell.assert_succeeds(command)
    exceedances, regions = load_image("out/exceedance"), load_image("study/regions")
    return command, np.array([exceedances[regions == k].mean(axis=0) for k in (1, 2, 3)])


@given(st.lists(st.integers(0, 3), min_size=2, max_size=40).filter(lambda s: len(set(s)) > 1))
def test_surprise_without_decay_sums_to_dirichlet_evidence(stimuli):
    counts = np.unique_counts(stimuli).counts
    evidence = special.gammaln([len(counts), *counts + 1]).sum() - special.gammaln(
        np.sum(counts + 1)
    )
    assert compute_surprise(stimuli, np.inf).sum() == pytest.approx(-evidence / np.log(2))


def test_surprise_script_sorts_by_onset_and_decays_counts(shell, capsys):
    Path("e.csv").write_text("Onset,Stimulus\n9,b\n1,A\n3,n/a\n5,a\n")
    run_script("surprise e.csv --half-life=1")
    cells = [command.split("\t")[2] for command in capsys.readouterr().out.splitlines()]
    assert cells[0] == "surprise" and cells[3] == "n/a"
    assert 2 ** -np.array(cells)[[2, 4, 1]].astype(float) == pytest.approx([1 / 2, 2 / 3, 1 / 3.5])
    with pytest.raises(SystemExit, match="half-life above 0"):
        run_script("surprise e.csv --half-life=0")


def test_half_lives_are_identified_and_mismatched_data_rejected(shell, capsys):
    run_script("simulate-study surprise study --subjects=8 --voxel-size=25 --seed=1")
    for subject in SUBJECTS:
        for name, half_life in (("short", 4), ("long", 64)):
            run_script(f"surprise {subject}/events.tsv --half-life={half_life}")
            Path(f"{subject}/{name}.tsv").write_text(capsys.readouterr().out)
            shell.assert_succeeds(
                f"{GLM} -i {subject}/bold --events={subject}/{name}.tsv --modulator=surprise -o {subject}/{name}"
            )
        shell.assert_succeeds(
            f"{GLM} -i {subject}/bold --events={subject}/events.tsv -o {subject}/neither"
        )
    command, exceedances = compare_models(shell, ["short", "long", "neither"])
    assert (exceedances.diagonal()[:2] > 0.95).all()
    # Local scales shrink a null regressor to 0, so nested models have Bayes factors near 1 there.
    assert exceedances[2].max() < 2 / 3
    assert not np.isin(load_image("out/winner")[load_image("study/regions") == 3], [1, 2]).any()

    save_image("scaled", 1.001 * load_image(f"{subject}/bold"), np.diag([25, 25, 25, 1]))
    refit = f"{GLM} --events={subject}/events.tsv -o {subject}/neither --overwrite"
    for flags, phrase in (
        ("-i scaled --tr=2", "differ in their scans"),
        (f"-i {subject}/bold --high-pass=64", "differ in their nuisance"),
        (f"-i {subject}/bold --prior=flat", "proper prior"),
    ):
        shell.assert_succeeds(f"{refit} {flags}")
        shell.assert_fails(f"{command} --overwrite --same-data", "sub-08/neither", phrase)


def test_each_region_selects_its_basis(shell):
    run_script("simulate-study basis study --subjects=8 --voxel-size=25 --seed=1")
    bases = ["canonical", "derivative", "gamma", "fir"]
    for subject in SUBJECTS:
        for basis in bases:
            shell.assert_succeeds(
                f"{GLM} -i {subject}/bold --events={subject}/events.tsv --basis={basis} -o {subject}/{basis}"
            )
    assert compare_models(shell, bases)[1].argmax(axis=1).tolist() == [0, 1, 2]
