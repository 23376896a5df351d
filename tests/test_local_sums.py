"""Sums of kernels that each have their own covariance, against float64 brute force."""

import math

import pytest
import torch
from conftest import INTERPRETED
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal

import torchdensity as td
from torchdensity._model.local import DenseCovariances, LocalCovariances
from torchdensity._model.local_sum import LocalSum

COUNT = 24 if INTERPRETED else 200
FORMS = [3] if INTERPRETED else [2, 6, 43]


def problem(dim, dtype=torch.float64, count=COUNT, apart=3.0, floor=0.05):
    """Centres, covariances, log weights and queries: two clusters, each thin in some directions."""
    mixing = torch.randn(dim, dim) * torch.logspace(0, -1, dim)[:, None]
    centres = (torch.randn(count, dim) @ mixing).to(dtype)
    centres[::2] += apart
    rank = min(8, count)
    neighbours = torch.cdist(centres.double(), centres.double()).topk(rank, largest=False).indices
    base = (mixing.T @ mixing + 0.002 * dim * torch.eye(dim)).double()
    covariances = LocalCovariances.of_neighbours(centres, neighbours, 1.0, floor, base)
    rows = torch.randint(count, (3 * count // 4 + 1,))
    far = torch.logspace(-2, 1.5, len(rows))[:, None]
    query = (centres[rows] + covariances.draw(rows) * far).to(dtype)
    return centres, covariances, 2 * torch.randn(count, dtype=torch.float64), query


def log_terms(centres, covariances, log_weights, query):
    normal = MultivariateNormal(centres.double(), covariances.covariances(), validate_args=False)
    return normal.log_prob(query.double()[:, None]) + log_weights


def assert_meets_contract(actual, expected, covariances, log_weights, rtol=None):
    peaks = log_weights - covariances.covariances().mul(2 * math.pi).logdet() / 2
    depth = peaks.logsumexp(0) - expected
    absolute, per_nat = (1e-4, 1e-5) if actual.dtype == torch.float32 else (1e-10, 1e-12)
    ulp = torch.finfo(actual.dtype).eps * expected.abs()
    allowed = ((rtol or absolute) + per_nat * depth + 2 * ulp).nan_to_num(posinf=0.0)
    assert ((actual == expected) | ((actual - expected).abs() <= allowed)).all()


@settings(max_examples=3 if INTERPRETED else 12, phases=["generate"])
@given(
    seed=st.integers(0, 999),
    dim=st.sampled_from([1, 2, 5] if INTERPRETED else [1, 2, 3, 5, 9, 20, 43]),
    count=st.sampled_from([1, COUNT // 3, COUNT]),
    apart=st.sampled_from([3.0, 1e3]),
    floor=st.sampled_from([0.01, 0.3]),
    rtol=st.sampled_from([None, 1e-3]),
    groups=st.booleans(),
)
def test_random_problems(backend, dtype, seed, dim, count, apart, floor, rtol, groups):
    torch.manual_seed(seed)
    # The low-rank form rounds positions in units of its base, which should span the data.
    apart = min(apart, 30.0) if dim > 40 else apart
    centres, covariances, log_weights, query = problem(dim, dtype, count, apart, floor)
    ids, query_ids = torch.randint(5, (count,)), torch.randint(5, (len(query),))
    terms = log_terms(centres, covariances, log_weights, query)
    terms = terms.masked_fill((query_ids[:, None] == ids) & groups, -math.inf)
    total = LocalSum(centres, covariances, log_weights, ids, rtol)
    actual = total.log_sum(query, query_ids if groups else None)
    assert actual.dtype == dtype
    assert_meets_contract(actual, terms.logsumexp(1), covariances, log_weights, rtol)


@pytest.mark.parametrize("dim", FORMS)
def test_odd_queries_keep_to_their_rows(backend, dtype, dim):
    centres, covariances, log_weights, query = problem(dim, dtype)
    log_weights[:3], query[3, 0] = -math.inf, 1e12
    expected = log_terms(centres, covariances, log_weights, query).logsumexp(1)
    query[0, 1], query[1, 0] = math.nan, math.inf
    total = LocalSum(centres, covariances, log_weights)
    with td.record_passes() as passes:
        actual = total.log_sum(query)
    assert actual[0].isnan() and actual[1] == -math.inf
    assert_meets_contract(actual[2:], expected[2:], covariances, log_weights)
    assert passes[0].backend == backend or (backend == "triton" and dim > 40)
    assert total.log_sum(query[:0]).shape == (0,)
    baseline = expected[4:] + 8
    beside = total.log_sum(query[4:], baseline=baseline).double().logaddexp(baseline).to(dtype)
    assert_meets_contract(beside, expected[4:].logaddexp(baseline), covariances, log_weights)


def test_a_covariance_that_is_not_positive_definite_is_refused():
    with pytest.raises(ValueError, match="positive definite"):
        LocalSum(torch.zeros(1, 2), LocalCovariances.of(torch.ones(1, 2, 2)))


@pytest.mark.parametrize("dim", FORMS)
@pytest.mark.parametrize("everything", [False, True])
def test_gradients(backend, dtype, dim, everything):
    centres, covariances, log_weights, query = problem(dim, dtype, COUNT // 2)
    query, ids = query[: 2 * len(query) // 3], torch.arange(len(centres)) % 7
    shapes = [x for x in covariances.tensors().values() if x.is_floating_point()]
    shapes = [x for x in shapes if x is not centres]
    inputs = [query, centres, log_weights, *shapes] if everything else [query]
    upstream, query_ids = torch.randn(len(query), dtype=dtype), ids[: len(query)]
    inputs = [x.requires_grad_() for x in inputs]
    actual = LocalSum(centres, covariances, log_weights, ids).log_sum(query, query_ids)
    terms = log_terms(centres, covariances, log_weights, query)
    expected = terms.masked_fill(query_ids[:, None] == ids, -math.inf).logsumexp(1)
    found, true = (torch.autograd.grad(x, inputs, upstream.to(x.dtype)) for x in (actual, expected))
    for values, one, other in zip(inputs, found, true, strict=True):
        triangle = values.ndim > 1 and values.shape[-2:] == (dim, dim)
        error = (one - other).tril() if triangle else one - other
        assert error.abs().max() <= (3e-4 if dtype == torch.float32 else 1e-8) * other.abs().max()


@pytest.mark.parametrize("dim", [2, 43])
def test_second_derivatives_and_transforms(backend, dim):
    centres, covariances, log_weights, query = problem(dim, count=10)
    query, total = query[2:5], LocalSum(centres, covariances, log_weights)

    def reference(query):
        return log_terms(centres, covariances, log_weights, query).logsumexp(1)

    def slope_loss(function):
        points = query.clone().requires_grad_()
        (slopes,) = torch.autograd.grad(function(points).square().sum(), points, create_graph=True)
        return torch.autograd.grad(slopes.square().sum(), points)

    for derive in (
        slope_loss,
        lambda f: torch.func.jvp(f, (query,), (query.flip(0),)),
        lambda f: torch.func.vmap(torch.func.grad(lambda q: f(q[None])[0]))(query),
    ):
        torch.testing.assert_close(derive(total.log_sum), derive(reference))


@pytest.mark.parametrize("dim", FORMS)
def test_mean_shift_steps(backend, dtype, dim):
    centres, covariances, log_weights, query = problem(dim, dtype, COUNT // 2)
    query, total = query[: len(query) // 2], LocalSum(centres, covariances, log_weights)
    sums, steps = total.mean_shift(query)
    shares = log_terms(centres, covariances, log_weights, query).softmax(1)
    precisions = covariances.covariances().inverse()
    pull = torch.einsum("mk,kij,mkj->mi", shares, precisions, (centres - query[:, None]).double())
    mean = torch.einsum("mk,kij->mij", shares, precisions)
    expected = torch.linalg.solve(mean, pull)
    error = torch.einsum("mi,mij,mj->m", steps - expected, mean, steps - expected)
    size = (expected * pull).sum(1)
    assert (
        error <= (1e-6 if isinstance(covariances, DenseCovariances) else 0.05) * size + 1e-8
    ).all()
    assert (total.log_sum(query + steps) >= sums - 1e-3).all()


@pytest.mark.skipif(INTERPRETED, reason="the operator is the same on every back end")
@pytest.mark.parametrize("dim", [2, 43])
def test_the_compiler_sees_one_operator(dim):
    centres, covariances, log_weights, query = problem(dim, count=12)
    total = LocalSum(centres, covariances, log_weights)

    class Model(torch.nn.Module):
        def forward(self, query):
            return total.log_sum(query)

    query.requires_grad_()
    expected = log_terms(centres, covariances, log_weights, query).logsumexp(1)
    actual = torch.compile(Model(), backend="aot_eager", fullgraph=True)(query)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), query) for x in (actual, expected)))
    exported = torch.export.export(
        Model(), (query[:4].detach(),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    torch.testing.assert_close(exported.module()(query.detach()), expected.detach())
