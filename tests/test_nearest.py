"""The searches for the k nearest rows and for those within a radius, against float64 brute force."""

import math

import pytest
import torch
from brute_force import clusters, wide
from conftest import INTERPRETED
from hypothesis import given
from hypothesis import strategies as st
from stand_in import stand_in

import torchdensity as td
from torchdensity.functional import knn, radius_neighbors

METRICS = [2, 2, "cosine", 1, math.inf, 1.5, 60]


def named(metric):
    return {"metric": metric} if metric == "cosine" else {"p": metric}


def all_distances(query, data, metric=2):
    query, data = wide(query), wide(data)
    if metric == "cosine":
        query, data = (x / x.norm(dim=1, keepdim=True) for x in (query, data))
        return (query[:, None] - data).square().sum(2) / 2
    difference = (query[:, None] - data).abs()
    unit = 1 if metric in (1, 2) else difference.amax(2).clamp_min(1e-300)[..., None]
    return ((difference / unit).norm(metric, dim=2, keepdim=True) * unit)[..., 0]


def check_search(query, data, k, metric=2, exclude=None, found=None):
    distances, rows = found or knn(query, data, k, **named(metric), exclude=exclude)
    table = all_distances(query, data, metric)
    if exclude is not None:
        table[range(len(query)), exclude.cpu()] = math.inf
    eps = torch.finfo(data.dtype).eps
    tolerance = {
        "rtol": 3e-6 if eps > 1e-10 else 1e-12,
        "atol": 4 * eps if metric == "cosine" else 0,
    }
    torch.testing.assert_close(wide(distances), table.sort().values[:, :k], **tolerance)
    torch.testing.assert_close(wide(distances), table.gather(1, rows.cpu()), **tolerance)
    assert (rows.sort().values.diff() > 0).all()


@given(
    seed=st.integers(0, 2**16),
    dim=st.sampled_from([1, 2, 3, 8, 17, 40]),
    count=st.integers(2, 300),
    k=st.sampled_from([1, 2, 10, 33] + ([] if INTERPRETED else [32, 100, 299])),
    apart=st.sampled_from([0.0, 10.0, 1e5]),
    metric=st.sampled_from(METRICS),
    queries=st.sampled_from([3, 70] if INTERPRETED else [3, 140]),
    flaws=st.sets(st.sampled_from(["ties", "exclude", "tiny", "huge"])),
)
def test_random_searches(
    backend, eager_pruning, dtype, seed, dim, count, k, apart, metric, queries, flaws
):
    torch.manual_seed(seed)
    data, rows = clusters(count, dim, dtype, apart=apart), torch.randint(count, (queries,))
    query = data[rows] + torch.randn(queries, dim, dtype=dtype) * (torch.rand(queries, 1) < 0.7)
    if "ties" in flaws:
        data, query = data.round() + 0.5, query.round() + 0.5
    unit = 1e-24 if "tiny" in flaws else 1e22 if "huge" in flaws else 1
    check_search(
        query * unit, data * unit, min(k, count - 1), metric, rows if "exclude" in flaws else None
    )


@pytest.mark.skipif(INTERPRETED, reason="too large for the interpreter")
@pytest.mark.parametrize(("dim", "k"), [(2, 1000), (30, 1200), (4, 10)])
def test_long_lists(backend, eager_pruning, dim, k):
    check_search(clusters(200, dim), clusters(6000, dim), k)


@pytest.mark.skipif(INTERPRETED, reason="too large for the interpreter")
@pytest.mark.parametrize("metric", [2, "cosine", 1, math.inf])
@pytest.mark.parametrize(("count", "dim"), [(200_000, 3), (3000, 200)])
def test_few_queries(backend, dtype, metric, count, dim):
    data = clusters(count, dim, dtype)
    check_search(data[:2], data, 40, metric, torch.tensor([0, 7]))
    assert knn(data[:2], data, 1, **named(metric))[0].tolist() == [[0], [0]]


def test_a_large_set_is_searched_in_slices(backend, monkeypatch):
    monkeypatch.setattr("torchdensity._engine.index._SLICE_BYTES", 400)
    data = torch.randn(200, 16)
    check_search(data[:150], data, 12, "cosine", torch.arange(150))
    check_radius(data[:30], data, torch.tensor(4.5), 2, torch.arange(30))


