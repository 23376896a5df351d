"""Compact kernels, per-point widths and local covariances on large data."""

import math

import numpy as np
import torch

import torchdensity as td
from benchmarks import datasets
from benchmarks.harness import Contender, Job
from benchmarks.scoring import CONTRACT, contract_checker
from torchdensity._model.local import LocalCovariances
from torchdensity._model.local_sum import LocalSum


def share_of_allowed(actual, expected, log_peak):
    near, tail = CONTRACT[actual.dtype]
    allowed = (
        near + tail * (log_peak - expected) + 2 * torch.finfo(actual.dtype).eps * expected.abs()
    )
    error = (actual - expected).abs()
    return f"error {error.max():.0e} ({(error / allowed).max():.2g} of allowed)"


def compact(device, data, dim, n, kernel, dtype="float32"):
    """Beside KDEpy's FFTKDE and linear interpolation, at the Gaussian's standard deviation."""
    from KDEpy import FFTKDE
    from scipy import ndimage

    x, q = datasets.data_and_queries(data, n, None, dim, dtype, device)
    power = {"epanechnikov": 1, "biweight": 2}[kernel]
    h = datasets.bandwidth(data, x) * math.sqrt(dim + 2 + 2 * power)
    points, queries, widths = (v.cpu().numpy() for v in (x, q, h))
    size, name = {1: 4096, 2: 1024}[dim], kernel.replace("epanechnikov", "epa")

    def fft():
        # KDEpy's bandwidth is the deviation that its kernel has in one dimension.
        model = FFTKDE(name, bw=1 / math.sqrt(3 + 2 * power)).fit(points / widths)
        grid, values = model.evaluate(size)
        grid = grid.reshape(len(grid), dim)
        at = (queries / widths - grid[0]) * ((size - 1) / (grid[-1] - grid[0]))
        density = ndimage.map_coordinates(values.reshape([size] * dim), at.T, order=1)
        return np.log(density) - math.log(widths.prod())

    return Job(
        lambda: td.KernelDensity(h, kernel).fit(x)(q),
        {"KDEpy": lambda: Contender(fft)},
        contract_checker(q, x, h, kernel, checked=32),
    )


def widths(device, data, dim, n, scales):
    """Beside one bandwidth for all. ``scales`` are given by Abramson's law or at random."""
    x, q = datasets.data_and_queries(data, n, None, dim, "float32", device)
    h = datasets.bandwidth(data, x)
    logs = -0.5 * td.KernelDensity(h).fit(x)(x) if scales == "abramson" else 0.7 * torch.randn(n)
    each = (logs - logs.mean()).exp().to(x)

    def check(result):
        if not result.equal(last[0]):
            return ""
        rows, wide = torch.cat([result.argsort()[:2000:250], torch.arange(8)]), each.double()
        peaks = -dim * (wide * math.sqrt(2 * math.pi)).log() - h.double().log().sum() - math.log(n)
        squares = (((x.double() - q[row]) / h).square().sum(1) for row in rows)
        expected = torch.stack([(peaks - r2 / (2 * wide**2)).logsumexp(0) for r2 in squares])
        return share_of_allowed(result[rows], expected, peaks.logsumexp(0))

    def ours():
        last[:] = [td.KernelDensity(h).fit(x, sample_scale=each)(q)]
        return last[0]

    last = []
    return Job(
        ours, {"one bandwidth": lambda: Contender(lambda: td.KernelDensity(h).fit(x)(q))}, check
    )


def local(device, data, dim, n, m, neighbours=30):
    """Scoring by prepared kernels, beside torch's batched products over their whitening matrices."""
    x, q = datasets.data_and_queries(data, n, m, dim, "float32", device)
    rows = td.functional.knn(x, x[: min(n, 4000)], neighbours)[1]
    covariances = LocalCovariances.of_neighbours(x, rows, 1.0, 0.03, x.var(0))
    total, part = LocalSum(x, covariances), min(n, 2**25 // dim**2)
    normal = torch.distributions.MultivariateNormal(
        x[:part].double(), covariances[:part].covariances()
    )
    whitening, peaks = normal.scale_tril.inverse().float(), normal.log_prob(normal.mean)
    size = max(1, 2**20 // (m * dim))

    def batched():
        pieces = zip(
            x[:part].split(size), whitening.split(size), peaks.float().split(size), strict=True
        )
        terms = (p[:, None] - ((q - c[:, None]) @ w.mT).square().sum(2) / 2 for c, w, p in pieces)
        return torch.stack([piece.logsumexp(0) for piece in terms]).logsumexp(0)

    def check(result):
        """Of the first kernels, since the matrices of them all may not fit in memory."""
        expected = normal.log_prob(q[:16, None].double()).logsumexp(1)
        actual = LocalSum(x[:part], covariances[:part]).log_sum(q[:16])
        return share_of_allowed(actual, expected, peaks.logsumexp(0))

    return Job(
        lambda: total.log_sum(q), {"torch": lambda: Contender(batched, part / n)}, check, n * m
    )


def automatic(device, data, dim, n):
    """The default fit + score, beside the same with a given bandwidth."""
    x, q = datasets.data_and_queries(data, n, None, dim, "float32", device)
    h = datasets.bandwidth(data, x)
    return Job(
        lambda: td.KernelDensity().fit(x)(q),
        {"one bandwidth": lambda: Contender(lambda: td.KernelDensity(h).fit(x)(q))},
        lambda result: f"mean log density {result.mean():.4f}",
    )
