from pathlib import Path

import numpy as np
import pytest
from helpers import load_image

from bayesimg.analyses.dualecho import fit_echoes
from bayesimg.simulation.dualecho import EXPERIMENT, simulate_dual_echo
from bayesimg.simulation.noise import draw_voxelwise_ar1_noise

FIT = "bayesimg-fit --model=dualecho --mask=sim/dualecho/mask --events=sim/dualecho/events.tsv"
ECHOES = "--data=sim/dualecho/echo1 --data2=sim/dualecho/echo2"


def fit_separate_glms(echoes):
    """Estimate flow's relative change from the first echo, and BOLD from the second."""
    first, second = (np.linalg.lstsq(EXPERIMENT.design, echo)[0] for echo in echoes)
    return first[3] / first[0], -second[1] / second[0] / EXPERIMENT.echo_times[1]


def test_joint_fit_is_calibrated_and_more_accurate_than_separate_glms(rng):
    echoes, truth = simulate_dual_echo(rng, np.ones(2000), 2.0)
    result = fit_echoes(echoes[0].T, echoes[1].T, EXPERIMENT)
    for name, expected in truth.items():
        assert (
            0.9 < np.mean(np.abs(result.mean(name) - expected) < 1.96 * result.sd(name)) < 0.98
        ), name
    flow, bold = fit_separate_glms(echoes)
    true_flow = truth["dflow1"] / truth["static"]
    joint_flow = result.mean("dflow1") / result.mean("static")
    assert np.linalg.norm(joint_flow - true_flow) < np.linalg.norm(flow - true_flow)
    errors = [np.linalg.norm(x - truth["dr2star1"]) for x in (result.mean("dr2star1"), bold)]
    assert errors[0] < 0.7 * errors[1]


def test_second_echo_with_independent_noise_reduces_flow_error(rng):
    clean, truth = simulate_dual_echo(rng, np.ones(500), 0.0)
    echoes = clean + 2 * draw_voxelwise_ar1_noise(rng, (120, 2, 500)).swapaxes(0, 1)
    result = fit_echoes(echoes[0].T, echoes[1].T, EXPERIMENT)
    flows = result.mean("dflow1"), fit_separate_glms(echoes)[0] * truth["static"]
    joint, separate = (np.linalg.norm(flow - truth["dflow1"]) for flow in flows)
    assert joint < 0.93 * separate


def test_evidence_refers_to_unwhitened_echoes(rng):
    echoes, _ = simulate_dual_echo(rng, np.ones(20), 2.0)
    evidence = fit_echoes(echoes[0].T, echoes[1].T, EXPERIMENT).get_log_evidence_map()
    # A gain on one echo is absorbed by R2*, so the evidence changes only by its Jacobian.
    scaled_evidence = fit_echoes(echoes[0].T, 0.8 * echoes[1].T, EXPERIMENT).get_log_evidence_map()
    assert scaled_evidence - evidence == pytest.approx(np.full(20, -120 * np.log(0.8)), abs=1)


def test_command_recovers_task_effects_and_validates_input(shell):
    shell.assert_succeeds("bayesimg simulate fit -o sim --voxel-size=12 --noise=0.5")
    shell.assert_succeeds(f"{FIT} {ECHOES} --te1=9 --te2=0.03 --save-model-fit --output=out")
    mask = load_image("sim/dualecho/mask") > 0
    for name in ("dflow1", "dr2star1", "r2star"):
        estimate, expected = (
            load_image(f"out/mean_{name}"),
            load_image(f"sim/dualecho/truth/{name}"),
        )
        assert np.corrcoef(estimate[mask], expected[mask])[0, 1] > 0.98
    assert load_image("out/modelfit")[..., 120:] == pytest.approx(
        load_image("sim/dualecho/echo2"), abs=6
    )
    command = f"{FIT} --output=bad"
    shell.assert_fails(f"{command} {ECHOES} --te1=30 --te2=9", "echo times of up to")
    shell.assert_fails(f"{command} {ECHOES} --te1=9", "--te2")
    shell.assert_fails(f"{command} {ECHOES} --te1=9 --te2=30 --slice-time-ref=2", "within the TR")
    shell.assert_fails(f"{command} {ECHOES} --te1=9 --te2=30 --iaf=ct", "check --iaf")
    swapped = "--data=sim/dualecho/echo2 --data2=sim/dualecho/echo1"
    shell.assert_fails(f"{command} {swapped} --te1=9 --te2=30", "shorter echo")
    Path("sim/dualecho/echo2.json").write_text('{"EchoTime": 0.03}')
    shell.assert_fails(f"{command} {ECHOES} --te1=9 --te2=20", "--te2", "EchoTime")
    shell.assert_succeeds(f"{FIT} {ECHOES} --te1=9 --output=sidecar")
    np.testing.assert_array_equal(load_image("sidecar/mean_r2star"), load_image("out/mean_r2star"))
