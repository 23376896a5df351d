"""The "loo" bandwidth: the true maximiser on clean data, and steady on real data."""

import numpy as np
import pytest
import torch
from brute_force import log_density
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize

import torchdensity as td
from torchdensity._selection import learning


def learn(data, weights=None, **options):
    return td.KernelDensity("loo", **options).fit(data, sample_weight=weights)


def width(data, **options):
    return learn(data, **options).bandwidth_.cpu().numpy()


def two_bumps(count, dim, seed=0):
    data = np.random.default_rng(seed).normal(size=(count, dim))
    data[: count // 2] = data[: count // 2] * 0.5 + 3
    return data


def maximiser(data, kind, weights=None, kernel="gaussian"):
    """SciPy's optimiser on the brute-force objective."""
    dim, rows = data.shape[1], torch.arange(len(data), device="cpu")

    def bandwidth(theta):
        if kind != "full":
            return np.exp(theta).reshape(() if kind == "scalar" else dim)
        factor = np.tril(theta.reshape(dim, dim), -1) + np.diag(np.exp(theta[:: dim + 1]))
        return factor @ factor.T

    def loss(theta):
        values, _ = log_density(data, data, bandwidth(theta), kernel, weights, exclude=rows)
        return -np.average(values.numpy(), weights=weights)

    start = np.zeros({"scalar": 1, "diagonal": dim, "full": dim * dim}[kind])
    return bandwidth(optimize.minimize(loss, start, method="L-BFGS-B", tol=1e-12).x)


@pytest.mark.parametrize("kind", ["scalar", "diagonal", "full"])
@pytest.mark.parametrize("weighted", [False, True])
def test_lands_on_the_maximiser(backend, dtype, kind, weighted):
    data = two_bumps(120, 2) @ np.array([[1, 0.6], [0, 1.5]])
    weights = np.random.default_rng(1).random(120) + 0.2 if weighted else None
    kde = learn(torch.tensor(data, dtype=dtype), weights, bandwidth_type=kind)
    assert kde.converged_ and kde.guards_ == []
    np.testing.assert_allclose(kde.bandwidth_.cpu(), maximiser(data, kind, weights), rtol=0.01)


@pytest.mark.parametrize("kernel", ["exponential", "logistic"])
def test_smooth_kernels_climb_their_own_likelihood(kernel):
    data = two_bumps(200, 2)
    np.testing.assert_allclose(
        width(data, kernel=kernel), maximiser(data, "diagonal", kernel=kernel), rtol=0.01
    )


def test_compact_kernels_convert_the_gaussian_result():
    data = two_bumps(200, 2)
    np.testing.assert_allclose(width(data, kernel="epanechnikov"), width(data) * 6**0.5, rtol=1e-6)


def test_equals_statsmodels():
    multivariate = pytest.importorskip("statsmodels.nonparametric.kernel_density").KDEMultivariate
    data = two_bumps(150, 2)
    np.testing.assert_allclose(width(data), multivariate(data, "cc", bw="cv_ml").bw, rtol=0.01)


def test_each_step_is_one_pass_and_is_recorded(capsys):
    with td.record_passes() as passes:
        kde = learn(two_bumps(300, 3), progress=True)
    assert len(kde.history_) == len(kde.bandwidth_history_) <= len(passes) <= len(kde.history_) + 3
    assert kde.history_ == sorted(kde.history_)
    assert kde.history_[-1] == pytest.approx(kde.loo_log_prob().mean().item())
    assert "bandwidth" in capsys.readouterr().err


def test_minibatches_end_at_the_same_maximum(monkeypatch):
    data = two_bumps(2000, 4)
    expected = width(data)
    monkeypatch.setattr(learning, "_BATCHES", (200, 5000))
    with td.record_passes() as passes:
        np.testing.assert_allclose(width(data), expected, rtol=0.01)
    assert {(p.queries, p.points) for p in passes} == {(200, 2000), (2000, 2000)}


def test_running_out_of_steps_is_reported(monkeypatch):
    monkeypatch.setattr(learning, "_MAX_EVALUATIONS", 1)
    with pytest.warns(td.ConvergenceWarning):
        assert not learn(two_bumps(100, 2)).converged_


@settings(max_examples=10)
@given(st.integers(0, 999), st.lists(st.floats(-8, 8), min_size=2, max_size=2), st.booleans())
def test_scales_with_the_units_axis_by_axis(seed, log_units, rounded):
    data, units = two_bumps(150, 2, seed), 10 ** np.array(log_units)
    data = data.round(1) if rounded else data
    np.testing.assert_allclose(width(data * units), width(data) * units, rtol=0.01)


def test_smallest_case():
    assert width([0, 2]) == pytest.approx(2, rel=0.01)


def test_copies():
    kde = learn([0, 0, 1, 1, 3, 3])
    assert kde.bandwidth_.item() == pytest.approx(1.90, rel=0.01)
    assert kde.guards_ == ["repeats"]


def test_outlier():
    kde = learn([*np.linspace(0, 1, 20), 100])
    assert kde.bandwidth_.item() == pytest.approx(0.164, rel=0.01)
    assert kde.guards_ == ["strays"]
    assert kde.loo_log_prob()[-1] < -1e5


def test_whole_minutes(reference):
    np.testing.assert_allclose(width(reference("faithful.csv")), [0.147, 2.93], rtol=0.01)


def test_coarsely_rounded_tables(reference, reference_path):
    assert (width(reference("diamonds.csv")[:1500, 1:3]) >= [0.05, 0.499]).all()
    assert (width(reference("pendigits_test.csv")[:1500, :3]) >= 0.499).all()


def test_an_unevenly_rounded_axis_does_not_collapse():
    data = two_bumps(600, 2)
    data[:, 0] = np.log(np.random.default_rng(0).poisson(20, 600))
    assert width(data)[0] > 0.02


@pytest.mark.parametrize("kind", ["scalar", "diagonal", "full"])
def test_a_constant_axis_is_left_out(kind):
    data = two_bumps(200, 1)
    with pytest.warns(td.DegenerateDataWarning):
        learned = width(np.c_[data, np.ones(200)], bandwidth_type=kind)
    assert learned.flat[0] == pytest.approx(width(data, bandwidth_type=kind).item(), rel=0.01)


def test_collinear_data_learns_a_diagonal():
    data = two_bumps(200, 1) * [1, 2]
    with pytest.warns(td.DegenerateDataWarning):
        learned = width(data, bandwidth_type="full")
    np.testing.assert_allclose(learned, np.diag(width(data) ** 2), rtol=0.01)


def test_zero_weights_count_as_absent():
    data = two_bumps(200, 2)
    weights = np.arange(200) % 2
    np.testing.assert_allclose(learn(data, weights).bandwidth_, width(data[1::2]), rtol=0.01)


@pytest.mark.parametrize(("count", "dim"), [(500, 1), (3000, 1), (500, 2), (1000, 3)])
@pytest.mark.parametrize("seed", range(3))
def test_flaws_of_real_data_move_it_little(count, dim, seed):
    data, random = two_bumps(count, dim, seed), np.random.default_rng(seed)
    clean = width(data)

    def repeated(x):
        return np.repeat(x, random.integers(1, 5, len(x)), axis=0)

    def rounded(x, share):
        return np.round(x / (clean * share)) * clean * share

    def with_strays(x):
        return np.r_[x, 50 + 5 * random.normal(size=(max(1, count // 1000), dim))]

    for flawed in (repeated(data), with_strays(data), *(rounded(data, s) for s in (0.05, 0.4, 1))):
        np.testing.assert_allclose(width(flawed), clean, rtol=0.25)
    for share in (0.01, 0.2, 1):
        assert (width(with_strays(repeated(rounded(data, share)))) >= 0.49 * clean).all()


@pytest.mark.parametrize("stray", [50, 300])
@pytest.mark.parametrize("dim", [1, 2])
def test_strays_are_judged_against_tight_clusters(stray, dim):
    random = np.random.default_rng(0)
    data = random.normal(size=(1000, dim)) + 100 * random.integers(0, 2, (1000, dim))
    kde = learn(np.r_[data, np.full((1, dim), stray)])
    np.testing.assert_allclose(kde.bandwidth_, width(data), rtol=0.02)
    assert kde.guards_ == ["strays"]


@pytest.mark.parametrize("ends", [(-1.3, 9), (0, 9), (-1, 1)])
@pytest.mark.parametrize("decimals", [2, 15])
def test_a_clipped_axis_does_not_collapse(ends, decimals):
    data = np.random.default_rng(0).normal(size=(1000, 2))
    kde = learn(np.c_[data[:, 0].clip(*ends), data[:, 1]].round(decimals))
    assert (kde.bandwidth_.numpy() > width(data) / 3).all()
    assert "atoms" in kde.guards_


@pytest.mark.parametrize(("rule", "dim"), [("loo", 1), ("lscv", 1), ("loo", 3)])
def test_near_copies_count_once(rule, dim):
    data = two_bumps(1000, dim)
    twice = np.r_[data, data] + 1e-6 * np.random.default_rng(1).normal(size=(2000, dim))
    kde, once = (td.KernelDensity(rule).fit(x) for x in (twice, data))
    np.testing.assert_allclose(kde.bandwidth_, once.bandwidth_, rtol=0.25)
    assert kde.guards_ == ["near copies"]
