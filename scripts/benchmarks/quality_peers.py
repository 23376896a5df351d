"""The specialists that the default estimate is compared with. Each returns a density function."""

import io
import logging
import subprocess

import numpy as np
from scipy import stats

import torchdensity as td

COMPONENTS = (1, 2, 3, 5, 8, 12, 20, 32, 48)
RIDGES = (1e-6, 1e-4, 1e-3, 1e-2, 1e-1)


def sheather_jones(x, _):
    kde = td.KernelDensity("sheather-jones").fit(x)
    return lambda q: np.exp(kde.score_samples(q))


def getdist(x, bounds):
    from getdist import MCSamples, chains

    chains.print_load_details = False
    logging.getLogger().setLevel(logging.ERROR)
    ranges = {"x": [None if np.isinf(end) else end for end in bounds[0]]}
    samples = MCSamples(samples=x, names=["x"], ranges=ranges, sampler="uncorrelated")
    curve = samples.get1DDensity("x").normalize()
    return lambda q: curve.Prob(q[:, 0]) * ((q[:, 0] >= curve.x[0]) & (q[:, 0] <= curve.x[-1]))


def hpi(x, _):
    """Needs ``Rscript`` on the path, with the package ks."""
    text = io.StringIO()
    np.savetxt(text, x)
    command = ["Rscript", "-e", 'cat(ks::Hpi(as.matrix(read.table(file("stdin")))))']
    printed = subprocess.run(
        command, input=text.getvalue(), capture_output=True, text=True, check=True
    )
    kernel = stats.multivariate_normal(
        cov=np.array(printed.stdout.split(), float).reshape(x.shape[1], -1)
    )
    return lambda q: kernel.pdf(q[:, None] - x).mean(1)


def gaussian_mixture(x):
    """Log densities, with the size and the ridge that score best on a fifth of the rows."""
    from sklearn.mixture import GaussianMixture

    mean, deviation = x.mean(0), x.std(0)
    x = (x - mean) / deviation
    train, validation = np.split(x, [len(x) * 4 // 5])

    def fit(rows, size, ridge):
        return GaussianMixture(size, reg_covar=ridge, random_state=0, tol=3e-3).fit(rows)

    tried = []
    for ridge in RIDGES:
        scores = []
        for size in COMPONENTS:
            scores.append(fit(train, size, ridge).score(validation))
            tried.append((scores[-1], size, ridge))
            if len(scores) - np.argmax(scores) > 2:
                break
    model = fit(x, *max(tried)[1:])
    return lambda q: model.score_samples((q - mean) / deviation) - np.log(deviation).sum()
