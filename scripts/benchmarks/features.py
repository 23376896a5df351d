"""What each feature costs beside plain scoring, and how scoring grows with the data."""

import math

import torch

import torchdensity as td
from benchmarks import datasets
from benchmarks.harness import Contender, Job
from benchmarks.scoring import contract_checker


def cost(device, feature, dim, n, kernel="gaussian", dtype="float32", auto=False):
    """Fit + one question at n queries, on data that fills the unit cube up to its walls."""
    x, q = torch.rand(2, n, dim, device=device, dtype=getattr(torch, dtype))
    if feature == "sphere":
        x, q = (torch.nn.functional.normalize(points - 0.4, dim=1) for points in (x, q))
    h = td.KernelDensity("scott", kernel=kernel, bandwidth_type="scalar").fit(x).bandwidth_ / (
        1 if dim < 3 else 3
    )

    def model(**options):
        return td.KernelDensity("auto" if auto else h, kernel, **options).fit(x)

    jobs = {
        "bounds": lambda: model(bounds=[(0, 1)] + [None] * (dim - 1))(q),
        "period": lambda: model(period=[1] + [None] * (dim - 1))(q),
        "box of bounds": lambda: model(bounds=[(0, 1)] * dim)(q),
        "sphere": lambda: td.SphericalKernelDensity(h).fit(x)(q),
        "adaptive": lambda: model(adaptive=True)(q),
        "cdf": lambda: model().cdf(q),
        "icdf": lambda: model().icdf(q),
        "box": lambda: model().box_probability(q[:100] - 0.1, q[:100] + 0.1),
        "marginal": lambda: model().marginal([0])(q[:, :1]),
        "conditional": lambda: model().conditional([0], [0.5])(q[:, 1:]),
        "level": lambda: model().level(0.95),
        "p_value": lambda: model().p_value(q),
        "distribution": lambda: model().distribution().log_prob(q),
        "sample": lambda: model().sample(n),
    }
    peers = {"plain scoring": lambda: Contender(lambda: model()(q))}
    return Job(
        jobs[feature], peers, lambda result: "finite" if result.isfinite().all() else "NOT FINITE"
    )


def growth(device, data, dim, n):
    """Ten times the points, at the bandwidth that each size would get."""
    x, q = datasets.data_and_queries(data, 10 * n, None, dim, "float32", device)
    large, small = datasets.bandwidth(data, x), datasets.bandwidth(data, x[:n])
    check = contract_checker(q, x, large, checked=16)
    peers = {"a tenth": lambda: Contender(lambda: td.KernelDensity(small).fit(x[:n])(q[:n]))}
    return Job(
        lambda: td.KernelDensity(large).fit(x)(q), peers, lambda r: check(r) if len(r) > n else ""
    )


def binned(device, data, dim, n, dtype="float32"):
    """Beside KDEpy's FFTKDE and linear interpolation; checked at the faintest queries and at others."""
    import numpy as np
    from KDEpy import FFTKDE
    from scipy import ndimage

    x, q = datasets.data_and_queries(data, n, None, dim, dtype, device)
    h = datasets.bandwidth(data, x)
    rows = torch.cat(
        [td.KernelDensity(h).fit(x)(q).argsort()[:2000:40], torch.arange(78, device=device)]
    )
    check, size = contract_checker(q[rows], x, h), {1: 4096, 2: 1024, 3: 128}[dim]
    points, queries, widths = (v.cpu().numpy() for v in (x, q, h))

    def fft():
        grid, values = FFTKDE(bw=1).fit(points / widths).evaluate(size)
        grid = grid.reshape(len(grid), dim)
        at = (queries / widths - grid[0]) * ((size - 1) / (grid[-1] - grid[0]))
        density = ndimage.map_coordinates(values.reshape([size] * dim), at.T, order=1)
        return np.log(density) - math.log(widths.prod())

    return Job(
        lambda: td.KernelDensity(h).fit(x)(q),
        {"KDEpy": lambda: Contender(fft)},
        lambda result: check(torch.as_tensor(result)[rows.to(torch.as_tensor(result).device)]),
    )
