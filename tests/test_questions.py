"""Probabilities, quantiles, marginals, conditionals, levels and outlier p-values."""

import math

import numpy as np
import pytest
import torch
from brute_force import COMPACT, KERNELS
from scipy import integrate, special, stats
from torch import distributions

import torchdensity as td

RANDOM = np.random.default_rng(0)
DATA = RANDOM.normal(size=(40, 3)) @ np.array([[1, 0.7, 0], [0, 1, 0.5], [0, 0, 1]])
WEIGHTS = RANDOM.random(40)


@pytest.mark.parametrize("kernel", [*KERNELS, lambda r: torch.exp(-(r**4))])
@pytest.mark.parametrize("bounds", [None, (0, 2)])
def test_cdf_integrates_the_density_and_icdf_inverts_it(kernel, bounds):
    bounds = bounds if isinstance(kernel, str) else None
    kde = td.KernelDensity(0.9, kernel, bounds=bounds).fit(
        [0.1, 0.5, 1.5, 2], sample_weight=[1, 2, 3, 0]
    )
    grid = np.linspace(*(bounds or (-25, 25)), 200_001)
    expected = integrate.cumulative_trapezoid(np.exp(kde.score_samples(grid)), grid, initial=0)
    np.testing.assert_allclose(
        kde.cdf(grid[::2000]),
        expected[::2000],
        atol=3e-4 if kernel in ("parzen", "tophat") else 2e-5,
    )
    shares = np.array([1e-6, 0.2, 0.4, 0.999])
    np.testing.assert_allclose(kde.cdf(kde.icdf(shares)), shares, rtol=1e-6)
    assert kde.cdf([-math.inf, math.inf]).tolist() == pytest.approx([0, 1])


@pytest.mark.parametrize("count", [10, 3000])
def test_gaussian_cdf_is_exact_into_the_tail(count):
    data = np.r_[RANDOM.normal(size=count), 500]
    x = np.r_[np.linspace(-12, 6, 1000), 200, 499.9, 1e9]
    expected = special.ndtr((x[:, None] - data) / 0.3).mean(1)
    np.testing.assert_allclose(td.KernelDensity(0.3).fit(data).cdf(x), expected, rtol=1e-8)


def test_a_large_bounded_cdf_equals_the_mirrored_sum():
    data, x = RANDOM.exponential(size=3000), np.linspace(-1, 9, 1000)
    expected = (
        special.ndtr((x[:, None] - data) / 0.3) - special.ndtr((-x[:, None] - data) / 0.3)
    ).mean(1)
    np.testing.assert_allclose(
        td.KernelDensity(0.3, bounds=(0, None)).fit(data).cdf(x), expected.clip(0), atol=1e-10
    )


@pytest.mark.parametrize("kernel", ["logistic", *COMPACT])
@pytest.mark.parametrize("bounds", [None, (None, 1), (0, 1)])
def test_large_jobs_use_tables_that_agree_with_the_sum(kernel, bounds, monkeypatch):
    kde = td.KernelDensity(0.3, kernel, trainable=True, bounds=bounds).fit(
        DATA[:, 0] % 1, sample_weight=WEIGHTS
    )
    x = torch.tensor([-math.inf, *np.linspace(-0.52, 1.5, 50), math.inf], requires_grad=True)
    results = []
    for pairs in (math.inf, 0):
        monkeypatch.setattr("torchdensity._model.quantiles._TABLE_FROM_PAIRS", pairs)
        value = kde.cdf(x)
        results.append((value, torch.autograd.grad(value.sum(), [x, kde.log_stretch])))
    torch.testing.assert_close(*results, atol=1e-8, rtol=0)


def test_quantile_ends_and_gradients():
    assert td.KernelDensity(1, "tophat").fit([0, 3]).icdf([0, 1]).tolist() == [-1, 4]
    kde = td.KernelDensity(2.0, trainable=True).fit([1.0])
    assert kde.icdf([0, 1]).tolist() == [-math.inf, math.inf]
    share = torch.tensor(0.9, dtype=torch.float64, requires_grad=True)
    z = stats.norm.ppf(0.9)
    by_share, by_width = torch.autograd.grad(kde.icdf(share), [share, kde.log_stretch])
    assert (by_share, by_width) == pytest.approx((2 / stats.norm.pdf(z), 2 * z))
    assert torch.autograd.gradcheck(
        kde.cdf, torch.tensor([1.0, -2.0], dtype=torch.float64, requires_grad=True)
    )


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_boxes_equal_scipy(dim):
    data, low, high = DATA[:, :dim], np.array([-1, -np.inf, 0.2])[:dim], np.array([0.5, 1, 2])[:dim]
    kde = td.KernelDensity("scott", bandwidth_type="full").fit(data, sample_weight=WEIGHTS)
    expected = stats.gaussian_kde(data.T, weights=WEIGHTS).integrate_box(low, high)
    assert kde.box_probability(low, high).item() == pytest.approx(expected, abs=1e-4)


