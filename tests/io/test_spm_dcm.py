"""The fields and defaults of SPM12's DCM.mat."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import io, sparse

from bayesimg.analyses.dcm import fit_dcm
from bayesimg.errors import InputError
from bayesimg.io.spm_dcm import read_spm_dcm
from bayesimg.models.network import NetworkForwardModel

SCAN_COUNT = 60
INPUT = (np.arange(16 * SCAN_COUNT) // 160 % 2).astype(float)
NOISE = np.random.default_rng(0).normal(0, 0.1, (SCAN_COUNT, 2))
MEANS = {
    "A": np.array([[0.1, 0], [0.3, -0.1]]),
    "B": np.zeros((2, 2)),
    "C": np.array([0.7, 0]),
    "D": np.zeros((2, 2, 0)),
    "transit": np.zeros(2),
    "decay": 0.0,
    "epsilon": 0.0,
}
VARIANCES = MEANS | {"A": np.array([[0.5, 0], [0.25, 2]]), "C": np.array([3.0, 0]), "decay": 0.125}


def build_cell_array(*items):
    cells = np.empty(len(items), object)
    for index, item in enumerate(items):
        cells[index] = item
    return cells


def vectorise_fields(fields):
    return np.concatenate([np.ravel(value, "F") for value in fields.values()])


@pytest.fixture
def read_dcm(tmp_path):
    """Return a function that reads a model of task -> V1 -> V5 with some fields replaced."""

    def write_and_read(**fields):
        dcm = {"a": np.tril(np.ones((2, 2))), "b": np.zeros((2, 2)), "c": np.array([1.0, 0])}
        dcm |= fields
        dcm["U"] = {"u": INPUT, "dt": 0.125, "name": build_cell_array("task")} | fields.get("U", {})
        dcm["Y"] = {"y": NOISE, "dt": 2.0, "name": build_cell_array("V1", "V5")} | fields.get(
            "Y", {}
        )
        io.savemat(tmp_path / "DCM.mat", {"DCM": dcm})
        return read_spm_dcm(tmp_path / "DCM.mat")

    return write_and_read


def get_variances(network):
    return dict(zip(network.parameter_names, np.diag(network.prior_covariance), strict=True))


def simulate_series(read_dcm):
    network, session, _ = read_dcm(options={"pE": MEANS})
    signal = NetworkForwardModel(network, session.stimulus, session.times.T, 0.04, exact=False)
    return signal(network.prior_mean[network.free_indices][None])[..., 0].T + NOISE


def test_absent_fields_take_spm_defaults(read_dcm):
    network, session, settings = read_dcm()
    assert get_variances(network) == {
        **dict.fromkeys(["V1 -> V1", "V1 -> V5", "V5 -> V5"], 1 / 64),
        "task -> V1": 1,
        **dict.fromkeys(["transit V1", "transit V5", "decay", "epsilon"], 1 / 256),
    }
    np.testing.assert_array_equal(
        network.unpack_parameters(network.prior_mean).A, [[0, 0], [1 / 128, 0]]
    )
    # A delay of 1 s is the eighth microtime bin, which starts at 7/8 s.
    np.testing.assert_array_equal(session.times[1], [2.875, 2.875])
    assert session.echo_time == 0.04 and np.all(session.confounds == 1)
    assert np.all(settings.noise.mean == 6) and np.all(settings.noise.variance == 1 / 128)


def test_zero_on_diagonal_fixes_self_connection_with_warning(read_dcm, caplog):
    network, *_ = read_dcm(a=np.array([[1.0, 0], [1, 0]]))
    assert "V5 -> V5" not in network.parameter_names and "V1 -> V1" in network.parameter_names
    assert "self-connection of V5" in caplog.text


def test_precision_and_values_of_b_and_c_set_prior_variances(read_dcm):
    fields = {"b": np.array([[0, 0], [0.5, 0]]), "c": np.array([4.0, 0])}
    variances = get_variances(read_dcm(**fields, options={"precision": np.log(8)})[0])
    names = ["V1 -> V1", "V1 -> V5", "V1 -> V5 by task", "task -> V1"]
    assert [variances[name] for name in names] == pytest.approx([1 / 8, 1 / 8, 0.5, 4])


@pytest.mark.parametrize("parent", ["options", "M"])
@pytest.mark.parametrize(
    "stored",
    [
        VARIANCES,
        vectorise_fields(VARIANCES),
        sparse.diags_array(vectorise_fields(VARIANCES)).tocsc(),
    ],
)
def test_prior_covariance_is_used_without_prior_mean(read_dcm, parent, stored):
    network, *_ = read_dcm(**{parent: {"pC": stored}})
    expected = {"V1 -> V1": 0.5, "V1 -> V5": 0.25, "V5 -> V5": 2, "task -> V1": 3, "decay": 0.125}
    assert get_variances(network) == expected
    assert network.unpack_parameters(network.prior_mean).A[1, 0] == 1 / 128


@pytest.mark.parametrize("stored", [MEANS, vectorise_fields(MEANS)])
def test_prior_mean_is_used_without_prior_covariance(read_dcm, stored):
    network, *_ = read_dcm(options={"pE": stored})
    np.testing.assert_array_equal(network.unpack_parameters(network.prior_mean).A, MEANS["A"])
    assert get_variances(network)["V1 -> V5"] == 1 / 64


def test_edited_fields_take_precedence_over_their_copies_in_m(read_dcm, caplog):
    copies = {"hE": np.full(2, 6.0), "TE": 0.04, "delays": np.full(2, 2.0)}
    _, session, settings = read_dcm(options={"hE": 3.0}, TE=0.03, M=copies)
    assert np.all(settings.noise.mean == 3) and session.echo_time == 0.03
    assert session.times[0, 0] == 1.875
    assert "DCM.options.hE differs from DCM.M.hE" in caplog.text


def test_maxnodes_confines_prior_to_principal_modes(read_dcm):
    network, session, _ = read_dcm(a=np.ones((2, 2)), options={"maxnodes": 1})
    mode = np.linalg.eigh(np.cov(session.series.T))[1][:, -1]
    direction = np.outer(mode, mode).ravel()
    expected = np.outer(direction, direction) / 64
    np.testing.assert_allclose(network.prior_covariance[:4, :4], expected, atol=1e-12)


@pytest.mark.parametrize(("region_count", "rank"), [(1, 1), (9, 64)])
def test_default_prior_of_single_region_and_of_large_network(read_dcm, rng, region_count, rank):
    a, series = np.ones((region_count, region_count)), rng.normal(size=(SCAN_COUNT, region_count))
    task = read_dcm(a=a, b=0 * a, c=np.eye(region_count)[0], Y={"y": series})
    covariance = task[0].prior_covariance[: a.size, : a.size]
    assert np.linalg.matrix_rank(covariance) == rank and np.trace(covariance) == pytest.approx(1)
    assert np.isfinite(fit_dcm(*task).probability).all()


def test_hidden_region_has_no_influence(read_dcm):
    series = simulate_series(read_dcm)
    fits = [
        fit_dcm(*read_dcm(Y={"y": series * [1, factor]}, options={"hidden": 2}))
        for factor in (0, -1)
    ]
    np.testing.assert_allclose(fits[0].posterior.mean, fits[1].posterior.mean, atol=0.02)
    assert fits[0].posterior.noise.variance[1] == pytest.approx(np.exp(4), rel=1e-3)
    assert fits[0].compute_variance_explained()[0] > 0.5
    network, session, settings = read_dcm(options={"hidden": 2})
    with pytest.raises(InputError, match=r"options\.hidden"):
        fit_dcm(network, session, replace(settings, noise="ar"))


def test_starting_values_and_iteration_limit_are_used(read_dcm):
    response = {"y": simulate_series(read_dcm)}
    fit = fit_dcm(*read_dcm(Y=response))
    assert fit_dcm(*read_dcm(Y=response, options={"maxit": 2})).status == "unconverged"
    start = MEANS | fit.mean._asdict() | {"B": MEANS["B"]}
    assert fit_dcm(*read_dcm(Y=response, options={"maxit": 2, "P": start})).status == "fitted"


def test_estimated_model_recovers_original_units(read_dcm):
    scale = 4 / np.ptp(100 * NOISE)
    _, session, _ = read_dcm(Y={"y": scale * 100 * NOISE, "scale": scale})
    np.testing.assert_allclose(session.series, 100 * NOISE)


def test_default_precision_components_are_accepted_and_unknown_options_reported(read_dcm, caplog):
    components = [sparse.diags_array(np.repeat(row, SCAN_COUNT)).tocsc() for row in np.eye(2)]
    read_dcm(Y={"Q": build_cell_array(*components)}, options={"nograph": 1, "center": 1})
    assert [record.args for record in caplog.records if record.levelname == "WARNING"] == [
        ("center",)
    ]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        *(
            ({"options": {name: 1}}, f"DCM.options.{name}")
            for name in ("nonlinear", "two_state", "stochastic", "induced", "endogenous")
        ),
        ({"options": {"analysis": "CSD"}}, "DCM.options.analysis"),
        ({"options": {"hidden": 3}}, "DCM.options.hidden"),
        ({"options": {"maxnodes": 0}}, "DCM.options.maxnodes"),
        ({"options": {"hC": np.array([[1, 0.5], [0.5, 1]])}}, "DCM.options.hC"),
        ({"options": {"pC": np.ones(3)}}, "DCM.options.pC"),
        ({"options": {"pC": -vectorise_fields(VARIANCES)}}, "DCM.options.pC"),
        ({"options": {"pE": MEANS | {"a": np.zeros(2)}}}, "DCM.options.pE.a"),
        ({"options": {"precision": 1.0}, "M": {"pC": VARIANCES}}, "DCM.options.precision"),
        ({"a": np.eye(2), "M": {"pC": VARIANCES}}, "DCM.a switches off V1 -> V5"),
        ({"M": {"f": "spm_fx_custom"}}, "DCM.M.f"),
        ({"M": {"FS": "spm_fs_fmri_csd"}}, "DCM.M.FS"),
        ({"M": {"x": np.ones((2, 5))}}, "DCM.M.x"),
        ({"Y": {"Q": np.eye(2 * SCAN_COUNT)}}, "DCM.Y.Q"),
        ({"Y": {"X0": np.ones(5)}}, "DCM.Y.X0"),
        ({"Y": {"dt": 1.0}}, "DCM.Y.dt"),
        ({"U": {"u": 0 * INPUT}}, "DCM.U.u"),
        ({"a": np.ones(2)}, "DCM.a"),
        ({"c": np.zeros(2)}, "DCM.c"),
        ({"d": np.ones((2, 2, 2))}, "DCM.d"),
        ({"v": 50}, "DCM.v"),
        ({"TE": 30}, "TE"),
    ],
)
def test_unsupported_or_inconsistent_field_is_named(read_dcm, fields, name):
    with pytest.raises(InputError) as error:
        read_dcm(**fields)
    assert name in str(error.value).partition("DCM.mat: ")[2]
