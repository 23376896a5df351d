"""Build + query of the k nearest neighbours."""

import numpy as np
import torch

import torchdensity as td
from benchmarks import datasets, torch_peers
from benchmarks.harness import Contender, Job


def search(device, data, dim, n, m=None, k=10, dtype="float32", interface="module"):
    x, q = datasets.data_and_queries(data, n, m, dim, dtype, device)
    points, queries = x.cpu().numpy(), q.cpu().numpy()
    exact = torch.cdist(
        q[:64].double(), x.double(), compute_mode="donot_use_mm_for_euclid_dist"
    ).cpu()
    expected, fitted = exact.topk(k, largest=False).values, td.KNeighborsDensity(k).fit(x)

    if "fitted" in interface:
        fitted.kneighbors(x[:64])  # The first queries build the index.

    def accuracy(rows):
        rows = rows[:64].cpu() if torch.is_tensor(rows) else torch.from_numpy(rows[:64].astype(int))
        found = exact.gather(1, rows.reshape(len(exact), k)).sort().values
        return f"distance error {((found - expected) / expected.clamp_min(1e-30)).max():.0e}"

    def peer(build, query, dense):
        """A peer that would look at too many pairs answers a share of the queries."""
        pairs = len(q) * n * (1 + dim / 8) / (1000 if x.is_cuda else 1)
        rows = max(min(len(q), 256), int(len(q) * min(1, dense / pairs)))
        index = build() if "fitted" in interface or rows < len(q) else None
        return Contender(lambda: query(build() if index is None else index, rows), rows / len(q))

    trees = np.inf if dim <= 8 else 4e8

    def pykdtree():
        from pykdtree.kdtree import KDTree

        return peer(
            lambda: KDTree(points), lambda tree, rows: tree.query(queries[:rows], k)[1], trees
        )

    def scipy():
        from scipy.spatial import cKDTree

        def build():
            return cKDTree(points, balanced_tree=False)

        return peer(build, lambda tree, rows: tree.query(queries[:rows], k, workers=-1)[1], trees)

    def faiss():
        import faiss

        def build():
            index = faiss.IndexFlatL2(dim)
            index.add(points)
            return index

        return peer(
            build, lambda index, rows: index.search(queries[:rows], k)[1], 2e10 if dim > 8 else 1e9
        )

    def scikit_learn():
        from sklearn.neighbors import NearestNeighbors

        model = NearestNeighbors(n_neighbors=k, n_jobs=-1)
        return peer(
            lambda: model.fit(points),
            lambda m, rows: m.kneighbors(queries[:rows])[1],
            max(trees, 2e10),
        )

    def blockwise(block):
        return peer(lambda: x, lambda x, rows: torch_peers.chunked(block, q[:rows], x), 2e8)

    def smallest(query, data):
        return torch.cdist(query, data).topk(k, largest=False).indices

    peers = {"pykdtree": pykdtree, "cKDTree": scipy, "FAISS": faiss, "scikit-learn": scikit_learn}
    if x.is_cuda:
        peers = {
            "cdist": lambda: blockwise(smallest),
            "torch.compile": lambda: blockwise(torch.compile(smallest)),
        }
    ours = {
        "module": lambda: td.KNeighborsDensity(k).fit(x).kneighbors(q)[1],
        "functional": lambda: td.functional.knn(q, x, k)[1],
        "numpy": lambda: td.KNeighborsDensity(k).fit(points).kneighbors(queries)[1],
        "fitted": lambda: fitted.kneighbors(q)[1],
        "fitted numpy": lambda: fitted.kneighbors(queries)[1],
    }
    return Job(ours[interface], peers, accuracy, n * len(q))
