"""Each option of fabber, xfibres, bedpostx and fast works, is logged or is rejected by name."""

from pathlib import Path

import numpy as np
import pytest
from helpers import (
    compute_buxton_signal,
    compute_diffusion_signal,
    create_gradient_table,
    load_image,
    load_provenance,
    save_image,
)

SHAPE = (4, 3, 2)
FIT = "bayesimg-fit --data=data --output=out --noise=white"
POLY = f"{FIT} --model=poly --degree=0"
ASLREST = f"{FIT} --model=aslrest --inctiss --infertiss --ti1=1.8 --ti2=2.6 --repeats=4 --tau=1.4"
XFIBRES = "bayesimg-fibres -k s/data -m s/nodif_brain_mask -b s/bvals -r s/bvecs --nj=20"

FABBER_IGNORED = """
    --simple-output --debug --dump-param-names --no-compat-output --gzip-log --data-order=interleave
    --save-mvn --save-mean --save-std --save-zstat --save-noise-mean --save-noise-std
    --save-free-energy --save-model-extras --print-free-energy --convergence=trialmode
    --min-fchange=0.01 --max-fchange=0.01 --max-trials=10 --allow-bad-voxels --ar1-cross-terms=none
    --spatial-speed=-1 --spatial-q1=10 --spatial-q2=1 --distance-measure=dist1
    --update-spatial-prior-on-first-iteration --mcsteps=0 --noise-pattern=1 --num-echoes=1
    --locked-noise-stdev=-1
"""
FABBER_REJECTED = """
    --listparams --descparams --listoutputs --evaluate --evaluate-params=p --evaluate-nt=3
    --evaluate-data=d --link-to-latest --data1=data --data2=data --mt1=2 --suppdata=data --mcsteps=2
    --output-only --noise-initial-prior=m --noise-initial-posterior=m --noise-pattern=12
    --locked-linear-from-mvn=m --locked-noise-stdev=2 --num-echoes=2 --save-free-energy-history
    --method=nlls --vb-init --lm --fwd-inital-posterior=m --continue-from-params=p
"""
ASLREST_IGNORED = """
    --forceconv --conv-delta=0.1 --auto-init-bat --bat-init=max --inferexch --inferdisp
    --incstattiss --2cpt-solution=slow --mtt=1 --hadamard=0 --pretisat=0 --dg=0
"""
ASLREST_REJECTED = """
    --disp=gauss --disp=sgauss --exch=simple --exch=2cpt --exch=spa --incpc --inferpc --septau
    --sepdisp --inferstattiss --pretisat=0.1 --calib --hadamard=8 --fullhad --walsh --skip1=2
    --NonHadamardMatrix --crush1=on --FA=35 --facorr --dg=0.02 --aif-leadscale=0.05
    --save-model-extras
"""
XFIBRES_IGNORED = [
    "--verbose --burnin_noard=0 --updateproposalevery=40 --nospat --nonlinear --cnonlinear",
    "-V --bn=0 --upe=40",
]
FAST_IGNORED = [
    "--init=15 --fixed=4 --fHard=0.02 --mixel=0.3 --verbose --pvestep=100",
    "-W 15 -O 4 -f 0.02 -R 0.3 -v",
]


def get_flag(option):
    return option.partition("=")[0]


@pytest.fixture
def fit_data(shell, rng):
    signal = 60 * compute_buxton_signal(np.repeat([1.8, 2.6], 4), 0.7, 1.4, continuous=False)
    save_image("data", rng.normal(signal, 0.1, (*SHAPE, 8)))


@pytest.fixture
def subject(shell, rng):
    b_values, vectors = create_gradient_table(30)
    signal = compute_diffusion_signal(
        b_values, vectors, np.array([0.5]), np.eye(3)[:1], 1.2e-3, 0.2
    )
    save_image("s/data", rng.normal(1000 * signal, 10, (*SHAPE, len(b_values))))
    save_image("s/nodif_brain_mask", np.ones(SHAPE))
    save_image("s/grad_dev", np.zeros((*SHAPE, 9)))
    np.savetxt("s/bvals", b_values)
    np.savetxt("s/bvecs", vectors)


