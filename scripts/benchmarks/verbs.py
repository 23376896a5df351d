"""The verbs other than scoring, each beside the peers that have it."""

import math
import pickle
import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy import special, stats
from sklearn import neighbors

import torchdensity as td
from benchmarks import datasets, torch_peers
from benchmarks.harness import Contender, Job


def _peers(**runs):
    return {name.replace("_", "-"): lambda run=run: Contender(run) for name, run in runs.items()}


def _array(data, n, dim, dtype):
    return datasets.points(data, n, dim).numpy().astype(dtype)


def _largest_error(expected):
    def describe(result):
        return f"error {np.abs(np.asarray(result)[: len(expected)] - expected).max():.0e}"

    return describe


def fit(device, data, dim, n, dtype="float64"):
    """Scott's rule for a full matrix."""
    x = _array(data, n, dim, dtype)
    return Job(
        lambda: td.KernelDensity("scott", bandwidth_type="full").fit(x).bandwidth_,
        _peers(SciPy=lambda: stats.gaussian_kde(x.T).covariance),
        _largest_error(np.atleast_2d(np.cov(x.T)) * n ** (-2 / (dim + 4))),
    )


def sample(device, data, dim, n, m, dtype="float64"):
    x = _array(data, n, dim, dtype)
    ours, scipy = td.KernelDensity(0.5).fit(x), stats.gaussian_kde(x.T, 0.5)
    scikit = neighbors.KernelDensity(bandwidth=0.5).fit(x)
    peers = _peers(SciPy=lambda: scipy.resample(m).T, scikit_learn=lambda: scikit.sample(m))
    variance = x.var() + 0.25
    return Job(
        lambda: ours.sample(m), peers, lambda r: f"variance {r.var() / variance:.3f} of true"
    )


def cdf(device, data, n, m, dtype="float64"):
    x, q = np.split(_array(data, n + m, 1, dtype)[:, 0], [n])
    scipy, rows = stats.gaussian_kde(x), min(m, 500)
    width = math.sqrt(scipy.covariance.item())

    def peer():
        return np.array([scipy.integrate_box_1d(-np.inf, value) for value in q[:rows]])

    return Job(
        lambda: td.KernelDensity(width).fit(x).cdf(q),
        {"SciPy": lambda: Contender(peer, rows / m)},
        _largest_error(special.ndtr((q[:50, None] - x) / width).mean(1)),
    )


def load(device, data, dim, n, dtype="float64"):
    """From a file in the page cache."""
    x, folder = _array(data, n, dim, dtype), tempfile.TemporaryDirectory()
    td.save(td.KernelDensity(0.5).fit(x), Path(folder.name, "ours"))
    Path(folder.name, "theirs").write_bytes(pickle.dumps(neighbors.KernelDensity().fit(x)))

    def unpickle():
        with Path(folder.name, "theirs").open("rb") as file:
            return np.asarray(pickle.load(file).tree_.data)

    return Job(
        lambda: td.load(Path(folder.name, "ours")).data_,
        _peers(scikit_learn=unpickle),
        _largest_error(x[:100]),
    )


def predict(device, data, dim, n, m, estimator, dtype="float64"):
    """Fit + predict, for three classes that depend on the first axis."""
    both = _array(data, n + m, dim, dtype)
    labels = np.digitize(both[:, 0], np.quantile(both[:, 0], [0.3, 0.7]))
    x, q, y, width = both[:n], both[n:], labels[:n], 0.5 * float(both.std())

    def by_densities():
        points, queries = torch.from_numpy(x / width), torch.from_numpy(q / width)
        sums = [torch_peers.attention(queries, points[y == label])[0] for label in range(3)]
        return torch.stack(sums).argmax(0).numpy()

    def by_neighbors():
        return neighbors.KNeighborsClassifier(n_jobs=-1).fit(x, y).predict(q)

    model, peers = {
        "neighbors": (td.KNeighborsClassifier(), _peers(scikit_learn=by_neighbors)),
        "kernel": (td.KernelDensityClassifier(width), _peers(attention=by_densities)),
    }[estimator]
    return Job(
        lambda: model.fit(x, y).predict(q), peers, lambda r: f"{np.mean(r == labels[n:]):.2%} right"
    )


def batches(device, data, dim, n, count, dtype="float32"):
    """Many small problems in one call."""
    points = torch.from_numpy(_array(data, 2 * count * n, dim, dtype)).to(device)
    (q, x), width = points.reshape(2, count, n, dim), 0.7
    constant = math.log(n) + dim * math.log(width * math.sqrt(2 * math.pi))

    def three_lines(q, x):
        return (-0.5 * (torch.cdist(q, x) / width).square()).logsumexp(2) - constant

    return Job(
        lambda: td.functional.kde_log_prob(q, x, width),
        _peers(cdist=lambda: three_lines(q, x)),
        _largest_error(three_lines(q[:4].double(), x[:4].double()).numpy()),
    )
