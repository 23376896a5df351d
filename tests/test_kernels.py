"""Kernels integrate to 1, and their samples follow them."""

import math

import numpy as np
import pytest
import torch
from brute_force import COMPACT, KERNELS, log_mass
from scipy import integrate, stats

import torchdensity as td
from torchdensity.functional import kde_log_prob


def radial_density(kernel, dim):
    """The density of the distance from a single kernel's centre, on a fine grid."""
    radii = np.linspace(0, 1 if kernel in COMPACT else 80, 20_001)
    query = np.zeros((len(radii), dim))
    query[:, 0] = radii
    density = kde_log_prob(query, np.zeros((1, dim)), 1.0, kernel).exp().numpy()
    return radii, density * radii ** (dim - 1) * 2 * math.pi ** (dim / 2) / math.gamma(dim / 2)


RADIAL = [kernel for kernel in KERNELS if kernel != "parzen"]


@pytest.mark.parametrize("kernel", RADIAL)
def test_integrates_to_one(kernel):
    for dim in range(1, 9):
        radii, density = radial_density(kernel, dim)
        assert integrate.simpson(density, x=radii) == pytest.approx(1, abs=1e-8)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("dim", [1, 2, 50, 2048])
def test_peak_matches_the_closed_form(kernel, dim):
    point = np.zeros((1, dim))
    peak = kde_log_prob(point, point, 1.0, kernel).item()
    assert peak == pytest.approx(-log_mass(kernel, dim), abs=5e-11)


@pytest.mark.parametrize("kernel", RADIAL)
@pytest.mark.parametrize("dim", [1, 3])
def test_samples_follow_the_kernel(kernel, dim):
    samples = td.KernelDensity(2.0, kernel).fit(np.ones((1, dim))).sample(20_000).numpy() - 1
    radii, density = radial_density(kernel, dim)
    cdf = integrate.cumulative_trapezoid(density, radii, initial=0)
    distances = np.linalg.norm(samples, axis=1) / 2
    assert stats.kstest(distances, lambda r: np.interp(r, radii, cdf)).pvalue > 1e-3
    assert np.abs(samples.mean(0)).max() < 4 * samples.std() / 20_000**0.5


def test_cube_samples_are_uniform():
    samples = td.KernelDensity([2.0, 6.0], "parzen").fit([[0, 10]]).sample(5000)
    assert stats.kstest(samples[:, 0], stats.uniform(-1, 2).cdf).pvalue > 1e-3
    assert stats.kstest(samples[:, 1], stats.uniform(7, 6).cdf).pvalue > 1e-3


def test_samples_have_the_mixtures_moments():
    matrix = np.array([[1.0, 0.6], [0.6, 2.0]])
    kde = td.KernelDensity(matrix).fit([[0, 0], [4, 0]], sample_weight=[3, 1], sample_scale=[1, 2])
    samples = kde.sample(200_000).numpy()
    np.testing.assert_allclose(samples.mean(0), [1, 0], atol=0.02)
    np.testing.assert_allclose(np.cov(samples.T), 1.75 * matrix + np.diag([3, 0]), atol=0.06)


@pytest.mark.parametrize("kernel", KERNELS)
def test_rules_smooth_equally_with_every_kernel(kernel):
    data = torch.randn(200, 2, dtype=torch.float64)
    width = td.KernelDensity("scott", kernel=kernel).fit(data).bandwidth_
    noise = td.KernelDensity(width, kernel).fit(torch.zeros(1, 2)).sample(100_000)
    np.testing.assert_allclose(noise.std(0), data.std(0) * 200 ** (-1 / 6), rtol=0.015)


@pytest.mark.parametrize(
    ("profile", "name"),
    [
        (lambda r: 7 * torch.exp(-(r**2) / 2), "gaussian"),
        (lambda r: (1 - r**2).clamp(min=0), "epanechnikov"),
        (lambda r: r <= 1, "tophat"),
    ],
)
def test_a_users_profile_is_normalised(profile, name):
    data, query = torch.randn(50, 3).double(), torch.randn(20, 3).double()
    own, named = (kde_log_prob(query, data, 1.5, kernel) for kernel in (profile, name))
    torch.testing.assert_close(own, named, atol=1e-10, rtol=0)


def cauchy(r):
    return 1 / (1 + r**2)


def test_a_heavy_tailed_profile_scores_samples_and_differentiates():
    kde = td.KernelDensity(2.0, cauchy).fit([1.0])
    np.testing.assert_allclose(kde.score_samples([0, 50]), stats.cauchy(1, 2).logpdf([0, 50]))
    assert stats.kstest(kde.sample(5000), stats.cauchy(1, 2).cdf).pvalue > 1e-3
    inputs = [torch.rand(shape).double().requires_grad_() for shape in ((3, 1), (4, 1), ())]
    assert torch.autograd.gradcheck(lambda q, x, h: kde_log_prob(q, x, h, cauchy), inputs)


@pytest.mark.parametrize(
    ("profile", "cause"),
    [
        (cauchy, "not integrable in 2 dimensions"),
        (torch.ones_like, "not integrable"),
        (torch.zeros_like, "zero everywhere"),
        (lambda r: 1 - r, "non-negative"),
        (lambda r: torch.exp(-r) / r, "finite"),
    ],
)
def test_a_bad_profile_is_refused(profile, cause):
    with pytest.raises(ValueError, match=cause):
        td.KernelDensity(1.0, profile).fit(np.eye(2))
