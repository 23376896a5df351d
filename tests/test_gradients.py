"""The fused first derivatives, against autograd through float64 brute force."""

import pytest
import torch
from brute_force import COMPACT, KERNELS, clusters, log_density, random_bandwidth, wide

from torchdensity.functional import kde_log_prob


def check_gradients(query, data, bandwidth, kernel="gaussian", exclude=None, **per_point):
    """Each gradient must agree to 1e-3 of the summed magnitudes of the queries' contributions."""
    inputs = {"query": query, "data": data, "bandwidth": bandwidth, **per_point}
    ours = {name: x.clone().requires_grad_() for name, x in inputs.items()}
    theirs = {name: wide(x).requires_grad_() for name, x in inputs.items()}
    upstream = torch.randn(len(query), dtype=query.dtype)
    actual = kde_log_prob(kernel=kernel, exclude=exclude, **ours)
    expected, _ = log_density(kernel=kernel, exclude=exclude, **theirs)
    upstream[~actual.isfinite()] = 0
    assert upstream.any()
    gradients = torch.autograd.grad(actual, list(ours.values()), upstream)
    parts = torch.autograd.grad(
        expected,
        list(theirs.values()),
        wide(upstream).diag(),
        is_grads_batched=True,
        allow_unused=True,
    )
    tolerance = 1e-3 if query.dtype == torch.float32 else 1e-8
    for name, gradient, part in zip(inputs, gradients, parts, strict=True):
        part = torch.zeros(1, *gradient.shape, device="cpu") if part is None else part
        size = part.abs().sum(0)
        # One query's contribution is itself a sum, whose terms may cancel.
        size = size + 0.02 * size.max() + 1e-30
        assert gradient.dtype == inputs[name].dtype
        assert ((wide(gradient) - part.sum(0)).abs() <= tolerance * size).all(), name


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_kernel(backend, dtype, kernel):
    data, query = clusters(90, 3, dtype, groups=2), clusters(20, 3, dtype, groups=2)
    bandwidth = random_bandwidth("diagonal", 3, 3.0 if kernel in COMPACT else 0.6)
    check_gradients(query, data, bandwidth, kernel, weights=torch.rand(90, dtype=dtype) + 0.1)


@pytest.mark.parametrize("kind", ["scalar", "diagonal", "full"])
@pytest.mark.parametrize(("dim", "apart"), [(1, 10), (2, 1e5), (5, 10), (19, 0), (19, 1e4)])
def test_every_bandwidth_shape_and_input(backend, eager_pruning, dtype, kind, dim, apart):
    data = clusters(150, dim, dtype, apart=apart)
    rows = torch.randint(150, (24,))
    check_gradients(
        data[rows] + 0.5 * torch.randn(24, dim, dtype=dtype),
        data,
        random_bandwidth(kind, dim, 0.9),
        exclude=rows,
        weights=torch.rand(150, dtype=dtype) + 0.1,
        scales=torch.rand(150, dtype=dtype) * 0.4 + 0.8,
    )


@pytest.mark.parametrize("dim", [2, 40])
def test_fresh_queries(backend, eager_pruning, dim):
    check_gradients(
        torch.randn(30, dim), torch.randn(300, dim), random_bandwidth("diagonal", dim, 0.8)
    )


@pytest.mark.parametrize("distance", [1e2, 1e5])
def test_far_queries_share_their_gradient_out_exactly(backend, distance):
    query = torch.randn(10, 2)
    query[:5] *= distance
    check_gradients(query, torch.randn(50, 2), torch.tensor(0.5), weights=torch.rand(50))


@pytest.mark.parametrize("dim", [2, 16])
def test_small_gradients_beside_a_dominant_coincident_point(backend, eager_pruning, dim):
    data = torch.zeros(130, dim)
    data[:, 0] = torch.arange(130) * 6 + torch.rand(130)
    check_gradients(data[::4].clone(), data, torch.tensor(1.0))


@pytest.mark.parametrize("unit", [1e-24, 1e20])
def test_extreme_units(backend, unit):
    bandwidth = torch.tensor([0.5, 0.7], dtype=torch.float64) * unit
    check_gradients(torch.randn(10, 2) * unit, torch.randn(50, 2) * unit, bandwidth)


def test_a_zero_weight_has_a_gradient(backend):
    weights = torch.tensor([1.0, 0.0], requires_grad=True)
    kde_log_prob(
        torch.tensor([[1.0]]), torch.tensor([[0.0], [1.0]]), 1.0, weights=weights
    ).backward()
    assert weights.grad.tolist() == pytest.approx([0, torch.e**0.5 - 1], abs=1e-4)


def test_an_overflowing_loss_reaches_every_gradient(backend):
    query, data = torch.randn(5, 2), torch.randn(9, 2, requires_grad=True)
    kde_log_prob(query, data, 1.0).backward(torch.full((5,), torch.inf))
    assert not data.grad.isfinite().any()
