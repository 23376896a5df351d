"""The k-smallest reduction, against float64 brute force."""

import math

import pytest
import torch
from brute_force import clusters, wide
from conftest import INTERPRETED
from hypothesis import given
from hypothesis import strategies as st

from torchdensity.functional import knn


def all_distances(query, data, metric="euclidean"):
    query, data = wide(query), wide(data)
    if metric == "cosine":
        query, data = (x / x.norm(dim=1, keepdim=True) for x in (query, data))
    distances = (query[:, None] - data).norm(dim=2)
    return distances.square() / 2 if metric == "cosine" else distances


def check_search(query, data, k, metric="euclidean", exclude=None):
    distances, rows = knn(query, data, k, metric=metric, exclude=exclude)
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
    flaws=st.sets(st.sampled_from(["ties", "exclude", "cosine", "tiny", "huge"])),
)
def test_random_searches(backend, eager_pruning, dtype, seed, dim, count, k, apart, flaws):
    torch.manual_seed(seed)
    data, rows = clusters(count, dim, dtype, apart=apart), torch.randint(count, (70,))
    query = data[rows] + torch.randn(70, dim, dtype=dtype) * (torch.rand(70, 1) < 0.7)
    if "ties" in flaws:
        data, query = data.round() + 0.5, query.round() + 0.5
    unit = 1e-24 if "tiny" in flaws else 1e22 if "huge" in flaws else 1
    metric = "cosine" if "cosine" in flaws else "euclidean"
    check_search(
        query * unit, data * unit, min(k, count - 1), metric, rows if "exclude" in flaws else None
    )


@pytest.mark.skipif(INTERPRETED, reason="too large for the interpreter")
@pytest.mark.parametrize(("dim", "k"), [(2, 1000), (30, 1200), (4, 10)])
def test_long_lists(backend, eager_pruning, dim, k):
    check_search(clusters(200, dim), clusters(6000, dim), k)


@pytest.mark.skipif(INTERPRETED, reason="too large for the interpreter")
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("count", "dim"), [(200_000, 3), (3000, 200)])
def test_few_queries(backend, dtype, metric, count, dim):
    data = clusters(count, dim, dtype)
    check_search(data[:2], data, 40, metric, torch.tensor([0, 7]))
    assert knn(data[:2], data, 1, metric=metric)[0].tolist() == [[0], [0]]


def test_a_large_set_is_searched_in_slices(backend, monkeypatch):
    monkeypatch.setattr("torchdensity._engine.nearest._SLICE_BYTES", 400)
    data = torch.randn(200, 16)
    check_search(data[:30], data, 12, "cosine", torch.arange(30))


def test_batch_axes(backend, eager_pruning):
    query, data = torch.randn(2, 1, 9, 3), torch.randn(3, 150, 3)
    distances, rows = knn(query, data, 4)
    expected = (query[..., None, :] - data[:, None]).norm(dim=-1).topk(4, largest=False)
    torch.testing.assert_close((distances, rows), tuple(expected))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_distances_are_differentiable(metric, monkeypatch):
    def search(query, data):
        return knn(query, data, 3, metric=metric)[0]

    inputs = [torch.randn(n, 3, dtype=torch.float64, requires_grad=True) for n in (4, 9)]
    assert torch.autograd.gradcheck(search, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(search, inputs)
    mapped = torch.func.vmap(torch.func.grad(lambda q: search(q[None], inputs[1]).sum()))(inputs[0])
    compiled = torch.compile(search, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(mapped, torch.autograd.grad(compiled(*inputs).sum(), inputs[0])[0])
    monkeypatch.setattr("torchdensity.functional._neighbors._CHUNK_ELEMENTS", 1)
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


def test_bad_arguments():
    with pytest.raises(ValueError, match="only 2 rows"):
        knn([[0]], [[0], [1], [2]], 3, exclude=[0])
    with pytest.raises(ValueError, match="zero in row 1"):
        knn([[1, 1]], [[0, 1], [0, 0]], 1, metric="cosine")
    with pytest.raises(ValueError, match="metric"):
        knn([[0]], [[0]], 1, metric="manhattan")
