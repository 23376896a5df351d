"""Small Gaussian sums, which have loops of their own, against plain float64 autograd."""

import math

import pytest
import torch
from brute_force import assert_meets_contract
from hypothesis import given
from hypothesis import strategies as st

import torchdensity as td
from torchdensity.functional import kde_log_prob

pytest.importorskip("numba")


def by_hand(query, data, width, weights, scales, exclude):
    u = (query[:, :, None] - data[:, None]) / width[:, None, None] / scales[:, None, :, None]
    kept = weights[:, None] * (exclude[..., None] != torch.arange(data.shape[1]))
    terms = (kept / kept.sum(2, keepdim=True)).log() - 0.5 * u.square().sum(3)
    volume = (width * math.sqrt(2 * math.pi)).expand(-1, data.shape[2]).log().sum(1, keepdim=True)
    return (terms - data.shape[2] * scales.log()[:, None]).logsumexp(2) - volume


@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(2, 140), st.integers(1, 35)),
    flags=st.tuples(*[st.booleans()] * 5),
    offset=st.sampled_from([0.0, 1e4]),
)
def test_values_and_gradients(sizes, flags, offset):
    (batch, count, points, dim), (single, scalar, weighted, scaled, excluding) = sizes, flags
    dtype = torch.float32 if single else torch.float64
    query, data = (torch.randn(batch, n, dim, dtype=dtype) + offset for n in (count, points))
    width = torch.rand(batch, 1 if scalar else dim, dtype=dtype) + 0.5
    weights, scales = (
        torch.rand(batch, points, dtype=dtype) * on + 0.7 + 0.3 * (not on)
        for on in (weighted, scaled)
    )
    exclude = torch.randint(points, (batch, count)) if excluding else torch.full((1, 1), -1)
    inputs = [x.requires_grad_() for x in (query, data, width)]
    with td.use_backend("numba"):
        actual = kde_log_prob(
            query, data, width[:, 0] if scalar else width, weights=weights if weighted else None,
            bandwidth_type="scalar" if scalar else "diagonal",
            scales=scales if scaled else None, exclude=exclude if excluding else None,
        )  # fmt: skip
    expected = by_hand(*(x.double() for x in (*inputs, weights, scales)), exclude)
    error = 1e-4 if single else 1e-10
    torch.testing.assert_close(actual.double(), expected, atol=error, rtol=error / 10)
    upstream = torch.randn_like(actual)
    ours, theirs = (torch.autograd.grad((v * upstream).sum(), inputs) for v in (actual, expected))
    for one, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(
            one, other, atol=error * 10 * (1 + other.abs().max().item()), rtol=0
        )


def test_they_neither_sort_nor_plan(monkeypatch):
    monkeypatch.delattr("torchdensity._engine.plan.Plan.sums")
    data = torch.randn(1000, 16, requires_grad=True)
    with td.use_backend("numba"):
        value = kde_log_prob(data, data, 0.8)
        value.sum().backward()
    assert_meets_contract(value[:20].detach(), data[:20].detach(), data.detach(), 0.8)


def test_second_derivatives_when_the_queries_are_the_data():
    points = torch.randn(6, 2, dtype=torch.float64, requires_grad=True)
    width = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    with td.use_backend("numba"):
        assert torch.autograd.gradgradcheck(lambda x, h: kde_log_prob(x, x, h), (points, width))
