"""Counting points into a grid of bins."""

import numpy as np
import torch

from benchmarks import datasets
from benchmarks.harness import Contender, Job
from torchdensity.estimators.histogram import HistogramDensity


def fit(device, data, dim, n, bins, dtype="float32", weighted=False):
    """Each contender gets the range, and the memory layout that suits it best."""
    x = datasets.points(data, n, dim).to(device, getattr(torch, dtype))
    weights = torch.rand(n, dtype=torch.float64, device=device) if weighted else None
    rows, amounts = x.cpu().numpy(), weights.cpu().numpy() if weighted else None
    columns = [np.ascontiguousarray(column) for column in rows.T]
    limits = [(float(np.floor(c.min())), float(np.ceil(c.max()))) for c in columns]

    def numpy():
        return np.histogramdd(columns, bins, limits, weights=amounts)[0]

    def fast():
        from fast_histogram import histogram1d, histogram2d, histogramdd

        if dim == 1:
            return Contender(lambda: histogram1d(*columns, bins, *limits, weights=amounts))
        if dim == 2:
            return Contender(lambda: histogram2d(*columns, bins, limits, weights=amounts))
        return Contender(lambda: histogramdd(columns, bins, limits, weights=amounts))

    def boost(threads):
        import boost_histogram as bh

        axes = [bh.axis.Regular(bins, *pair) for pair in limits]
        return Contender(
            lambda: bh.Histogram(*axes).fill(*columns, weight=amounts, threads=threads).view()
        )

    expected = numpy()

    def accuracy(counts):
        counts = counts.cpu().numpy() if torch.is_tensor(counts) else counts
        wrong = (~np.isclose(counts, expected, rtol=1e-11, atol=0)).sum()
        return f"{wrong} bins differ from NumPy" if wrong else "equals NumPy"

    peers = {
        "fast-histogram": fast,
        "boost-histogram": lambda: boost(torch.get_num_threads()),
        "boost, one thread": lambda: boost(None),
        "numpy": lambda: Contender(numpy, warm_up=False),
    }
    return Job(
        lambda: HistogramDensity(bins, limits).fit(x, sample_weight=weights).counts_,
        peers,
        accuracy,
    )
