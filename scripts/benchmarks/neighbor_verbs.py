"""The other metrics, radius searches, graphs and growing banks, against scikit-learn."""

import numpy as np
from sklearn.neighbors import NearestNeighbors

import torchdensity as td
from benchmarks import datasets
from benchmarks.harness import Contender, Job

CHECKED = 16


def _arrays(data, n, m, dim, dtype):
    return (x.numpy() for x in datasets.data_and_queries(data, n, m, dim, dtype, "cpu"))


def _peers(ask, q, dim, p, share=1.0):
    """``ask(model, queries)``, with each of scikit-learn's algorithms that could lead."""

    def peer(algorithm, share):
        model = NearestNeighbors(n_neighbors=10, algorithm=algorithm, p=p, n_jobs=-1)
        return lambda: Contender(lambda: ask(model, q[: int(len(q) * share)]), share)

    if dim <= 8:
        return {"scikit-learn's tree": peer("kd_tree", 1.0)}
    return {"scikit-learn's brute force": peer("brute", share)}


def _exact(x, q, p):
    return np.stack([np.linalg.norm(x - row, p, axis=1) for row in q[:CHECKED].astype(float)])


def _neighbor_error(x, q, p):
    expected = np.sort(_exact(x, q, p))[:, :10]
    return lambda found: (
        f"distance error {np.abs(np.sort(found[:CHECKED]) / expected - 1).max():.0e}"
    )


def metric(device, data, dim, n, m, p, dtype="float32"):
    x, q = _arrays(data, n, m, dim, dtype)

    def ask(model, queries):
        return model.fit(x).kneighbors(queries)[0]

    peers = _peers(ask, q, dim, p, 0.25 if p in (1, np.inf) else 0.03)
    return Job(lambda: ask(td.KNeighborsDensity(10, p=p), q), peers, _neighbor_error(x, q, p))


def graph(device, data, dim, n, m, dtype="float32"):
    x, q = _arrays(data, n, m, dim, dtype)

    def ask(model, queries):
        return model.fit(x).kneighbors_graph(queries, mode="distance").data.reshape(-1, 10)

    return Job(
        lambda: ask(td.KNeighborsDensity(10), q), _peers(ask, q, dim, 2), _neighbor_error(x, q, 2)
    )


def radius(device, data, dim, n, m, dtype="float32"):
    """At a radius that holds about 30 rows."""
    x, q = _arrays(data, n, m, dim, dtype)
    exact = _exact(x, q, 2)
    reach = float(np.quantile(exact, 30 / n))

    def ask(model, queries):
        return model.fit(x).radius_neighbors(queries, reach)[1]

    def accuracy(rows):
        pairs = zip(rows, exact, strict=False)
        return (
            f"{sum(len(np.setxor1d(r, np.flatnonzero(d <= reach))) for r, d in pairs)} rows wrong"
        )

    return Job(lambda: ask(td.KNeighborsDensity(10), q), _peers(ask, q, dim, 2), accuracy)


def stream(device, data, dim, n, m, batches=5, dtype="float32"):
    """Batches of ``m`` rows are looked up in a bank of the newest ``n``, and then join it."""
    rows, _ = _arrays(data, n + batches * m, 1, dim, dtype)
    starts = range(n, len(rows), m)

    def ours():
        bank = td.KNeighborsDensity(10, max_rows=n).fit(rows[:n])
        for start in starts:
            found = bank.kneighbors(rows[start : start + m])[0]
            bank.partial_fit(rows[start : start + m])
        return found

    def refitting(algorithm):
        model = NearestNeighbors(n_neighbors=10, algorithm=algorithm, n_jobs=-1)
        return lambda: Contender(
            lambda: [model.fit(rows[s - n : s]).kneighbors(rows[s : s + m])[0] for s in starts][-1]
        )

    peers = {name: refitting(name) for name in (["brute", "kd_tree"] if dim <= 8 else ["brute"])}
    return Job(ours, peers, _neighbor_error(rows[-n - m : -m], rows[-m:], 2))
