"""Entropy, divergence and mutual information, against the Gaussian closed forms."""

import math

import pytest
import torch

from torchdensity.functional import entropy, kl_divergence, mutual_information


def correlated(count, rho):
    x = torch.randn(count, 1)
    return x, rho * x + (1 - rho**2) ** 0.5 * torch.randn(count, 1)


def test_entropy_of_a_batch():
    sample = torch.cat(correlated(5000, 0.9), 1)
    expected = math.log(2 * math.pi * math.e) + math.log(1 - 0.81) / 2
    actual = entropy(torch.stack([sample, sample * 3]))
    assert actual.tolist() == pytest.approx([expected, expected + 2 * math.log(3)], abs=0.05)


def test_kl_divergence():
    p, q = torch.randn(6000, 2), torch.randn(7000, 2) * 1.5 + 0.5
    expected = 2 * (math.log(1.5) + (1 + 0.25) / (2 * 2.25) - 0.5)
    assert kl_divergence(p, q).item() == pytest.approx(expected, abs=0.05)
    assert kl_divergence(p, torch.randn(6000, 2), 0.3).item() == pytest.approx(0, abs=0.03)


@pytest.mark.parametrize("rho", [0.0, 0.6, 0.99])
def test_mutual_information(rho):
    expected = -math.log(1 - rho**2) / 2
    assert mutual_information(*correlated(6000, rho)).item() == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("estimate", [lambda x, y: entropy(x), kl_divergence, mutual_information])
def test_gradients(estimate):
    samples = [torch.randn(20, 2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(estimate, samples, fast_mode=True)


def test_a_dead_feature_keeps_everything_finite():
    sample = torch.cat([torch.randn(50, 2), torch.zeros(50, 1)], 1).requires_grad_()
    entropy(sample).backward()
    assert sample.grad.isfinite().all()