def test_boxes_and_conditionals_equal_statsmodels():
    kernel_density = pytest.importorskip("statsmodels.nonparametric.kernel_density")
    widths, corner = [0.4, 0.5, 0.6], np.array([0.3, -0.2, 1.0])
    kde = td.KernelDensity(widths).fit(DATA)
    expected = kernel_density.KDEMultivariate(DATA, "ccc", widths).cdf(corner)
    assert kde.box_probability([-np.inf] * 3, corner) == pytest.approx(expected, rel=1e-9)
    conditional = kernel_density.KDEMultivariateConditional(
        DATA[:, :2], DATA[:, 2], "cc", "c", widths
    )
    assert kde.conditional(2, 1.0)(corner[:2]).exp() == pytest.approx(
        conditional.pdf(corner[:2], corner[2:])
    )


def test_a_box_can_cross_the_seam():
    kde = td.KernelDensity(5, period=360).fit([359])
    assert kde.box_probability([354, 0], [364, 720]).tolist() == pytest.approx(
        [special.erf(0.5**0.5), 1]
    )


def test_marginal_equals_scipy():
    kde = td.KernelDensity("scott", bandwidth_type="full").fit(DATA, sample_weight=WEIGHTS)
    expected = stats.multivariate_normal(
        cov=stats.gaussian_kde(DATA.T, weights=WEIGHTS).covariance[::-2, ::-2]
    )
    assert kde.marginal([2, 0])([1, 0.5]).exp() == pytest.approx(
        np.average(expected.pdf(DATA[:, ::-2] - [1, 0.5]), weights=WEIGHTS)
    )


@pytest.mark.parametrize(
    "options",
    [{"bandwidth_type": "full"}, {"period": [None, 4, None], "bounds": [(-5, 5), None, None]}],
)
def test_joint_is_marginal_times_conditional(options):
    kde = td.KernelDensity("scott", **options).fit(
        DATA, sample_weight=WEIGHTS, sample_scale=WEIGHTS + 0.5
    )
    expected = kde([4.5, 1.9, 0.3]) - kde.marginal(1)(1.9)
    assert kde.conditional([1], [1.9])([4.5, 0.3]).item() == pytest.approx(
        expected.item(), abs=1e-8
    )


def test_level_of_a_standard_normal():
    levels = td.KernelDensity(1).fit([[0, 0]]).level([0.95, 0.5]).exp()
    assert levels.tolist() == pytest.approx([0.00795775, 0.0795775], rel=0.01)


@pytest.mark.parametrize(
    "model", [td.KernelDensity("scott"), td.KNeighborsDensity(), td.SphericalKernelDensity()]
)
@pytest.mark.parametrize("dim", [2, 64])
def test_p_values_flag_their_share_of_fresh_data(model, dim):
    p = model.fit(torch.randn(5000, dim) + 1).p_value(torch.randn(10_000, dim) + 1)
    assert 0.005 < (p < 0.01).float().mean() < 0.016
    assert 0.47 < (p < 0.5).float().mean() < 0.53
    assert model.p_value(torch.full((dim,), -50.0)) < 0.01


def test_p_values_follow_the_weights():
    data = torch.randn(8000) * 2
    kde = td.KernelDensity("scott").fit(data, sample_weight=(-3 / 8 * data**2).exp())
    assert 0.035 < (kde.p_value(torch.randn(10_000)) < 0.05).float().mean() < 0.065


def test_works_as_a_torch_distribution():
    base = td.KernelDensity(0.5, trainable=True).fit([1.0]).distribution()
    ours = distributions.TransformedDistribution(base, [distributions.ExpTransform()])
    value, expected = torch.tensor([0.5, 4.0]).double(), distributions.LogNormal(1.0, 0.5)
    torch.testing.assert_close(
        (ours.log_prob(value), ours.cdf(value)), (expected.log_prob(value), expected.cdf(value))
    )
    assert ours.expand((3,)).rsample((4,)).shape == (4, 3) and ours.rsample().requires_grad
    prior = td.KernelDensity("scott", bounds=[(-9, 9)] * 3).fit(DATA).distribution()
    inside = distributions.transform_to(prior.support)(torch.randn(5, 3).double() * 9)
    assert prior.event_shape == (3,) and prior.log_prob(inside).isfinite().all()


