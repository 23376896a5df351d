"""The corner plot beside GetDist's triangle plot."""

import contextlib
import io
import logging

import matplotlib
import numpy as np
from matplotlib import pyplot
from scipy import stats

from benchmarks.harness import Contender, Job
from torchdensity import plot

_LAWS = [
    stats.norm(),
    stats.halfnorm(),
    stats.gamma(3),
    stats.beta(2, 1),
    stats.t(5),
    stats.skewnorm(4),
    stats.logistic(),
    stats.truncnorm(-1, 2),
]


def corner(device, n, dim):
    """Known marginals, joined by a Gaussian copula. The error is of the curves on the diagonal."""
    matplotlib.use("agg")
    rng, laws = np.random.default_rng(1), [_LAWS[axis % len(_LAWS)] for axis in range(dim)]
    correlation = 0.7 ** np.abs(np.subtract.outer(range(dim), range(dim)))
    shares = stats.norm.cdf(rng.multivariate_normal(np.zeros(dim), correlation, n))
    samples = np.column_stack([law.ppf(share) for law, share in zip(laws, shares.T, strict=True)])
    weights, names = rng.exponential(size=n), [f"x{axis}" for axis in range(dim)]
    bounds = [[end if np.isfinite(end) else None for end in law.support()] for law in laws]

    def saved(figure, diagonal):
        figure.savefig(io.BytesIO(), format="png", dpi=100)
        pyplot.close(figure)
        return [ax.lines[0].get_data() for ax in diagonal]

    def ours():
        figure = plot.corner(samples, weights=weights, bounds=bounds)
        return saved(figure, [figure.axes[axis * (axis + 3) // 2] for axis in range(dim)])

    def getdist():
        from getdist import MCSamples, plots

        def run():
            ranges = dict(zip(names, bounds, strict=True))
            with contextlib.redirect_stdout(io.StringIO()):
                chain = MCSamples(samples=samples, weights=weights, names=names, ranges=ranges)
            plotter = plots.get_subplot_plotter(subplot_size=1.3)
            plotter.triangle_plot([chain], filled=True)
            return saved(plotter.fig, plotter.subplots.diagonal())

        logging.disable(logging.WARNING)
        return Contender(run)

    def accuracy(curves):
        errors = []
        for law, (x, y) in zip(laws, curves, strict=True):
            fine = np.linspace(*law.ppf([1e-4, 1 - 1e-4]), 4000)
            drawn = np.interp(fine, x, y, 0, 0)
            errors.append(np.abs(drawn / drawn.sum() - law.pdf(fine) / law.pdf(fine).sum()).sum())
        return f"mean L1 error {np.mean(errors):.4f}"

    return Job(ours, {"GetDist": getdist}, accuracy)
