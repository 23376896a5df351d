"""soft_histogram against closed forms, SciPy and numerical gradients."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from torchdensity.functional import _histogram as histogram
from torchdensity.functional._histogram import soft_histogram

both_kinds = pytest.mark.parametrize("bandwidth", [None, 0.3])
EDGES = [np.array([-2, -1, 0.5, 1, 3]), np.linspace(-1, 1, 4)]


@both_kinds
@given(values=st.lists(st.floats(-1e3, 1e3), max_size=20), bins=st.integers(1, 9))
def test_counts_total_n_with_values_on_and_beyond_both_ends(bandwidth, values, bins):
    data = torch.tensor([0.0, 1.0, *values])[:, None]
    counts = soft_histogram(data, bins, (0, 1), bandwidth=bandwidth)
    assert counts.shape == (bins,) and counts.dtype == torch.float32 and (counts >= 0).all()
    assert counts.sum().item() == pytest.approx(len(data))


@both_kinds
def test_equals_brute_force(bandwidth):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(50, 2)), rng.random(50)

    def shares(values, edges):
        if bandwidth is None:
            centres = (edges[1:] + edges[:-1]) / 2
            return np.stack([np.interp(values, centres, row) for row in np.eye(len(centres))], 1)
        return np.diff(stats.norm.cdf([-np.inf, *edges[1:-1], np.inf], values[:, None], bandwidth))

    expected = np.einsum("n,ni,nj->ij", weights, *map(shares, X.T, EDGES))
    counts = soft_histogram(X, EDGES, weights=weights, bandwidth=bandwidth)
    np.testing.assert_allclose(counts, expected, atol=1e-13)


def test_a_narrow_gaussian_gives_the_plain_histogram():
    X = np.random.default_rng(0).random((200, 3))
    expected, _ = np.histogramdd(X, (2, 3, 4), [(0, 1)] * 3)
    np.testing.assert_allclose(soft_histogram(X, (2, 3, 4), (0, 1), bandwidth=1e-9), expected)


def test_both_tails_keep_their_digits():
    counts = soft_histogram([[0.0]], [-21, -20, 20, 21], bandwidth=1.0)
    np.testing.assert_allclose(counts[[0, 2]], stats.norm.sf(20), rtol=1e-11)


@both_kinds
@pytest.mark.parametrize("chunked", [False, True])
def test_gradients(bandwidth, chunked, monkeypatch):
    if chunked:
        monkeypatch.setattr(histogram, "_VALUES_AT_ONCE", 1)
    inputs = [torch.randn(5, 2), torch.rand(5) + 0.1, *[torch.tensor([0.3, 0.6])] * bool(bandwidth)]
    inputs = [t.double().requires_grad_() for t in inputs]

    def counts(data, weights, width=None):
        return soft_histogram(data, EDGES, weights=weights, bandwidth=width)

    assert torch.autograd.gradcheck(counts, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(counts, inputs, fast_mode=True)


def test_a_gaussian_on_an_edge_has_its_gradient():
    data = torch.zeros(1, 1, requires_grad=True)
    soft_histogram(data, 2, (-1, 1), bandwidth=1.0)[1].backward()
    assert data.grad.item() == pytest.approx(1 / math.sqrt(2 * math.pi))


@both_kinds
def test_batches_broadcast_and_keep_nan_to_themselves(bandwidth):
    data, weights = torch.randn(3, 20, 2), torch.rand(4, 1, 20)
    data[2, 0, 0] = math.nan

    def counts(data, weights=None):
        return soft_histogram(data, (5, 3), (-2, 2), weights, bandwidth=bandwidth)

    batched = counts(data, weights)
    assert batched.shape == (4, 3, 5, 3)
    assert batched.isnan().flatten(2).any(2).tolist() == [[False, False, True]] * 4
    torch.testing.assert_close(batched[3, 1], counts(data[1], weights[3, 0]))
    torch.testing.assert_close(torch.vmap(counts)(data[:2]), counts(data[:2]))
    assert counts(data[:0]).shape == (0, 5, 3)


@both_kinds
def test_compiles_as_one_graph(bandwidth):
    def counts(data):
        return soft_histogram(data, (4, 3), (0, 1), bandwidth=bandwidth)

    data = torch.rand(9, 2)
    torch.testing.assert_close(
        torch.compile(counts, backend="eager", fullgraph=True)(data), counts(data)
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"range": None}, "together with a range"),
        ({"bins": "auto"}, "together with a range"),
        ({"bins": 10**6}, "cells"),
        ({"bandwidth": 0}, "positive"),
        ({"bandwidth": [1, 2, 3]}, "shape"),
        ({"weights": [1, -1]}, "non-negative"),
        ({"data": [0.0, 1.0]}, "shape"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        soft_histogram(**{"data": torch.rand(2, 2), "bins": 3, "range": (0, 1)} | arguments)


@pytest.mark.parametrize("bandwidth", [None, 0.3])
def test_masked_rows_count_for_nothing(bandwidth):
    data, weights = torch.rand(3, 8, 2, dtype=torch.float64), torch.rand(3, 8, dtype=torch.float64)
    mask = torch.rand(3, 8) < 0.6
    mask[2] = False
    data[~mask], weights[~mask] = torch.nan, -torch.inf
    inputs = data.requires_grad_(), weights.requires_grad_()
    counts = soft_histogram(data, 4, (0, 1), weights, bandwidth=bandwidth, mask=mask)
    for i, real in enumerate(mask):
        alone = soft_histogram(data[i, real], 4, (0, 1), weights[i, real], bandwidth=bandwidth)
        torch.testing.assert_close(counts[i], alone)
    for gradient in torch.autograd.grad(counts.square().sum(), inputs):
        assert gradient.isfinite().all() and not gradient[~mask].any() and gradient[mask].any()


def test_an_overflowed_weight_gives_counts_that_a_gradient_scaler_skips():
    counts = soft_histogram(torch.rand(3, 1), 4, (0, 1), torch.tensor([1, torch.inf, 1]))
    assert not counts.isfinite().all()
