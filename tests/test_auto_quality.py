"""The default estimate against laws whose densities are known."""

import numpy as np
import pytest
from scipy import stats

import torchdensity as td


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def correlated(count, correlation, seed=0):
    law = stats.multivariate_normal(cov=[[1, correlation], [correlation, 1]])
    return law, law.rvs(count, seed)


def density(kde, at):
    return np.exp(kde.score_samples(at))


def error_beside_sheather_jones(law):
    grid, errors = law.ppf(np.linspace(1e-4, 1 - 1e-4, 1500)), np.zeros(2)
    for seed in range(3):
        x = law.rvs(1000, random_state=seed)
        fits = [density(td.KernelDensity(rule).fit(x), grid) for rule in ("auto", "sheather-jones")]
        errors += np.trapezoid((np.array(fits) - law.pdf(grid)) ** 2, grid)
    return errors[0] / errors[1]


def test_one_column_beats_sheather_jones():
    laws = stats.norm(), stats.lognorm(1), stats.t(2), stats.dgamma(6)
    ratios = [error_beside_sheather_jones(law) for law in laws]
    assert stats.gmean(ratios) < 0.85 and max(ratios) < 1.5


def test_clusters_of_different_shapes_get_local_kernels():
    parts = [stats.multivariate_normal([m, 0], [[1, c], [c, 1]]) for m, c in ((0, 0.95), (3, -0.9))]
    train, test = (np.concatenate([p.rvs(400, s + i) for i, p in enumerate(parts)]) for s in (0, 2))
    kde = td.KernelDensity().fit(train)
    truth = np.log(np.mean([part.pdf(test) for part in parts], 0))
    assert "local" in kde.summary()
    assert np.mean(truth - kde.score_samples(test)) < 0.04


def test_a_product_of_skewed_columns_is_straightened():
    law, z = correlated(1600, 0.99)
    kde = td.KernelDensity().fit(np.exp(2 * z[:600]))
    truth = law.logpdf(z[600:]) - (2 * z[600:] + np.log(2)).sum(1)
    assert np.median(truth - kde.score_samples(np.exp(2 * z[600:]))) < 0.1


@pytest.mark.parametrize("dim", [6, 50])
def test_a_curved_sheet_is_followed(dim):
    x = np.sin(normal(700, 2) @ normal(2, dim, seed=1)) + 0.02 * normal(700, dim, seed=2)
    kde, plain = (td.KernelDensity(rule).fit(x[:400]) for rule in ("auto", "loo"))
    assert kde.score(x[400:]) / 300 > plain.score(x[400:]) / 300 + dim / 4


def test_smoothing_does_not_widen_conditionals_or_marginals():
    given = td.KernelDensity().fit(correlated(5000, 0.99)[1]).conditional(0, 0.0)
    assert float(given.icdf(0.975)) == pytest.approx(0.276, abs=0.02)
    first = td.KernelDensity().fit(normal(5000, 10)).marginal(0)
    assert float(first.icdf(0.975)) == pytest.approx(1.96, abs=0.07)


def test_a_slope_at_a_wall():
    kde = td.KernelDensity(bounds=(0, None)).fit(np.random.default_rng(0).exponential(size=5000))
    np.testing.assert_allclose(density(kde, [0, 0.1, 1]), np.exp([0, -0.1, -1]), rtol=0.07)


def test_a_wall_and_a_matrix():
    law, x = correlated(6000, 0.95)
    train, test = np.split(x[x[:, 0] > 0], [1000])
    kde = td.KernelDensity(bounds=[(0, None), None]).fit(train)
    assert abs(np.mean(law.logpdf(test) + np.log(2) - kde.score_samples(test))) < 0.03


def test_walls_on_every_axis():
    x = np.random.default_rng(0).random((1500, 6))
    assert abs(td.KernelDensity(bounds=[(0, 1)] * 6).fit(x[:500]).score(x[500:])) / 1000 < 0.1


@pytest.mark.parametrize("concentration", [0.3, 4])
def test_a_period_has_no_seam(concentration):
    law, grid = stats.vonmises(concentration), np.linspace(-7, 7, 50)
    kde = td.KernelDensity(period=2 * np.pi).fit(law.rvs(2000, random_state=0) % (2 * np.pi))
    np.testing.assert_allclose(density(kde, grid), law.pdf(grid), atol=0.05)


def test_many_rows_show_detail_that_a_sample_hides():
    random = np.random.default_rng(0)
    x = random.normal(size=240_000)
    x = x[random.random(len(x)) < (1 + 0.2 * np.cos(15 * x)) / 1.2]
    grid = np.linspace(-1, 1, 200)
    truth = stats.norm.pdf(grid) * (1 + 0.2 * np.cos(15 * grid))
    assert np.abs(density(td.KernelDensity().fit(x), grid) / truth - 1).mean() < 0.04


@pytest.mark.parametrize(("count", "dim"), [(100, 30), (300, 4)])
def test_fresh_rows_are_flagged_at_the_stated_rate(count, dim):
    shares = []
    for seed in range(3):
        x = np.exp(normal(count + 500, dim, seed=seed) @ normal(dim, dim) / dim**0.5 / 2)
        shares.append(np.mean(td.KernelDensity().fit(x[:count]).p_value(x[count:]) < 0.05))
    assert 0.01 < np.mean(shares) < 0.09