@pytest.fixture
def labels(shell, rng):
    labels = np.repeat(np.arange(3), 6)[:, None, None] * np.ones((18, 10, 10), int)
    for name, means in (("t1", [100, 200, 300]), ("t2", [900, 500, 300])):
        save_image(name, rng.normal(np.take(means, labels), 5))
    for k in range(3):
        save_image(f"prior{k}", labels == k)
    return labels


@pytest.mark.parametrize(
    ("command", "options"),
    [(POLY, FABBER_IGNORED), (ASLREST, ASLREST_IGNORED)],
    ids=["core", "asl"],
)
def test_fabber_options_without_effect_are_logged(shell, fit_data, command, options):
    shell.assert_succeeds(f"{command} {options}")
    log = Path("out/logfile").read_text()
    assert [
        flag for flag in map(get_flag, options.split()) if f"{flag} has no effect" not in log
    ] == []


@pytest.mark.parametrize(
    ("command", "options"),
    [(POLY, FABBER_REJECTED), (ASLREST, ASLREST_REJECTED)],
    ids=["core", "asl"],
)
def test_unsupported_fabber_options_are_rejected_by_name(shell, fit_data, command, options):
    for option in options.split():
        shell.assert_fails(f"{command} {option}", get_flag(option))


def test_fabber_core_options_work(shell, fit_data):
    assert "vb" in shell.assert_succeeds("bayesimg-fit --listmethods").split()
    assert "poly" in shell.assert_succeeds("bayesimg-fit --listmodels").split()
    np.savetxt("design", np.arange(8) < 4)
    save_image("mask", np.arange(4)[:, None, None] * np.ones(SHAPE))
    save_image("centre", np.full(SHAPE, 3.0))
    Path("options").write_text("--model=linear --basis=design --add-ones-regressor\n")
    shell.assert_succeeds(
        f"{FIT} --optfile=options --mask=mask --method=vb --max-iterations=50 --spatial-dims=2 "
        "--prior-noise-stddev=0.1 --save-model-fit --save-residuals --save-var"
    )
    expected = load_image("data")[1:, ..., 4:].mean(axis=3)
    np.testing.assert_allclose(load_image("out/mean_Parameter_2")[1:], expected, rtol=1e-5)
    Path("out/paramnames.txt").rename("names")
    shell.assert_succeeds(
        f"{FIT} -f options --overwrite --continue-from-mvn=out/finalMVN --continue-from-params=names "
        "--param-spatial-priors=+I --image-prior2=centre --PSP_byname1=Parameter_2 "
        "--PSP_byname1_type=- --PSP_byname1_prec=1e12"
    )
    np.testing.assert_allclose(load_image("out/mean_Parameter_2"), 3, rtol=1e-5)


def test_aslrest_constants_set_their_priors(shell, fit_data):
    save_image("half", np.full(SHAPE, 0.5))
    shell.assert_succeeds(
        f"{ASLREST} --pvcorr --pvgm=half --pvwm=half --inferart --ardoff --incbat --inferbat "
        "--inct1 --inctau --exch=mix --iaf=diff --slicedt=0.01 --sliceband=0 --rpt1=4 --rpt2=4 "
        "--bat=0.8 --batwm=1.2 --batart=0.4 --batsd=0.2 --batartsd=0.1 --t1=1.4 --t1wm=1.0 "
        "--t1b=1.7 --lambda=0.95 --lambdawm=0.8 --disp=gamma --inferdisp --disp_prior_mean_1=2.5"
    )
    priors = load_provenance("out", "fit")["priors"]
    expected = {
        "delttiss": (0.8, 0.2),
        "deltwm": (1.2, 0.2),
        "deltblood": (0.4, 0.1),
        "tau": (1.4, 0),
        "T_1": (1.4, 0),
        "T_1wm": (1.0, 0),
        "T_1b": (1.7, 0),
        "disp1": (2.5, 0.316),
    }
    assert {name: (priors[name]["mean"], priors[name]["sd"]) for name in expected} == expected
    assert priors["fblood"]["type"] == "gaussian"


