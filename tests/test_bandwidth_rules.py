"""Rules of thumb, and the checks on a bandwidth given as numbers."""

import numpy as np
import pytest
import torch

import torchdensity as td
from torchdensity.functional import kde_log_prob

LINE = [[0, 0], [1, 2], [2, 4]]


@pytest.mark.parametrize("unit", [1, 1000])
def test_scott_scales_with_the_data(unit):
    width = td.KernelDensity("scott").fit(np.arange(5) * unit).bandwidth_
    assert width.tolist() == pytest.approx([1.145977 * unit], rel=1e-6)


def test_each_type_has_its_shape():
    data = np.random.default_rng(0).normal(size=(64, 2)) * [1, 3]
    covariance = np.cov(data.T) / 4
    expected = {
        "scalar": np.sqrt(np.trace(covariance) / 2),
        "diagonal": np.sqrt(np.diag(covariance)),
        "full": covariance,
    }
    for kind, value in expected.items():
        width = td.KernelDensity("scott", bandwidth_type=kind).fit(data).bandwidth_
        np.testing.assert_allclose(width, value, strict=True)
    assert td.KernelDensity(2, bandwidth_type="full").fit(data).bandwidth_.tolist() == [
        [4, 0],
        [0, 4],
    ]


def test_a_number_needs_no_spread():
    assert td.KernelDensity(1).fit(LINE).score_samples([1, 2]) == pytest.approx(-2.784481, abs=1e-6)


@pytest.mark.parametrize(
    ("data", "kind", "axes"),
    [
        (LINE, "full", [0, 1]),
        ([[0.1, 1], [0.1, 2], [0.1, 4]], "diagonal", [0]),
        ([[0.1, 1], [0.1, 2], [0.1, 4]], "full", [0]),
        ([[0, 1, 5], [2, 3, 1]], "full", [0, 1, 2]),
    ],
)
def test_degenerate_data_gets_a_usable_bandwidth(dtype, data, kind, axes):
    data = torch.tensor(data, dtype=dtype)
    with pytest.warns(td.DegenerateDataWarning, match=", ".join(map(str, axes))):
        kde = td.KernelDensity("scott", bandwidth_type=kind).fit(data)
    assert kde.degenerate_axes_ == axes
    assert (kde(data + 0.1 * (data != data[0]).any(0)) > -20).all()


@pytest.mark.parametrize("rule", ["scott", "silverman"])
def test_ties_are_fine_but_all_equal_data_is_refused(rule):
    assert td.KernelDensity(rule).fit([5] * 8 + [9]).bandwidth_ > 0.1
    for data, weights in (([0.1] * 9, None), ([3], None), ([1, 1, 7], [1, 2, 0])):
        with pytest.raises(ValueError, match="equal"):
            td.KernelDensity(rule).fit(data, sample_weight=weights)


@pytest.mark.parametrize(
    "bandwidth",
    [
        0,
        -1.0,
        np.nan,
        np.inf,
        [1, -1],
        [1, 2, 3],
        [[1, 2], [2, 1]],
        [[1, 0.5], [0, 1]],
        np.ones((3, 2, 2)),
    ],
)
def test_bad_bandwidths(bandwidth):
    with pytest.raises(ValueError, match="bandwidth"):
        td.KernelDensity(bandwidth).fit(LINE)
    with pytest.raises(ValueError, match="bandwidth"):
        kde_log_prob(LINE, LINE, bandwidth)


@pytest.mark.parametrize("unit", [1e-300, 1e300])
@pytest.mark.parametrize("rule", ["scott", "sheather-jones", "loo"])
def test_the_weights_unit_is_irrelevant(rule, unit):
    X, weights = torch.randn(200, 2, dtype=torch.float64), torch.rand(200, dtype=torch.float64)
    plain, scaled = (td.KernelDensity(rule).fit(X, None, w) for w in (weights, weights * unit))
    torch.testing.assert_close(scaled.bandwidth_, plain.bandwidth_)
    torch.testing.assert_close(scaled(X), plain(X))
    torch.testing.assert_close(scaled.p_value(X), plain.p_value(X))


def test_extreme_weights_are_reported():
    with pytest.warns(td.DegenerateDataWarning, match="nearly all"):
        td.KernelDensity("scott").fit([0, 1, 2], sample_weight=[1, 1e-30, 1e-40])
    with pytest.raises(ValueError, match="adds up"):
        td.KernelDensity("scott").fit([0, 1, 2], sample_weight=[1e308] * 3)


def test_a_nearly_singular_matrix_is_kept():
    a, b, noise = np.random.default_rng(0).normal(size=(3, 2000))
    data = np.c_[a, b, a + b + 1e-3 * noise].astype(np.float32)
    kde = td.KernelDensity("scott", bandwidth_type="full").fit(data)
    assert kde.degenerate_axes_ == []
    assert kde.score_samples(data[:1] * 0) == pytest.approx(4.0, abs=0.25)


@pytest.mark.parametrize("rule", ["scott", "loo", "auto"])
def test_a_matrix_in_extreme_units(rule):
    data = (np.random.default_rng(0).normal(size=(300, 2)) @ [[1, 0.6], [0, 0.8]]).astype(
        np.float32
    )
    plain, tiny = (
        td.KernelDensity(rule, bandwidth_type="full").fit(x).score_samples(x)
        for x in (data, data * np.float32(1e-22))
    )
    np.testing.assert_allclose(tiny, plain + 101.314, atol=0.01)


def test_sheather_jones_does_not_resolve_whole_numbers():
    kde = td.KernelDensity("sheather-jones").fit(np.random.default_rng(0).poisson(3, 5000))
    assert kde.bandwidth_.item() == 0.5 and kde.guards_ == ["rounding"]


def test_a_matrix_is_not_tested_on_the_rows_that_made_it():
    data = np.random.default_rng(0).normal(size=(2500, 100))
    kde = td.KernelDensity("scott", bandwidth_type="full").fit(data[:500])
    assert np.mean(kde.p_value(data[500:]) < 0.01) < 0.03
