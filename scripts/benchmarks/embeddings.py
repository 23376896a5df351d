"""Searches and kernel sums over long vectors, against the bare matrix product and FAISS."""

import math
import os

import numpy as np
import torch

import torchdensity as td
from benchmarks.harness import Contender, Job

CHECKED = 32


def vectors(data, dim, n, m):
    """A blob, or embeddings.npy from scripts/embed_sentences.py."""
    if data == "blob":
        return torch.randn(n, dim), torch.randn(m, dim)
    rows = torch.from_numpy(np.load(f"{os.environ.get('TORCHDENSITY_DATA')}/{data}.npy"))
    return rows[:n], rows[-m:]


def products(x, q):
    """Only q x^T, in the blocks that suit each library, into memory that is already there."""
    share = min(len(q), 1000)
    out, blocks = torch.empty(share, 4096), x.split(4096)

    def with_torch():
        for block in blocks:
            torch.mm(q[:share], block.T, out=out.view(-1)[: share * len(block)].view(share, -1))

    def with_numpy():
        for block in blocks:
            target = out.numpy().ravel()[: share * len(block)].reshape(share, -1)
            np.matmul(q[:share].numpy(), block.numpy().T, out=target)

    return {
        "torch's product": lambda: Contender(with_torch, share / len(q)),
        "NumPy's product": lambda: Contender(with_numpy, share / len(q)),
    }


def neighbor_error(x, q, k, metric="euclidean"):
    if metric == "cosine":
        x, q = (torch.nn.functional.normalize(points.double()) for points in (x, q))
    exact = torch.cdist(q[:CHECKED].double(), x.double())
    expected = exact.topk(k, largest=False).values

    def accuracy(rows):
        if rows is None:
            return ""
        found = exact.gather(1, torch.as_tensor(rows[:CHECKED])).sort().values
        return f"distance error {((found - expected) / expected.clamp_min(1e-6)).max():.0e}"

    return accuracy


def search(device, data, dim, n=50_000, m=4000, k=10, metric="euclidean"):
    """Build + query."""
    x, q = vectors(data, dim, n, m)
    accuracy = neighbor_error(x, q, k, metric)
    return Job(
        lambda: td.functional.knn(q, x, k, metric=metric)[1], products(x, q), accuracy, n * m
    )


def density(device, data, dim, n=50_000, m=4000):
    """Fit + score. In many dimensions "loo" gives h^2 near the mean of (nearest distance)^2 / D."""
    x, q = vectors(data, dim, n, m)
    h = math.sqrt(td.functional.knn(q[:500], x, 1)[0].square().mean() / dim)
    depth = (-torch.cdist(q[:CHECKED].double(), x.double()).square() / (2 * h * h)).logsumexp(1)
    expected = depth - math.log(n) - dim * math.log(h * math.sqrt(2 * math.pi))

    def accuracy(scores):
        if scores is None:
            return ""
        allowed = 1e-4 + 1e-5 * (math.log(n) - depth) + 2.4e-7 * expected.abs()
        return f"{((scores[:CHECKED] - expected).abs() / allowed).max():.0%} of the allowed error"

    return Job(lambda: td.functional.kde_log_prob(q, x, h), products(x, q), accuracy, n * m)


def one_query(device, data, dim, n, k=10):
    """One cosine query on a built index."""
    x, q = vectors(data, dim, n, 1)
    model, query = td.KNeighborsDensity(k, "cosine").fit(x), q.numpy()
    model.kneighbors(x[:64])  # The first queries build the index.

    def faiss():
        import faiss

        index = faiss.IndexFlatIP(dim)
        index.add(torch.nn.functional.normalize(x).numpy())
        return Contender(lambda: index.search(query, k)[1])

    return Job(
        lambda: model.kneighbors(query)[1], {"FAISS": faiss}, neighbor_error(x, q, k, "cosine")
    )
