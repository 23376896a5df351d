"""The von Mises-Fisher kernel density, against SciPy."""

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats

import torchdensity as td


def directions(count, dim, seed=0, lean=0.0):
    points = np.random.default_rng(seed).normal(size=(count, dim)) + lean
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def log_kernels(query, data, width):
    return np.stack([stats.vonmises_fisher(x, width**-2).logpdf(query) for x in data], 1)


@pytest.mark.parametrize(
    ("dim", "width"), [(2, 0.01), (2, 3.0), (3, 0.2), (3, 10.0), (20, 0.3), (768, 0.03)]
)
def test_equals_scipy(backend, dim, width):
    data, query, weights = directions(20, dim), directions(10, dim, 1), np.arange(1.0, 21)
    kde = td.SphericalKernelDensity(width).fit(torch.tensor(3 * data), sample_weight=weights)
    expected = special.logsumexp(log_kernels(query, data, width), 1, weights / weights.sum())
    np.testing.assert_allclose(kde.score_samples(query), expected, atol=1e-9, rtol=1e-11)


def test_a_wide_kernel_in_many_dimensions_is_uniform():
    point = directions(1, 768).astype("f")
    log_area = np.log(2) + 384 * np.log(np.pi) - special.gammaln(384)
    assert td.SphericalKernelDensity(1e4).fit(point).score(-point) == pytest.approx(
        -log_area, abs=1e-3
    )


def test_integrates_to_one_across_the_date_line(reference):
    kde = td.SphericalKernelDensity(0.05, degrees=True).fit(reference("quakes.csv")[:, :2])
    latitude, longitude = np.meshgrid(np.arange(-89.5, 90), np.arange(-179.5, 180))
    density = np.exp(kde.score_samples(np.stack([latitude, longitude], -1)))
    assert (density * np.cos(np.radians(latitude))).sum() * np.radians(1) ** 2 == pytest.approx(
        1, abs=1e-6
    )
    assert abs(np.median(kde.sample(2000)[:, 0]) + 20) < 2


@pytest.mark.parametrize("dim", [2, 3, 100])
def test_samples_and_their_gradient(dim):
    pole = directions(1, dim)
    kde = td.SphericalKernelDensity(0.3, trainable=True).fit(pole)
    cosines = kde.rsample(20_000) @ torch.tensor(pole[0])
    expected = stats.vonmises_fisher(pole[0], 0.3**-2).rvs(20_000, random_state=0) @ pole[0]
    assert stats.ks_2samp(cosines.detach(), expected).pvalue > 1e-3
    # For an exponential family, d E[cos] / d kappa is the variance.
    (slope,) = torch.autograd.grad(cosines.mean(), kde.log_stretch)
    assert slope == pytest.approx(-2 * 0.3**-2 * expected.var(), rel=0.1)


@pytest.mark.parametrize("dim", [3, 30])
def test_loo_finds_the_maximiser(dim):
    data = directions(80, dim, lean=1.0)

    def loss(width):
        return -special.logsumexp(log_kernels(data, data, width), 1, 1 - np.eye(80)).mean()

    expected = optimize.minimize_scalar(loss, bounds=(0.05, 1)).x
    assert td.SphericalKernelDensity("loo").fit(data).bandwidth_ == pytest.approx(
        expected, rel=0.01
    )


def test_gradients_and_state():
    kde = td.SphericalKernelDensity(degrees=True).fit([[10, 20], [15, 30]]).partial_fit([[0, 0]])
    query = torch.tensor([[12.0, 22.0]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(kde, query)
    fresh = td.SphericalKernelDensity()
    fresh.load_state_dict(kde.state_dict())
    assert fresh(query).item() == pytest.approx(kde(query).item())


def test_bad_input():
    with pytest.raises(ValueError, match="latitude"):
        td.SphericalKernelDensity(0.1, degrees=True).fit([[120, 30]])
    with pytest.raises(ValueError, match="zero in row 1"):
        td.SphericalKernelDensity(0.1).fit([[1, 0], [0, 0]])
    with pytest.raises(ValueError, match="bandwidth"):
        td.SphericalKernelDensity([0.1, 0.2]).fit([[1, 0]])


@pytest.mark.parametrize("step", [0.5, 2])
def test_rounded_degrees_move_the_learned_bandwidth_little(step):
    places = torch.randn(1000, 2, dtype=torch.float64) * 8 + torch.tensor([10, 100])
    clean, rounded = (
        td.SphericalKernelDensity("loo", degrees=True).fit(X).bandwidth_
        for X in (places, (places / step).round() * step)
    )
    torch.testing.assert_close(rounded, clean, rtol=0.15, atol=0)


@pytest.mark.parametrize(("names", "degrees"), [(["Lon", "Lat"], True), (["lat", "long"], False)])
def test_places_given_the_wrong_way_are_refused(names, degrees):
    table = pytest.importorskip("pandas").DataFrame([[10.0, 20.0], [30.0, 40.0]], columns=names)
    with pytest.raises(ValueError, match="latitude first"):
        td.SphericalKernelDensity(degrees=degrees).fit(table)
