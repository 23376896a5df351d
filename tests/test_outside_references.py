"""Agreement with SciPy, and with R's MASS and ks."""

import itertools

import numpy as np
import pytest
from scipy import stats

import torchdensity as td


@pytest.mark.parametrize("rule", ["scott", "silverman"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dim", [1, 4])
def test_scipy_gaussian_kde(backend, rule, weighted, dim):
    random = np.random.default_rng(0)
    data = random.normal(size=(120, dim)) @ random.normal(size=(dim, dim)) + 50
    query, weights = (
        data[:30] + random.normal(size=(30, dim)),
        random.random(120) if weighted else None,
    )
    peer = stats.gaussian_kde(data.T, rule, weights)
    kde = td.KernelDensity(rule, bandwidth_type="full").fit(data, sample_weight=weights)
    np.testing.assert_allclose(kde.bandwidth_, peer.covariance, rtol=1e-11)
    np.testing.assert_allclose(kde.score_samples(query), peer.logpdf(query.T), rtol=1e-9)


@pytest.mark.parametrize("case", ["fixed_h", "default_h"])
def test_r_kde2d(backend, reference, case):
    values = reference("r_reference.json")["kde2d_faithful"][case]
    grid = list(itertools.product(values["x_eruptions"], values["y_waiting"]))
    kde = td.KernelDensity(values["gaussian_sd"]).fit(reference("faithful.csv"))
    np.testing.assert_allclose(np.exp(kde.score_samples(grid)), np.ravel(values["z"]), rtol=1e-10)


@pytest.mark.parametrize("case", ["Hpi_unbinned", "Hpi.diag_unbinned", "Hns", "fixed_H"])
def test_r_ks_kde(backend, reference, case):
    values = reference("r_reference.json")["ks_faithful"]
    kde = td.KernelDensity(values[case]["H"]).fit(reference("faithful.csv"))
    actual = np.exp(kde.score_samples(values["eval_points"]))
    np.testing.assert_allclose(actual, values[case]["density"], rtol=1e-10)


@pytest.mark.parametrize("name", ["galaxies", "precip"])
def test_r_ks_kde_in_one_dimension(backend, reference, name):
    values = reference("r_reference.json")["univariate"][name]["ks.kde_unbinned"]
    kde = td.KernelDensity(values["h"]).fit(reference(f"{name}.csv"))
    np.testing.assert_allclose(
        np.exp(kde.score_samples(values["x"])), values["density"], rtol=1e-10
    )
