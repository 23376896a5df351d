"""The lattice layer meets the same contract, and leaves what it cannot certify to the exact path."""

import math

import pytest
import torch
from brute_force import assert_meets_contract, clusters, random_bandwidth
from conftest import INTERPRETED
from hypothesis import given, settings
from hypothesis import strategies as st
from stand_in import stand_in
from test_gradients import check_gradients

import torchdensity as td
from torchdensity._engine.columns import FIRST, LOG_UNIT, SLOPE, TOTAL, Moments
from torchdensity._engine.lattice import design, reading
from torchdensity._engine.problem import TOLERANCE, Cloud, Problem
from torchdensity._engine.sums import run_kernel_sum
from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._runtime import loops
from torchdensity.functional import kde_log_prob

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the lattice has no Triton kernel")


@pytest.fixture
def eager_grid(monkeypatch):
    """Makes pairs look slow, so that small jobs go to the lattice."""
    monkeypatch.setattr("torchdensity._engine.direct.MOST_PAIRS", 0)
    for name, speeds in design.SPEEDS.items():
        monkeypatch.setitem(design.SPEEDS, name, speeds._replace(pair=1e-3, tap=1e-9, node=1e-6))


def served(passes, method):
    return sum(p.queries for p in passes if p.method == method)


@settings(max_examples=16, phases=["generate"])
@given(
    seed=st.integers(0, 999),
    dim=st.integers(1, 3),
    kind=st.sampled_from(["scalar", "diagonal", "full"]),
    shape=st.sampled_from(["one point", "clusters", "distant", "cauchy"]),
    extras=st.sets(st.sampled_from(["weights", "exclude", "scales"])),
)
def test_random_problems(backend, eager_grid, dtype, seed, dim, kind, shape, extras):
    torch.manual_seed(seed)
    data = clusters(200, dim, dtype, groups=2, apart={"distant": 1e5}.get(shape, 3))
    data = data.cauchy_() if shape == "cauchy" else data * 0 + 1e3 if shape == "one point" else data
    rows = torch.randint(200, (300,))
    query = data[rows] + torch.randn(300, dim, dtype=dtype) * torch.rand(300, 1) ** 2 * 9
    values = {"weights": (6 * torch.randn(200, dtype=dtype)).exp(), "exclude": rows}
    values["scales"] = (torch.rand(200, dtype=dtype) * (seed % 4) / dim**2).exp()
    bandwidth, options = random_bandwidth(kind, dim, 1.0), {name: values[name] for name in extras}
    with td.record_passes() as passes:
        actual = kde_log_prob(query, data, bandwidth, **options)
    assert served(passes, "grid") > 50
    assert_meets_contract(actual, query, data, bandwidth, **options)


def test_one_lattice_never_spans_so_far_that_positions_round(backend, eager_grid):
    data = torch.randn(200, 1, dtype=torch.float64) + 9e4 * (torch.arange(200) % 3)[:, None]
    query = data + 7 * torch.randn(200, 1, dtype=torch.float64).sign()
    with td.record_passes() as passes:
        actual = kde_log_prob(query, data, 0.9)
    assert served(passes, "grid") > 50
    assert_meets_contract(actual, query, data, 0.9)


@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize("rtol", [None, 1e-2])
@pytest.mark.parametrize("choice", range(6))
def test_every_stencil_holds_against_a_single_point(
    backend, eager_grid, dtype, monkeypatch, dim, rtol, choice
):
    """The worst case: nothing averages out, and the whole sum comes from one distance."""
    monkeypatch.setattr(
        "torchdensity._engine.lattice.routing.stencils",
        lambda *a: design.stencils(*a)[max(choice, 3 * (dim == 3)) :][:1],
    )
    data = torch.rand(1, dim, dtype=dtype).expand(2, dim)
    query = (
        torch.nn.functional.normalize(torch.randn(400, dim, dtype=dtype)) * torch.rand(400, 1) * 8
    )
    with td.record_passes() as passes:
        actual = kde_log_prob(query, data, 1.0, rtol=rtol)
    assert served(passes, "grid") > 200
    assert_meets_contract(actual, query, data, 1.0, rtol=rtol)


@pytest.mark.parametrize("kind", ["scalar", "diagonal", "full"])
@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize("exclude", [False, True])
def test_gradients(backend, eager_grid, kind, dim, exclude):
    data, rows = torch.randn(150, dim), torch.randint(150, (60,))
    query = data[rows] + 0.3 * torch.randn(60, dim)
    query[0] += 12
    with td.record_passes() as passes:
        check_gradients(
            query,
            data,
            random_bandwidth(kind, dim, 0.6),
            exclude=rows if exclude else None,
            weights=torch.rand(150) + 0.1,
        )
    assert served(passes, "grid") > 50