@pytest.mark.parametrize(
    ("options", "ask", "cause"),
    [
        ({}, lambda kde: kde.cdf([0, 0, 0]), "one dimension"),
        ({"period": 9}, lambda kde: kde.marginal(0).cdf(0), "periodic"),
        ({"kernel": "tophat"}, lambda kde: kde.marginal(0), "gaussian"),
        ({}, lambda kde: kde.marginal([0, 0]), "twice"),
        ({}, lambda kde: kde.marginal(3), "dims"),
        ({}, lambda kde: kde.conditional([0, 1, 2], [0, 0, 0]), "left over"),
        ({}, lambda kde: kde.marginal(0).icdf(2), "between 0 and 1"),
        ({}, lambda kde: kde.level(1), "between 0 and 1"),
        ({}, lambda kde: kde.box_probability([1, 1, 1], [0, 2, 2]), "exceeds"),
    ],
)
def test_unsupported_questions_say_so(options, ask, cause):
    with pytest.raises(ValueError, match=cause):
        ask(td.KernelDensity("scott", **options).fit(DATA))


@pytest.mark.parametrize("nearest", [1e-12, 1e-200])
def test_quantiles_beside_a_bound(nearest):
    kde = td.KernelDensity(1.0, bounds=[(0, None)]).fit([nearest, 1.0])
    shares = torch.tensor([1e-9, 0.25, 0.4], dtype=torch.float64)
    torch.testing.assert_close(kde.cdf(kde.icdf(shares)), shares, rtol=1e-5, atol=0)


def test_p_values_warn_when_a_compact_kernel_cannot_rank_the_rows():
    kde = td.KernelDensity("scott", kernel="epanechnikov").fit(torch.randn(500, 8))
    with pytest.warns(UserWarning, match="no p-value can be smaller"):
        kde.p_value(torch.zeros(1, 8))


@pytest.mark.parametrize(
    "model",
    [td.KernelDensity("scott"), td.SphericalKernelDensity(), td.KNeighborsDensity(1)],
    ids=repr,
)
def test_p_values_find_the_outliers_in_the_training_rows(model, dtype):
    X = torch.randn(1000, 32, dtype=dtype) + 2
    X[7] -= 4
    p = model.fit(X).p_value(X)
    ranks = model.loo_log_prob().argsort().argsort()
    torch.testing.assert_close(p, (ranks + 2).to(dtype) / 1001, atol=3e-3, rtol=0)
    assert p[7] == p.min()
    assert model.p_value(torch.stack([X[7], X[8] + 1e-3])).tolist()[0] == p[7]


@pytest.mark.parametrize("backend_name", ["torch", "numba"])
@pytest.mark.parametrize("kernel", ["gaussian", "logistic", "parzen", "epanechnikov", "cosine"])
@pytest.mark.parametrize("bounds", [None, (0, 1)])
@pytest.mark.parametrize("weighted", [False, True])
def test_tables_of_many_crowded_rows_equal_the_sum_over_kernels(
    backend_name, kernel, bounds, weighted
):
    """A few queries are summed kernel by kernel, which the other tests check against quadrature."""
    X, x = (
        torch.rand(6000, dtype=torch.float64) ** 2,
        torch.rand(5000, dtype=torch.float64) * 1.4 - 0.2,
    )
    x[:3] = torch.tensor([math.nan, math.inf, -math.inf])
    kde = td.KernelDensity(0.07, kernel, bounds=bounds, trainable=True)
    kde.fit(X, sample_weight=torch.rand(6000) if weighted else None)
    few = kde.cdf(x[:40])
    with td.use_backend(backend_name):
        with torch.no_grad():
            many, shares = kde.cdf(x), torch.linspace(1e-4, 1 - 1e-4, 5000, dtype=torch.float64)
            torch.testing.assert_close(kde.cdf(kde.icdf(shares)), shares, atol=1e-11, rtol=0)
        followed = kde.cdf(x[1:])
    torch.testing.assert_close(many[:40], few, atol=1e-11, rtol=0, equal_nan=True)
    slopes = [
        torch.autograd.grad(values.sum(), kde.log_stretch)
        for values in (followed[2:39], kde.cdf(x[3:40]))
    ]
    torch.testing.assert_close(*slopes, atol=1e-8, rtol=1e-6)
