"""Laws whose densities are known, on which estimates can be judged."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats


class Law(NamedTuple):
    draw: Callable  # (count, generator) -> (count, D)
    density: Callable  # (M, D) -> (M,)
    bounds: list | None = None


def blend(parts, weights=None, bounds=None):
    """A mixture of SciPy's frozen distributions, cut to ``bounds`` if it has one column."""
    weights = np.full(len(parts), 1.0) if weights is None else np.array(weights, float)
    weights = weights / weights.sum()
    low, high = (-np.inf, np.inf) if bounds is None else bounds
    mass = 1.0 if bounds is None else weights @ [p.cdf(high) - p.cdf(low) for p in parts]

    def draw(count, random):
        sizes = random.multinomial(count if bounds is None else int(2 * count / mass), weights)
        drawn = [p.rvs(size=n, random_state=random) for p, n in zip(parts, sizes, strict=True)]
        x = random.permutation(
            np.concatenate([d.reshape(n, -1) for d, n in zip(drawn, sizes, strict=True) if n])
        )
        return x[((x >= low) & (x <= high)).all(1)][:count]

    def density(x):
        return weights @ [part.pdf(x).reshape(-1) for part in parts] / mass

    return Law(draw, density, bounds and [bounds])


def marron_wand():
    folder = os.environ.get("TORCHDENSITY_DATA")
    if folder is None:
        raise FileNotFoundError("set TORCHDENSITY_DATA to a folder that holds marron_wand.json")
    mixtures = json.loads((Path(folder) / "marron_wand.json").read_text())["densities"]
    return {
        m["name"]: blend([*map(stats.norm, m["means"], m["sds"])], m["weights"]) for m in mixtures
    }


def one_column(group):
    if group == "tuning":
        return marron_wand() | {
            "lognormal": blend([stats.lognorm(1)]),
            "gamma 3": blend([stats.gamma(3)]),
            "Student 3": blend([stats.t(3)]),
            "Laplace": blend([stats.laplace()]),
            "triangular": blend([stats.triang(0.3)]),
        }
    return {
        "Cauchy": blend([stats.cauchy()]),
        "Student 5": blend([stats.t(5)]),
        "logistic": blend([stats.logistic()]),
        "Gumbel": blend([stats.gumbel_r()]),
        "Weibull 1.5": blend([stats.weibull_min(1.5)]),
        "chi-squared 4": blend([stats.chi2(4)]),
        "inverse gamma 3": blend([stats.invgamma(3)]),
        "skew normal 8": blend([stats.skewnorm(8)]),
        "beta 2, 2": blend([stats.beta(2, 2)]),
        "uniform": blend([stats.uniform()]),
        "exponential": blend([stats.expon()]),
        "two Students": blend([stats.t(4, -2, 0.6), stats.t(4, 2, 1)]),
        "two gammas": blend([stats.gamma(4), stats.gamma(40, scale=0.3)], [2, 1]),
        "three Laplaces": blend([stats.laplace(m, 0.4) for m in (-3, 0, 2)]),
    }


def walled(group):
    half, unit = (0, np.inf), (0, 1)
    if group == "tuning":
        return {
            "exponential": blend([stats.expon()], bounds=half),
            "half normal": blend([stats.norm()], bounds=half),
            "uniform": blend([stats.uniform()], bounds=unit),
            "ramp": blend([stats.beta(2, 1)], bounds=unit),
            "gamma 2": blend([stats.gamma(2)], bounds=half),
            "two bumps": blend([stats.norm(0.1, 0.2), stats.norm(0.8, 0.1)], bounds=unit),
            "cut normal": blend([stats.norm(1)], bounds=half),
            "normal's tail": blend([stats.norm(-1)], bounds=half),
            "half Student 4": blend([stats.t(4)], bounds=half),
            "Lomax 4": blend([stats.lomax(4)], bounds=half),
            "beta 1, 3": blend([stats.beta(1, 3)], bounds=unit),
            "beta 2, 5": blend([stats.beta(2, 5)], bounds=unit),
            "cut exponential": blend([stats.expon(scale=0.7)], bounds=unit),
            "bowl": blend([stats.beta(1, 3), stats.beta(3, 1)], bounds=unit),
            "slope and bump": blend([stats.expon(), stats.norm(3, 0.5)], [2, 1], half),
        }
    return {
        "half logistic": blend([stats.logistic()], bounds=half),
        "half Cauchy": blend([stats.cauchy()], bounds=half),
        "Rayleigh": blend([stats.rayleigh()], bounds=half),
        "Gompertz": blend([stats.gompertz(0.5)], bounds=half),
        "cut Gumbel": blend([stats.gumbel_r(0.5)], bounds=half),
        "two exponentials": blend([stats.expon(), stats.expon(scale=0.2)], bounds=half),
        "beta 3, 1": blend([stats.beta(3, 1)], bounds=unit),
        "normal in a box": blend([stats.norm(0.3, 0.4)], bounds=unit),
        "peak on a plateau": blend([stats.uniform(), stats.norm(0.6, 0.07)], bounds=unit),
    }


def gaussian_mixture(dim, count, seed):
    """Overlapping components of random place, size and tilt."""
    random = np.random.default_rng([dim, count, seed])
    factors = random.normal(size=(count, dim, dim + 2)) * random.uniform(0.2, 0.6, (count, 1, 1))
    parts = [stats.multivariate_normal(1.5 * random.normal(size=dim), f @ f.T) for f in factors]
    return blend(parts, random.uniform(1, 3, count))


def mixtures(group):
    seed = 0 if group == "tuning" else 1
    return {
        f"{count} in {dim}-D": gaussian_mixture(dim, count, seed)
        for dim in (2, 3, 4)
        for count in (1, 2, 3, 5, 8)
    }
