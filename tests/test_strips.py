"""Compact kernels summed from running totals along strips meet the same contract."""

import pytest
import torch
from brute_force import COMPACT, assert_meets_contract, clusters, random_bandwidth
from hypothesis import given, settings
from hypothesis import strategies as st
from test_grid import served

import torchdensity as td
from torchdensity._engine.lattice import design
from torchdensity.functional import kde_log_prob

pytest.importorskip("numba")
IN_TWO_DIMENSIONS = ["parzen", "tophat", "epanechnikov", "biweight", "triweight"]


@pytest.fixture
def eager_strips(monkeypatch):
    monkeypatch.setitem(design.SPEEDS, "numba", design.SPEEDS["numba"]._replace(pair=1e-3))
    with td.use_backend("numba"):
        yield


def check(query, data, bandwidth, kernel, share=0.5, **options):
    with td.record_passes() as passes:
        actual = kde_log_prob(query, data, bandwidth, kernel=kernel, **options)
    assert served(passes, "grid") >= share * len(query)
    rows = torch.cat([actual.argsort()[:40], torch.randint(len(query), (60,))])
    options |= {"exclude": options["exclude"][rows]} if "exclude" in options else {}
    assert_meets_contract(actual[rows], query[rows], data, bandwidth, kernel, **options)


@pytest.mark.parametrize(
    ("dim", "kernel"),
    [*((1, name) for name in COMPACT), *((2, name) for name in IN_TWO_DIMENSIONS)],
)
def test_every_kernel(eager_strips, dtype, dim, kernel):
    data, query = torch.randn(2, 3001, dim, dtype=dtype)
    check(1.3 * query, data, random_bandwidth("diagonal", dim, 1.1), kernel)


@settings(max_examples=20, phases=["generate"])
@given(
    seed=st.integers(0, 999),
    dim=st.integers(1, 2),
    kind=st.sampled_from(["scalar", "diagonal", "full"]),
    shape=st.sampled_from(["one point", "clusters", "distant", "cauchy", "rounded"]),
    extras=st.sets(st.sampled_from(["weights", "exclude"])),
)
def test_random_problems(eager_strips, dtype, seed, dim, kind, shape, extras):
    torch.manual_seed(seed)
    data = clusters(2000 + seed, dim, dtype, groups=2, apart={"distant": 1e3}.get(shape, 3))
    data = data.cauchy_() if shape == "cauchy" else data * 0 + 1e3 if shape == "one point" else data
    rows = torch.randint(len(data), (1500,))
    query = data[rows] + torch.randn(1500, dim, dtype=dtype) * torch.rand(1500, 1) ** 2 * 2
    if shape == "rounded":
        data, query = (data * 4).round() / 4, (query * 4).round() / 4
    query[:2], data[0] = torch.tensor([[1e30], [-1e12]]), -1e12 if kind != "full" else 0
    values = {"weights": (4 * torch.randn(len(data), dtype=dtype)).exp(), "exclude": rows}
    options = {name: values[name] for name in extras}
    check(query, data, random_bandwidth(kind, dim, 1.0), "epanechnikov", **options)


@pytest.mark.parametrize("dim", [1, 2])
def test_points_exactly_on_the_edge_count(eager_strips, dim):
    data = torch.randint(12, (3000, dim)).double()
    counts = (torch.cdist(data, data, compute_mode="donot_use_mm_for_euclid_dist") <= 5).sum(1)
    actual = kde_log_prob(data, data, 5.0, kernel="tophat")
    torch.testing.assert_close(actual - actual[0], (counts.double() / counts[0]).log())


def test_a_faint_sum_beside_a_heavy_cluster_is_measured_in_pairs(eager_strips, dtype):
    data = torch.rand(4000, 1, dtype=dtype) * 1e-4
    check(1 - torch.logspace(-4, -1, 200, dtype=dtype)[:, None], data, 1.0, "triweight")


@pytest.mark.parametrize("kernel", ["epanechnikov", "biweight", "triweight"])
@pytest.mark.parametrize("kind", ["diagonal", "full"])
@pytest.mark.parametrize("weighted", [False, True])
def test_crowded_queries_share_their_points(eager_strips, dtype, kernel, kind, weighted):
    data, query = (
        torch.randn(9001, 2, dtype=dtype) + 50,
        torch.randn(7003, 2, dtype=dtype) / 3 + 50.7,
    )
    options = {"weights": torch.randn(9001, dtype=dtype).clamp_min(0)} if weighted else {}
    check(query, data, random_bandwidth(kind, 2, 1.0), kernel, **options)


def test_crowded_queries_at_the_edge_of_a_heavy_cluster(eager_strips, dtype):
    data, query = torch.rand(4000, 2, dtype=dtype) * 1e-4, torch.rand(2000, 2, dtype=dtype) * 1e-3
    query[:, 0] += 0.99 + 0.007 * (dtype == torch.float64)
    check(query, data, 1.0, "triweight")


def test_large_jobs_choose_the_strips_themselves():
    data, query = torch.randn(2, 30_000, 2)
    check(query, data, 0.4, "biweight", share=1.0)
