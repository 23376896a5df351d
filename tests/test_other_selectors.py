"""Sheather-Jones, least-squares cross-validation, and Abramson's per-point scales."""

import numpy as np
import pytest
import torch
from brute_force import assert_meets_contract, log_density
from scipy import optimize, stats

import torchdensity as td

R_SETS = [
    ("faithful_eruptions", "faithful.csv", 0),
    ("faithful_waiting", "faithful.csv", 1),
    ("galaxies", "galaxies.csv", 0),
    ("precip", "precip.csv", 0),
]


def width(rule, data, weights=None, **options):
    return td.KernelDensity(rule, **options).fit(data, sample_weight=weights).bandwidth_.numpy()


@pytest.mark.parametrize(("key", "name", "axis"), R_SETS)
def test_sheather_jones_equals_r(reference, key, name, axis):
    expected = reference("r_reference.json")["univariate"][key]["bw.SJ_ste_nb1e6"]
    assert width("sheather-jones", reference(name))[axis] == pytest.approx(expected, rel=1e-3)


def test_sheather_jones_shrugs_off_an_outlier_and_ties():
    data = np.random.default_rng(0).normal(size=500)
    assert width("sheather-jones", np.r_[data, 1e12]) == pytest.approx(
        width("sheather-jones", data), rel=0.02
    )
    assert 0 < width("sheather-jones", [5] * 8 + [9]) < 4


@pytest.mark.parametrize("rule", ["sheather-jones", "lscv"])
def test_units_and_zero_weights(rule):
    data = np.random.default_rng(0).normal(size=400)
    expected = width(rule, data[::2])
    assert width(rule, data * 1e6, (np.arange(400) + 1) % 2 * 3) == pytest.approx(
        expected * 1e6, rel=1e-3
    )


@pytest.mark.parametrize("weighted", [False, True])
def test_lscv_minimises_the_brute_force_score(weighted):
    random = np.random.default_rng(2)
    data = np.r_[random.normal(size=150), random.normal(4, 0.5, 150)]
    weights = random.random(300) + 0.5 if weighted else np.ones(300)
    products, gaps = np.outer(weights, weights), data[:, None] - data
    apart = products * (1 - np.eye(300))

    def score(h):
        squared = np.average(stats.norm.pdf(gaps, scale=h * 2**0.5), weights=products)
        return squared - 2 * np.average(stats.norm.pdf(gaps, scale=h), weights=apart)

    expected = optimize.minimize_scalar(score, bounds=(0.1, 1)).x
    assert width("lscv", data, weights) == pytest.approx(expected, rel=2e-3)


def test_lscv_survives_rounding(reference):
    # R's bw.ucv, which divides by n^2 where the textbook has n (n - 1).
    assert width("lscv", reference("faithful.csv")[:, 1]) == pytest.approx(2.658, rel=0.02)


def test_unsupported_combinations_say_so():
    with pytest.raises(ValueError, match="one dimension"):
        width("lscv", np.eye(3))
    with pytest.raises(ValueError, match="axis by axis"):
        width("sheather-jones", np.eye(3), bandwidth_type="full")
    with pytest.raises(ValueError, match="choose one"):
        td.KernelDensity(adaptive=True).fit([0, 1], sample_scale=[1, 2])


def test_adaptive_follows_the_square_root_law(backend):
    data, query = torch.randn(150, 2).double() ** 3, torch.randn(20, 2).double()
    weights = torch.rand(150).double()
    kde = td.KernelDensity(0.6, adaptive=True).fit(data, sample_weight=weights)
    pilot, _ = log_density(data, data, 0.6, weights=weights)
    scales = (-(pilot - pilot @ weights.cpu() / weights.sum().cpu()) / 2).exp()
    torch.testing.assert_close(kde.scales_.cpu(), scales)
    assert_meets_contract(kde(query), query, data, 0.6, weights=weights, scales=kde.scales_)


def test_adaptive_wins_on_heavy_tails():
    data, fresh = stats.t(3).rvs((2, 2000), random_state=0)
    fixed, adaptive = (
        td.KernelDensity("loo", adaptive=a).fit(data).score(fresh) for a in (False, True)
    )
    assert adaptive > fixed
