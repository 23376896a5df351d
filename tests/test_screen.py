"""The 8-bit screen: its bound holds for any data, and what passes through it is exact."""

import math
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_nearest import all_distances, check_radius, check_search

import torchdensity as td
from torchdensity._engine import screening
from torchdensity._engine.columns import LOG_UNIT, TOTAL, Moments
from torchdensity._engine.problem import TAIL_TOLERANCE, TOLERANCE, Cloud, Problem
from torchdensity._kernels.formulas import GAUSSIAN

screen = pytest.importorskip("torchdensity._engine.numba.screen")

FLAWS = ["one huge axis", "one huge cell", "near ties", "far offset", "far apart", "copies"]
FLAWS += ["signs", "half steps", "mixed lengths", "far queries"]


def hostile(flaws, count, dim, dtype):
    """Queries and data."""
    X = torch.randn(count + 300, dim, dtype=torch.float64)
    if "signs" in flaws:
        X = X.sign()  # The largest codes throughout, which would saturate 16-bit sums.
    if "half steps" in flaws:
        # Every rounding error is as large as can be, and all lean one way.
        X = (X * 30).round().clamp(-100, 100) + 0.499
        X[:, 0], X[1::2] = 127, -X[::2][: len(X) // 2]
    if "near ties" in flaws:
        X = X / X.norm(dim=1, keepdim=True) * (1 + 1e-5 * torch.rand(len(X), 1))
        X[:count] *= 1e-4
    if "copies" in flaws:
        X = X[torch.randint(20, (len(X),))]
    if "mixed lengths" in flaws:
        X *= 10.0 ** torch.randint(-6, 6, (len(X), 1))
    if "one huge axis" in flaws:
        X[:, 1] *= 1e4
    if "one huge cell" in flaws:
        X[0, 2] = X[-1, 2] = X[-7, 3] = 1e13
    if "far apart" in flaws:
        X[::2] += 1e4
    if "far queries" in flaws:
        X[:count] += 1e3
    X = (X + 1e5 * ("far offset" in flaws)).to(dtype)
    return X[:count], X[count:]


@pytest.fixture
def always_screened(monkeypatch):
    monkeypatch.setattr(screen.Screen, "pays", lambda *_: True)
    monkeypatch.setattr(screen, "_BLOCK_BUDGET", 1.0)
    monkeypatch.setattr("torchdensity._engine.numba.nearest_plan._POINTS_PER_SCREENED_NEIGHBOR", 1)
    for name in ("_LEAST_DIMENSIONS", "_LEAST_POINTS", "_QUERIES_PER_ENCODING", "_LEAST_WORK"):
        monkeypatch.setattr(screening, name, 0)
    with td.use_backend("numba"):
        yield


cases = {
    "seed": st.integers(0, 2**16),
    "dim": st.sampled_from([13, 64, 131]),
    "count": st.sampled_from([1, 3, 70]),
    "flaws": st.sets(st.sampled_from(FLAWS), max_size=2),
}


@given(**cases, k=st.sampled_from([1, 10]), metric=st.sampled_from([2, "cosine"]))
def test_neighbours_are_exact(always_screened, dtype, seed, dim, count, flaws, k, metric):
    torch.manual_seed(seed)
    query, data = hostile(flaws, count, dim, dtype)
    exclude = all_distances(query, data, metric).argmin(1) if seed % 2 else None
    with td.record_passes() as passes:
        check_search(query, data, k, metric, exclude)
    assert [run.method for run in passes] == ["screen"]


@given(**cases, metric=st.sampled_from([2, "cosine"]))
def test_radii_are_exact(always_screened, dtype, seed, dim, count, flaws, metric):
    torch.manual_seed(seed)
    query, data = hostile(flaws, count, dim, dtype)
    ranked = all_distances(query, data, metric).sort().values
    radius = ranked[range(count), torch.randint(200, (count,))].to(dtype)
    with td.record_passes() as passes:
        check_radius(query, data, radius, metric, torch.arange(count) if seed % 2 else None)
    assert passes[0].method == "screen"


@given(**cases, width=st.sampled_from([0.01, 0.3, 30.0]), varied=st.booleans())
def test_sums_meet_the_contract(always_screened, dtype, seed, dim, count, flaws, width, varied):
    torch.manual_seed(seed)
    query, data = hostile(flaws, count, dim, dtype)
    queries, points, axes = Cloud(query[None]), Cloud(data[None]), torch.ones(1, dim, dtype=dtype)
    if varied:
        points.log_weight = (-60 * torch.rand(1, 300, dtype=dtype)).index_fill(
            1, torch.tensor(5), -math.inf
        )
        points.stretch, axes = 0.5 + torch.rand(1, 300, dtype=dtype), axes + torch.rand(dim)
        queries.ids, points.ids = torch.arange(count)[None] % 7, torch.arange(300)[None] % 7
    # The second bandwidth finds the first one's codes.
    for scale in (axes / width, axes / (3 * width)):
        points.layouts = {}
        sums = screening.screened_sum(
            Problem(queries, points, scale, GAUSSIAN, Moments.NONE, TOLERANCE[dtype])
        )
        terms = -((query.double()[:, None] - data) * scale).square().sum(2) / 2
        if varied:
            terms = terms * points.stretch + points.log_weight
            terms.masked_fill_(queries.ids.mT == points.ids, -math.inf)
        got = sums[0, :, TOTAL].double().log() + sums[0, :, LOG_UNIT]
        torch.testing.assert_close(
            got, terms.logsumexp(1), atol=TOLERANCE[dtype], rtol=TAIL_TOLERANCE[dtype]
        )


@given(**cases)
def test_the_bounds_hold_for_every_pair(seed, dim, count, flaws):
    torch.manual_seed(seed)
    X = torch.cat(hostile(flaws, count, dim, torch.float32)).numpy()
    none, ones = np.empty(0, "f"), np.ones(dim, "f")
    rows = screen.Rows(X, none, np.empty(0, np.int64), ones[:1], 2.0, 0.0)
    codes = screen.encode_points(rows, X[0] * (seed % 2), ones, 0.001 + seed / 2**20)
    whole = torch.from_numpy(codes.bytes[: len(X)]).double()
    step, low, gap = torch.from_numpy(codes.bounds[: len(X)]).double().unbind(1)
    lower = low[:, None] + low - 2 * step[:, None] * step * (whole @ whole.T)
    exact = (
        torch.cdist(
            *[torch.from_numpy(X).double()] * 2, compute_mode="donot_use_mm_for_euclid_dist"
        )
        ** 2
    )
    assert (lower <= exact).all() and not (exact > lower + gap[:, None] + gap).any()


def test_one_array_query_at_a_time(dtype):
    data = torch.randn(5000, 96, dtype=dtype)
    model = td.KNeighborsDensity(5, "cosine").fit(data)
    with td.use_backend("numba"):
        model.kneighbors(data[:64])
    for query in torch.randn(4, 1, 96, dtype=dtype):
        with td.record_passes() as passes:
            found = model.kneighbors(query.numpy())
        check_search(query, data, 5, "cosine", found=tuple(map(torch.from_numpy, found)))
        assert passes[0].method == "screen"


def test_queries_that_are_not_finite_keep_to_themselves(always_screened):
    query, data = hostile(set(), 70, 64, torch.float32)
    query[0, 5], query[1, 5] = math.nan, math.inf
    distances, rows = td.functional.knn(query, data, 3)
    assert distances[0].isnan().all() and distances[1].isinf().all()
    check_search(query[2:], data, 3, found=(distances[2:], rows[2:]))


@pytest.mark.skipif(screen.INSTRUCTIONS.kind == "portable", reason="blocks are never screened")
def test_it_is_used_only_where_it_pays():
    def method(query, data):
        with td.use_backend("numba"), td.record_passes() as passes:
            found = td.functional.knn(query, data, 5)
        check_search(query[:5], data, 5, found=[part[:5] for part in found])
        return passes[-1].method

    query, data = torch.randn(200, 64), torch.randn(8000, 64)
    assert method(query, data) == "screen"
    assert method(query, data + 30 * torch.randn(8, 64).repeat(1000, 1)) == "pairs"
    assert method(query, data * torch.tensor([1e4] + [1] * 63)) == "pairs"
    # The sample of the points cannot foresee these queries, so the screen gives up midway.
    assert method(query + 1e4, data) == "pairs"


PRODUCTS = """
import numba, numpy as np
from torchdensity._engine.numba import int8
from torchdensity._engine.numba.lanes import pointer

@numba.njit
def products(rows, block, query, starts, out, one):
    int8.tile_products(pointer(rows, 0), 128, 32, pointer(block, 0), pointer(starts, 0), pointer(out, 0))
    int8.row_products(pointer(rows, 0), 128, pointer(query, 0), pointer(one, 0))

random, most = np.random.default_rng(0), int8.QUERY_OFFSET + int8.QUERY_LEVELS
rows = random.choice(np.int8([-127, 127, 5]), (int8.TILE_ROWS, 128))
queries = random.choice(np.uint8([most, most, 1]), (int8.BLOCK, 128))
starts, out = np.arange(len(rows), dtype=np.int32), np.empty((len(rows), len(queries)), np.int32)
one = starts.copy()
products(rows, queries.reshape(-1, 32, 4).swapaxes(0, 1).copy(), queries, starts, out, one)
exact = rows.astype(int) @ queries.T.astype(int)
assert (one == exact[:, 0]).all() and (out == exact + starts[:, None]).all()
print(int8.INSTRUCTIONS.kind)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
@pytest.mark.parametrize(
    ("feature", "kind"),
    [("avxvnni", "vnni"), ("avx512bw", "pairs"), ("avx2", "pairs"), ("sse2", "portable")],
)
def test_products_are_exact_on_other_processors(feature, kind):
    from llvmlite import binding

    if not binding.get_host_cpu_features().get(feature):
        pytest.skip(f"this processor lacks {feature}")
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": f"+{feature}"}
    command = [sys.executable, "-c", PRODUCTS]
    done = subprocess.run(command, env=os.environ | target, capture_output=True, text=True)
    assert done.stdout.strip() == kind, done.stderr