@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize("exclude", [False, True])
def test_gradients_under_per_point_widths(backend, eager_grid, dim, exclude):
    data, rows = torch.randn(150, dim), torch.randint(150, (60,))
    with td.record_passes() as passes:
        check_gradients(
            data[rows] + 0.5 * torch.randn(60, dim),
            data,
            random_bandwidth("diagonal", dim, 0.7),
            exclude=rows if exclude else None,
            scales=(torch.rand(150) * 3 / dim).exp(),
        )
    assert served(passes, "grid") > 40


@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize("scale", [1.001, 1.04, 1.3, 1.99, 2.0, 7.7])
def test_every_width_holds_against_a_single_point(backend, eager_grid, dtype, dim, scale):
    """The first point, of no weight, sets where the bands begin."""
    data = torch.rand(1, dim, dtype=dtype).expand(2, dim)
    options = {
        "weights": torch.tensor([0.0, 1.0]),
        "scales": torch.tensor([1.0, scale], dtype=dtype),
    }
    query = torch.nn.functional.normalize(torch.randn(400, dim, dtype=dtype))
    query *= torch.rand(400, 1) * 8 * scale
    with td.record_passes() as passes:
        actual = kde_log_prob(query, data, 1.0, **options)
    assert served(passes, "grid") > 200
    assert_meets_contract(actual, query, data, 1.0, **options)


def test_kernels_too_narrow_for_a_lattice_are_summed_in_pairs(backend, eager_grid):
    data, scales = torch.randn(300, 2), torch.ones(300)
    scales[::3], rows = 2e-3, torch.randint(300, (300,))
    query = data[rows] + 1e-3 * torch.randn(300, 2)
    with td.record_passes() as passes:
        actual = kde_log_prob(query, data, 0.5, scales=scales, exclude=rows.flip(0))
    assert served(passes, "grid") > 200 and any(p.points == 100 for p in passes)
    assert_meets_contract(actual, query, data, 0.5, scales=scales, exclude=rows.flip(0))


@pytest.mark.parametrize("groups", [3, 40, 2**40])
@pytest.mark.parametrize("moments", [Moments.NONE, Moments.SECOND])
@pytest.mark.parametrize("stretched", [False, True])
def test_groups_are_left_out(backend, eager_grid, dtype, groups, moments, stretched):
    points, queries = (
        Cloud(torch.randn(1, 200, 2, dtype=dtype), ids=torch.randint(groups, (1, 200)) - 1)
        for _ in range(2)
    )
    queries.ids[0, :50] = points.ids[0, 50:100]
    stretch = torch.rand(1, 200, dtype=dtype) * stretched * 5 + 1
    points.stretch, scale = stretch if stretched else None, torch.ones(1, 2, dtype=dtype)
    with td.record_passes() as passes:
        sums = run_kernel_sum(Problem(queries, points, scale, GAUSSIAN, moments, TOLERANCE[dtype]))
    assert served(passes, "grid") > 150
    u, sums = points.coords.double() - queries.coords.double().transpose(0, 1), sums[0].double()
    terms = (u.square().sum(2) * stretch / -2).exp() * (points.ids != queries.ids.T)
    shares = sums / terms.sum(1, keepdim=True) * sums[:, LOG_UNIT, None].exp()
    assert (shares[:, TOTAL] - 1).abs().max() < TOLERANCE[dtype]
    if moments:
        slopes = (terms * stretch / terms.sum(1, keepdim=True))[..., None]
        expected = (slopes * torch.cat([u, u * u, u[..., :1] ** 0], 2)).sum(1)
        actual = torch.cat([shares[:, FIRST:], shares[:, SLOPE, None]], 1)
        torch.testing.assert_close(actual, expected, rtol=0, atol=10 * TOLERANCE[dtype])


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_lattices_too_large_for_the_cache_are_filled_brick_by_brick(eager_grid, monkeypatch, dim):
    for name, sizes in (("_CACHED_NODES", 0), ("_BRICK_SHIFT", 3)):
        monkeypatch.setattr(f"torchdensity._engine.numba.lattice.{name}", {dim: sizes})
    data, query = torch.randn(2, 500, dim) * 4
    with td.use_backend("numba"), td.record_passes() as passes:
        actual = kde_log_prob(query, data, 1.0)
    assert served(passes, "grid") > 400
    assert_meets_contract(actual, query, data, 1.0)