def test_batch_axes(backend, eager_pruning):
    query, data = torch.randn(2, 1, 9, 3), torch.randn(3, 150, 3)
    distances, rows = knn(query, data, 4)
    expected = (query[..., None, :] - data[:, None]).norm(dim=-1).topk(4, largest=False)
    torch.testing.assert_close((distances, rows), tuple(expected))


@pytest.mark.parametrize("metric", [2, "cosine", 3])
def test_distances_are_differentiable(metric, monkeypatch):
    def search(query, data):
        return knn(query, data, 3, **named(metric))[0]

    inputs = [torch.randn(n, 3, dtype=torch.float64, requires_grad=True) for n in (4, 9)]
    assert torch.autograd.gradcheck(search, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(search, inputs)
    mapped = torch.func.vmap(torch.func.grad(lambda q: search(q[None], inputs[1]).sum()))(inputs[0])
    compiled = torch.compile(search, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(mapped, torch.autograd.grad(compiled(*inputs).sum(), inputs[0])[0])
    monkeypatch.setattr("torchdensity._model.neighbors._CHUNK_ELEMENTS", 1)
    assert torch.autograd.gradcheck(search, inputs)


def test_bad_queries_and_zero_distances_keep_gradients_finite(backend):
    data = torch.tensor([[0.0], [1.0]], requires_grad=True)
    query = torch.tensor([[0.0], [math.nan], [math.inf]])
    for points in (data.detach(), data):
        distances, _ = knn(query, points, 2)
        assert distances[0].tolist() == [0, 1]
        assert distances[1].isnan().all() and distances[2].isinf().all()
    distances[0].sum().backward()
    assert data.grad.flatten().tolist() == [0, 1]


def test_an_overflow_in_the_data_reaches_the_loss(backend):
    query, data = torch.randn(2, 4, 3, requires_grad=True), torch.randn(2, 9, 3)
    data[1, 5, 0] = math.inf
    distances, _ = knn(query, data, 2)
    distances.sum().backward()
    for values in (distances, query.grad):
        assert values[0].isfinite().all() and values[1].isnan().all()
    with pytest.raises(ValueError, match="row 5"):
        radius_neighbors(query, data, 1.0)


def test_a_search_on_a_device_never_waits_for_it():
    with stand_in("xpu") as mode:
        query, data = (torch.randn(n, 3).to(mode.device) for n in (20, 50))
        for metric in ("euclidean", "cosine", "manhattan"):
            with mode.counting() as costs:
                knn(query, data, 3, metric=metric)
            assert not costs.stalls


def test_bad_arguments():
    with pytest.raises(ValueError, match="only 2 rows"):
        knn([[0]], [[0], [1], [2]], 3, exclude=[0])
    with pytest.raises(ValueError, match="zero in row 1"):
        knn([[1, 1]], [[0, 1], [0, 0]], 1, metric="cosine")
    with pytest.raises(ValueError, match="metric"):
        knn([[0]], [[0]], 1, metric="hamming")
    with pytest.raises(ValueError, match="p must"):
        knn([[0]], [[0]], 1, p=0.5)
    with pytest.raises(ValueError, match="radius"):
        radius_neighbors([[0]], [[0]], -1)


@pytest.mark.skipif(INTERPRETED, reason="too large for the interpreter")
@pytest.mark.parametrize("metric", [2, "cosine"])
@pytest.mark.parametrize("dim", [2, 5])
def test_one_query_at_a_time_on_a_kept_index(dtype, metric, dim):
    data = clusters(3000, dim, dtype)
    model = td.KNeighborsDensity(7, **named(metric)).fit(data)
    for row in torch.arange(30)[:, None]:
        exclude = row if row % 2 else None
        check_search(
            data[row], data, 7, metric, exclude, model.kneighbors(data[row], None, exclude)
        )
        found = model.kneighbors(data[row].numpy(), k := 1 + int(row))
        check_search(data[row], data, k, metric, found=tuple(map(torch.from_numpy, found)))
    distances, _ = model.kneighbors(torch.tensor([[math.nan] * dim, [math.inf] * dim], dtype=dtype))
    assert distances[0].isnan().all() and not distances[1].isfinite().any()


def check_radius(query, data, radius, metric, exclude=None):
    found = radius_neighbors(
        query, data, radius, **named(metric), exclude=exclude, sort_results=True
    )
    table, got = (
        all_distances(query, data, metric),
        torch.zeros(len(query), len(data), device="cpu"),
    )
    if exclude is not None:
        table[range(len(query)), exclude.cpu()] = math.inf
    pairs = found.owners().cpu(), found.rows.cpu()
    got.index_put_(pairs, got.new_ones(()), accumulate=True)
    eps = torch.finfo(data.dtype).eps
    slack = 4 * eps if metric == "cosine" else 0
    limit = wide(radius)[..., None]
    assert (got[table <= limit * (1 - 2 * eps) - slack] == 1).all()
    assert (got[table > limit * (1 + 2 * eps) + slack] == 0).all()
    rtol = 3e-6 if eps > 1e-10 else 1e-12
    torch.testing.assert_close(wide(found.distances), table[pairs], rtol=rtol, atol=slack)
    assert (found.distances.diff()[found.owners().diff() == 0] >= 0).all()


@given(
    seed=st.integers(0, 2**16),
    dim=st.sampled_from([1, 2, 8, 40]),
    apart=st.sampled_from([0.0, 1e5]),
    metric=st.sampled_from(METRICS),
    unit=st.sampled_from([1, 1e-24, 1e22]),
    rank=st.sampled_from([0, 5, 199]),
)
def test_random_radii(backend, eager_pruning, dtype, seed, dim, apart, metric, unit, rank):
    torch.manual_seed(seed)
    data = clusters(200, dim, dtype, apart=apart) * unit
    radius = all_distances(data[:70], data, metric).sort().values[:, rank].to(data)
    check_radius(data[:70], data, radius, metric, torch.arange(70) if seed % 2 else None)


@pytest.mark.parametrize(("metric", "count"), [(2, 81), (1, 61), (math.inf, 121)])
def test_the_edge_of_a_radius_is_inside(backend, dtype, metric, count):
    side = torch.arange(-8, 9, dtype=dtype)
    lattice = torch.nn.functional.pad(torch.cartesian_prod(side, side), (0, 10)) + 1000
    found = radius_neighbors(lattice, lattice, 5, **named(metric))
    assert found.counts[len(lattice) // 2] == count


@pytest.mark.skipif(INTERPRETED, reason="too large for the interpreter")
def test_a_radius_that_holds_everything(backend):
    data = torch.randn(3000, 2)
    found = radius_neighbors(data[:70], data, math.inf)
    assert (found.rows.view(70, 3000).sort().values == torch.arange(3000)).all()


@pytest.mark.parametrize("metric", [2, "cosine", 1])
@pytest.mark.parametrize("excluding", [False, True])
def test_padding_is_never_a_neighbour(backend, metric, excluding):
    mask, query_mask = torch.rand(3, 12) < 0.7, torch.rand(3, 5) < 0.7
    mask[1, 2:], mask[2] = False, False
    data = torch.randn(3, 12, 3).masked_fill(~mask[..., None], math.nan).requires_grad_()
    query = torch.randn(3, 5, 3).masked_fill(~query_mask[..., None], math.inf).requires_grad_()
    exclude = torch.arange(5).expand(3, 5) if excluding else None
    options = named(metric) | {"mask": mask, "query_mask": query_mask, "exclude": exclude}
    table = torch.stack([all_distances(q, x, metric) for q, x in zip(query, data, strict=True)])
    table = table.to(data).masked_fill(~mask[:, None], math.inf)
    if excluding:
        table[:, range(5), range(5)] = math.inf
    expected, at = table.topk(4, largest=False)
    expected = expected.where(query_mask[..., None], 0)
    at = at.masked_fill(expected.isinf(), -1).where(query_mask[..., None], 0)
    torch.testing.assert_close(knn(query.detach(), data.detach(), 4, **options), (expected, at))
    distances, _ = knn(query, data, 4, **options)
    torch.testing.assert_close(distances, expected)

    found, inside = (
        radius_neighbors(query, data, 1.5, **options),
        (table <= 1.5) & query_mask[..., None],
    )
    assert torch.equal(found.counts, inside.sum(2))
    torch.testing.assert_close(found.distances.sum(), table[inside].sum())
    (distances[distances.isfinite()].sum() + found.distances.sum()).backward()
    for points, real in ((data, mask), (query, query_mask)):
        assert points.grad.isfinite().all() and not points.grad[~real].any() and points.grad.any()


def test_distances_within_a_radius_are_differentiable():
    inputs = [torch.randn(n, 2, dtype=torch.float64, requires_grad=True) for n in (4, 9)]
    assert torch.autograd.gradcheck(lambda q, x: radius_neighbors(q, x, 1.2).distances, inputs)
