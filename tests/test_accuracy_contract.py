"""Every back end, against float64 brute force, query by query."""

import math

import pytest
import torch
from brute_force import COMPACT, KERNELS, assert_meets_contract, clusters, random_bandwidth
from conftest import INTERPRETED
from hypothesis import given
from hypothesis import strategies as st

import torchdensity as td
from torchdensity.functional import kde_log_prob

KINDS = ["scalar", "diagonal", "full"]


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("dim", [2, 20])
def test_every_kernel(backend, eager_pruning, dtype, kernel, dim):
    data, query = clusters(300, dim, dtype), clusters(70, dim, dtype)
    width = 1.6 * dim**0.5 if kernel in COMPACT else 0.7
    weights = torch.rand(300, dtype=dtype)
    with td.record_passes() as passes:
        actual = kde_log_prob(query, data, width, kernel, weights)
    assert [p.backend for p in passes] == [backend]
    assert actual.isfinite().any()
    assert_meets_contract(actual, query, data, width, kernel, weights=weights)


@given(
    seed=st.integers(0, 2**16),
    dim=st.sampled_from([1, 2, 3, 5, 9, 17] + ([] if INTERPRETED else [33, 70])),
    count=st.integers(2, 330),
    kernel=st.sampled_from(KERNELS + ["gaussian"] * 8),
    kind=st.sampled_from(KINDS),
    log_width=st.floats(-4, 2),
    offset=st.sampled_from([0.0, 1e3, 1e6]),
    apart=st.sampled_from([0.0, 10.0, 1e5]),
    extras=st.sets(st.sampled_from(["weights", "scales", "exclude"])),
)
def test_random_problems(
    backend, eager_pruning, dtype, seed, dim, count, kernel, kind, log_width, offset, apart, extras
):
    torch.manual_seed(seed)
    width = 10**log_width
    data = clusters(count, dim, dtype, apart=apart) + offset
    rows = torch.randint(count, (90,))
    query = data[rows] + (torch.randn(90, dim) * width * torch.rand(90, 1) ** 3 * 3).to(dtype)
    query[:8] = data[rows[:8]]
    query[-8:] += torch.randn(8, dim) * 100
    bandwidth = random_bandwidth(kind, dim, width)
    values = {
        "weights": (8 * torch.randn(count, dtype=dtype)).exp(),
        "scales": (0.5 * torch.randn(count, dtype=dtype)).exp(),
        "exclude": rows,
    }
    options = {name: values[name] for name in extras}
    actual = kde_log_prob(query, data, bandwidth, kernel, **options)
    assert_meets_contract(actual, query, data, bandwidth, kernel, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dim", [1, 3, 64])
def test_two_distant_clusters(backend, dtype, kind, dim):
    far = 1e6 if dtype == torch.float32 else 1e9
    data = torch.randn(100, dim, dtype=dtype) + far * torch.tensor([1.0, -1.0]).repeat(50)[:, None]
    query = data[:40] + 0.3 * torch.randn(40, dim, dtype=dtype)
    bandwidth = random_bandwidth(kind, dim, 0.9)
    assert_meets_contract(kde_log_prob(query, data, bandwidth), query, data, bandwidth)


@pytest.mark.parametrize("width", [0.05, 1.0, 30.0])
def test_scoring_the_data_itself_in_many_dimensions(backend, width):
    data = torch.randn(70, 140 if INTERPRETED else 1536) * 3
    assert_meets_contract(kde_log_prob(data, data, width), data, data, width)


@pytest.mark.parametrize("unit", [1e-25, 1e25])
@pytest.mark.parametrize("dim", [2, 16])
def test_extreme_units(backend, unit, dim):
    data, query = clusters(200, dim) * unit, clusters(50, dim) * unit
    assert_meets_contract(kde_log_prob(query, data, unit), query, data, unit)


def test_a_wild_query_leaves_the_others_alone(backend, eager_pruning):
    data, query = clusters(200, 12), clusters(60, 12)
    query[0], query[1, 3], query[2, 0], query[3] = 1e12, math.nan, math.inf, 1e30
    actual = kde_log_prob(query, data, 0.8)
    assert actual[1].isnan()
    assert actual[2] == actual[3] == -math.inf
    rows = [0, *range(4, 60)]
    assert_meets_contract(actual[rows], query[rows], data, 0.8)


@pytest.mark.parametrize("rtol", [1e-2, 1e-6])
def test_rtol_replaces_the_first_term(backend, eager_pruning, rtol):
    data, query = clusters(500, 2), clusters(100, 2)
    assert_meets_contract(kde_log_prob(query, data, 0.4, rtol=rtol), query, data, 0.4, rtol=rtol)


@pytest.mark.parametrize("kind", ["scalar", "full"])
def test_reduced_precision_settings_change_nothing(backend, kind):
    data, query = clusters(300, 48), clusters(80, 48)
    bandwidth, before = random_bandwidth(kind, 48, 0.6), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(data.device.type, dtype=torch.bfloat16):
            actual = kde_log_prob(query, data, bandwidth)
    finally:
        torch.set_float32_matmul_precision(before)
    assert actual.dtype == torch.float32
    assert_meets_contract(actual, query, data, bandwidth)


@pytest.mark.skipif(INTERPRETED, reason="too large for the interpreter")
@pytest.mark.parametrize("count", [1, 8])
def test_millions_of_equal_terms_do_not_drift(backend, count):
    data = torch.full((3_000_000, 1), 0.3)
    data[0] = 0
    query = torch.zeros(count, 1)
    assert_meets_contract(kde_log_prob(query, data, 1.0), query, data, 1.0)


@pytest.mark.skipif(INTERPRETED, reason="too large for the interpreter")
@pytest.mark.parametrize("dim", [2, 6, 40])
def test_large_heavy_tailed_job_with_default_pruning(backend, dtype, dim):
    data = clusters(20_000, dim, dtype) + 0.1 * torch.empty(20_000, dim, dtype=dtype).cauchy_()
    query = data[::4] + torch.randn(5000, dim, dtype=dtype)
    actual = td.KernelDensity(0.3).fit(data)(query)
    assert_meets_contract(actual[:100], query[:100], data, 0.3)


@pytest.mark.parametrize("kernel", ["gaussian", "exponential", "biweight"])
@pytest.mark.parametrize(("count", "dim"), [(150_000, 3), (2000, 300)])
def test_few_queries_are_read_against_the_rows(dtype, monkeypatch, kernel, count, dim):
    layout = pytest.importorskip("torchdensity._engine.numba.layout")
    monkeypatch.delattr(layout, "build_tree")
    data, rows = clusters(count, dim, dtype) + 1e4, torch.tensor([5, count - 1])
    query = data[rows] + torch.tensor([[0.0], [3.0]])
    bandwidth = random_bandwidth("diagonal", dim, 2 * dim**0.5 if kernel in COMPACT else 0.5)
    options = {"weights": torch.rand(count), "scales": torch.rand(count) + 0.5, "exclude": rows}
    with td.use_backend("numba"):
        actual = kde_log_prob(query, data, bandwidth, kernel, **options)
    assert_meets_contract(actual, query, data, bandwidth, kernel, **options)


def test_batch_axes_broadcast(backend, eager_pruning):
    query, data = torch.randn(2, 1, 40, 3), torch.randn(3, 150, 3)
    bandwidth, weights = torch.rand(2, 3, 3) * 0.3 + 0.1, torch.rand(3, 150)
    actual = kde_log_prob(query, data, bandwidth, weights=weights, bandwidth_type="diagonal")
    assert actual.shape == (2, 3, 40)
    for a in range(2):
        for b in range(3):
            assert_meets_contract(
                actual[a, b], query[a, 0], data[b], bandwidth[a, b], weights=weights[b]
            )


def test_non_contiguous_input(backend):
    data, query = torch.randn(12, 300).T[::2], torch.randn(40, 24)[:, ::2]
    assert_meets_contract(kde_log_prob(query, data, 0.7), query, data, 0.7)