def test_a_small_call_does_not_wait_for_the_lattice_to_compile(monkeypatch):
    kde, waited = td.KernelDensity(0.3).fit(torch.randn(20_000, 2)), []
    load = loops.load

    def unless_lattice(wanted, wait):
        if not wanted.module.endswith("lattice"):
            return load(wanted, True)
        waited.append(wait)

    monkeypatch.setattr(loops, "load", unless_lattice)
    monkeypatch.setattr(
        loops, "_loaded", {k: v for k, v in loops._loaded.items() if "lattice" not in k.module}
    )
    with td.record_passes() as passes:
        for _ in range(8):
            kde(torch.randn(500, 2))
    assert waited and not any(waited) and not served(passes, "grid")


def test_a_cold_lattice_on_a_device_takes_few_launches(eager_grid):
    with stand_in("cuda") as mode, td.use_backend("torch"), td.record_passes() as passes:
        data = torch.rand(2000, 2)
        on_device = data.to(mode.device)
        kde = td.KernelDensity(0.1).fit(on_device)
        with mode.counting() as costs:
            actual = kde(on_device)
        actual = actual.cpu()
    assert served(passes, "grid") == 2000
    assert len(costs.launches) <= 80
    assert sum("upload" not in stall for stall in costs.stalls) <= 4
    assert_meets_contract(actual[:50], data[:50], data, 0.1)


def test_an_isolated_point_under_leave_one_out_goes_to_the_exact_path(backend, eager_grid):
    data = torch.cat([torch.randn(300, 1), torch.tensor([[5.5]])])
    with td.record_passes() as passes:
        actual = td.KernelDensity(0.3).fit(data).loo_log_prob()
    assert 1 <= served(passes, "pairs") < 10
    assert_meets_contract(actual, data, data, 0.3, exclude=torch.arange(301))


def test_bounds_on_the_lattice(backend, eager_grid):
    data, query = torch.rand(300, 1), torch.rand(300, 1) * 2
    actual = td.KernelDensity(0.05, bounds=(0, None)).fit(data)(query) - math.log(2)
    assert_meets_contract(actual, query, torch.cat([data, -data]), 0.05)


def test_a_model_reuses_its_lattice_until_it_changes(backend, eager_grid, monkeypatch):
    builds, build = [], reading.Lattice
    monkeypatch.setattr(reading, "Lattice", lambda *a: builds.append(1) or build(*a))
    data = torch.randn(400, 2)
    kde = td.KernelDensity(0.5).fit(data[:200])
    kde(data), kde(data[:5])
    assert len(builds) == 1
    assert_meets_contract(kde.partial_fit(data[200:])(data), data, data, 0.5)
    assert len(builds) == 2


@pytest.mark.parametrize("name", ["blob", "cauchy", "california_lonlat.csv", "diamonds.csv"])
def test_large_jobs_choose_the_lattice_themselves(reference, name):
    if name.endswith(".csv"):
        data = torch.tensor(reference(name)[:, :3], dtype=torch.float32)
    else:
        data = torch.randn(200_000, 2) if name == "blob" else torch.empty(200_000, 2).cauchy_()
    width = (
        torch.tensor(0.15) if name == "cauchy" else td.KernelDensity("scott").fit(data).bandwidth_
    )
    with td.record_passes() as passes:
        actual = td.KernelDensity(width).fit(data)(data + width)
    assert served(passes, "grid") > 0.8 * len(data)
    rows = torch.cat([actual.argsort()[:8], torch.randint(len(data), (12,))])
    assert_meets_contract(actual[rows], data[rows] + width, data, width)


def test_loo_and_mean_shift_gain_without_changing(monkeypatch):
    data = clusters(20_000, 2, groups=3)
    with td.record_passes() as passes:
        width, labels = (
            td.KernelDensity("loo").fit(data).bandwidth_,
            td.MeanShift(1.0).fit(data).labels_,
        )
    assert served(passes, "grid") > served(passes, "pairs")
    monkeypatch.setattr("torchdensity._engine.sums.could_pay", lambda *_: False)
    torch.testing.assert_close(
        td.KernelDensity("loo").fit(data).bandwidth_, width, rtol=0.01, atol=0
    )
    assert torch.equal(td.MeanShift(1.0).fit(data).labels_, labels)