@pytest.mark.parametrize(
    "flags",
    [
        "-k s/data -m s/nodif_brain_mask -b s/bvals -r s/bvecs --ld=out --nf=2 --fudge=2 --bi=10 "
        "--nj=20 --se=2 --model=3 --gradnonlin=s/grad_dev",
        "--data=s/data --mask=s/nodif_brain_mask --bvals=s/bvals --bvecs=s/bvecs --logdir=out "
        "--nfibres=2 --fudge=2 --burnin=10 --njumps=20 --sampleevery=2 --model=3",
        "s --datafile=s/data --maskfile=s/nodif_brain_mask --bvals=s/bvals -o out -b 10 -model 3 "
        "--nf=2 --fudge=2 --nj=20 --se=2",
        "s --ld=out -n 2 -w 2 -b 10 -j 20 -s 2 -model 3 -g -c",
    ],
)
def test_xfibres_and_bedpostx_spellings_agree(shell, subject, flags):
    shell.assert_succeeds(
        f"bayesimg-fibres {flags} --forcedir --seed=5 --allard --f0 --ardf0 --Rmean=0.2 --Rstd=0.05"
    )
    settings = load_provenance("out", "fibres")["settings"]
    assert settings["schedule"] == {"burn_in": 10, "sweeps": 20, "thinning": 2}
    assert settings["seed"] == 5 and settings["variant"] == {
        "fibres": 2,
        "model": 3,
        "ard": [0, 1, 2],
        "ard_weight": 2,
        "f0": True,
        "ratio": [0.2, 0.05],
    }


def test_other_xfibres_options_are_applied_logged_or_rejected(shell, subject):
    for options, ignored_count in zip(XFIBRES_IGNORED, (6, 3), strict=True):
        shell.assert_succeeds(f"{XFIBRES} --forcedir --nf=2 --noard --rician --Rfudge=0 {options}")
        assert Path("logdir/logfile").read_text().count("has no effect") >= ignored_count
    settings = load_provenance("logdir", "fibres")["settings"]
    assert settings["rician"] and settings["variant"]["ard"] == []
    shell.assert_fails(f"{XFIBRES} --Rfudge=1", "--Rfudge")


@pytest.mark.parametrize(
    ("flags", "ignored_options", "ignored_count"),
    [
        (
            "--class=3 --type=1 --channels=1 --iter=4 --lowpass=30 --Hyper=0.2 --segments --Prior "
            "--out=out --manualseg=means",
            FAST_IGNORED[0],
            6,
        ),
        ("-n 3 -t 1 -S 1 -I 4 -l 30 -H 0.2 -g -P -o out -s means", FAST_IGNORED[1], 5),
    ],
)
def test_fast_spellings_agree(shell, labels, flags, ignored_options, ignored_count):
    np.savetxt("means", [100, 200, 300])
    np.savetxt("identity", np.eye(4))
    shell.assert_succeeds(
        f"bayesimg-segment {flags} {ignored_options} -p -b -B -a identity "
        "-A prior0 prior1 prior2 t1"
    )
    np.testing.assert_array_equal(load_image("out_seg_2"), labels == 2)
    np.testing.assert_allclose(
        load_image("out_restore") * load_image("out_bias"), load_image("t1"), rtol=1e-5
    )
    constants = load_provenance(".", "segment", "out_")["constants"]
    assert (constants["bias_length_mm"]["value"], constants["smoothness"]["value"]) == (45, 2)
    assert Path("out_logfile").read_text().count("has no effect") == ignored_count


def test_other_fast_options_are_applied_or_rejected(shell, labels):
    # fast lists the last image's means first.
    np.savetxt("means", [900, 500, 300, 100, 200, 300])
    for flag in ("-N", "--nobias"):
        shell.assert_succeeds(f"bayesimg-segment {flag} -b --nopve -s means -S 2 -o out t1 t2")
        assert np.all(load_image("out_bias_1") == 1) and not list(Path().glob("out_pve*"))
    np.testing.assert_array_equal(load_image("out_seg"), labels + 1)
    shell.assert_fails("bayesimg-segment -n 2 -A prior0 prior1 prior2 t1", "-A", "prior2")
