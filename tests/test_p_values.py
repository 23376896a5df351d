"""Which rows count as the same point, and how their copies are held out."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone

import torchdensity as td
from torchdensity.estimators.row_index import EqualRows, SameDirection

MODELS = [td.KNeighborsDensity(2), td.KNeighborsDensity(10, "manhattan")]
MODELS += [
    td.KernelDensity(),
    td.KernelDensity("scott"),
    td.KernelDensity(0.5),
    td.OutlierDetector(),
]


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_a_few_copies_do_not_hide_an_outlier(model):
    X = torch.cat([torch.randn(1000, 20), torch.full((3, 20), 6.0)])
    p = clone(model).fit(X).p_value(X)
    assert p[-3:].tolist() == pytest.approx([4 / 1004] * 3)


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_a_value_that_many_rows_share_is_typical(model):
    model = clone(model).fit(np.random.default_rng(0).poisson(3, 2000))
    p = model.p_value([2, 3, 30])
    assert (p[:2] > 0.2).all() and p[2] < 0.01


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_resampled_rows_calibrate_as_fresh_ones(model):
    X = torch.randn(1500, 12).repeat_interleave(torch.randint(1, 6, (1500,)), 0)
    p = clone(model).fit(X).p_value(torch.randn(3000, 12))
    assert 0.03 < (p < 0.05).float().mean() < 0.07


def test_copies_are_scored_by_the_model_without_them():
    X = torch.randn(60, 2, dtype=torch.float64).repeat_interleave(torch.arange(60) % 4 + 1, 0)
    scores = [td.KNeighborsDensity(3).fit(X[(row != X).any(1)])(row) for row in X]
    ranks = (torch.stack(scores)[:, None] >= torch.stack(scores) - 1e-12).sum(1)
    p = td.KNeighborsDensity(3).fit(X).p_value(X)
    # Two rows that are each other's K-th neighbour tie, and rounding may order them.
    torch.testing.assert_close(p, (ranks + 1).double() / 151, rtol=0, atol=4.1 / 151)
    assert (p - (ranks + 1) / 151).abs().median() < 1e-6


@pytest.mark.parametrize(
    "model", [td.KNeighborsDensity(1, "cosine"), td.SphericalKernelDensity()], ids=repr
)
def test_a_direction_is_known_at_any_length(model, dtype):
    X = torch.randn(1000, 64, dtype=dtype) + 1
    X[:3] *= -1
    model = clone(model).fit(X)
    p = model.p_value(X)
    assert (p[:3] < 0.01).all()
    for same in (3 * X, X * torch.rand(1000, 1, dtype=dtype) * 1e9, (0.1 * X).float()):
        torch.testing.assert_close(model.p_value(same).to(dtype), p)


def test_an_angle_is_known_in_any_turn(dtype):
    X = torch.randn(500, 8, dtype=dtype) * 10 + 180
    X[0, :4] = 0.3
    model = td.KernelDensity(5.0, period=[360] * 4 + [None] * 4).fit(X)
    turns = torch.tensor([360, -360, 720, 0, 0, 0, 0, 0])
    assert model.p_value(X)[0] < 0.01
    torch.testing.assert_close(model.p_value(X + turns), model.p_value(X))


@given(seed=st.integers(0, 2**16), dim=st.sampled_from([2, 3, 50]), directional=st.booleans())
def test_copies_are_grouped_and_found(dtype, seed, dim, directional):
    torch.manual_seed(seed)
    distinct, source = torch.randn(30, dim, dtype=dtype), torch.randint(20, (60,))
    lengths = torch.rand(90, 1, dtype=dtype) + 0.1 if directional else torch.ones(90, 1)
    index = (SameDirection if directional else EqualRows)(distinct[source] * lengths[:60])
    leaders, found = index.copies(), index.find(distinct * lengths[60:])
    assert torch.equal(leaders[:, None] == leaders, source[:, None] == source)
    assert torch.equal(leaders[leaders], leaders)
    present = torch.isin(torch.arange(30), source)
    assert torch.equal(found >= 0, present)
    assert torch.equal(source[found[present]], torch.arange(30)[present])


@pytest.mark.parametrize("bandwidth", [0.4, "scott"])
def test_counts_equal_repeating_the_rows(bandwidth):
    X, query = torch.randn(2, 80, 2, dtype=torch.float64)
    counts = torch.tensor([1, 2, 3, 40]).repeat(20)
    counted = td.KernelDensity(bandwidth).fit(X, counts=counts)
    repeated = td.KernelDensity(bandwidth).fit(X.repeat_interleave(counts, 0))
    for rows in (X, query):
        torch.testing.assert_close(counted.p_value(rows), repeated.p_value(rows))
