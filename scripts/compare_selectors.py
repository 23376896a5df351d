"""Compare bandwidth selectors: squared error on the Marron-Wand mixtures, and held-out likelihood.

TORCHDENSITY_DATA names a folder with marron_wand.json and the real tables.
"""

import argparse
import json
import os
import warnings
from pathlib import Path

import numpy as np
from benchmarks.datasets import table
from KDEpy.bw_selection import improved_sheather_jones
from scipy import stats
from statsmodels.nonparametric.kernel_density import KDEMultivariate

import torchdensity as td

REAL_SETS = {
    "galaxies": 1,
    "precip": 1,
    "faithful": 2,
    "quakes": 3,
    "california_lonlat": 2,
    "diamonds": 3,
    "magic_gamma": 10,
}


def ours(rule, **options):
    return lambda x: td.KernelDensity(rule, **options).fit(x)


def theirs(choose):
    """A peer's bandwidth in the same estimator, so that only the choice differs."""
    return lambda x: td.KernelDensity(choose(x)).fit(x)


SELECTORS = {
    "scott": ours("scott"),
    "sheather-jones": ours("sheather-jones"),
    "lscv": ours("lscv"),
    "loo": ours("loo"),
    "loo, adaptive": ours("loo", adaptive=True),
    "SciPy": theirs(lambda x: stats.gaussian_kde(x.T).covariance),
    "statsmodels cv_ml": theirs(lambda x: abs(KDEMultivariate(x, "c" * x.shape[1], bw="cv_ml").bw)),
    "KDEpy ISJ": theirs(lambda x: float(improved_sheather_jones(x))),
}
ONE_DIMENSIONAL = ("lscv", "KDEpy ISJ")


def each_selector(x, measure):
    def attempt(name, fit):
        if x.shape[1] > 1 and name in ONE_DIMENSIONAL:
            return np.nan
        try:
            return measure(fit(x))
        except ValueError:
            return np.inf

    return [attempt(name, fit) for name, fit in SELECTORS.items()]


def print_row(name, values, style):
    cells = ("-" if np.isnan(v) else "failed" if np.isinf(v) else format(v, style) for v in values)
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def print_header(title):
    print(f"\n{title}\n\n| | {' | '.join(SELECTORS)} |\n{'|---' * (len(SELECTORS) + 1)}|")


def squared_errors(mixture, count, random):
    weights, means, sds = (np.array(mixture[key]) for key in ("weights", "means", "sds"))
    grid = np.linspace(-5, 5, 8001)
    truth = stats.norm.pdf(grid[:, None], means, sds) @ weights
    chosen = random.choice(len(weights), count, p=weights / weights.sum())
    x = random.normal(means[chosen], sds[chosen])[:, None]
    return each_selector(
        x, lambda kde: np.trapezoid((np.exp(kde.score_samples(grid)) - truth) ** 2, grid)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=3)
    arguments, random = parser.parse_args(), np.random.default_rng(0)
    if "TORCHDENSITY_DATA" not in os.environ:
        parser.error("set TORCHDENSITY_DATA")
    warnings.simplefilter("ignore")
    mixtures = json.loads((Path(os.environ["TORCHDENSITY_DATA"]) / "marron_wand.json").read_text())

    print_header(f"Median integrated squared error x 1000, {arguments.points} points")
    rows = []
    for mixture in mixtures["densities"]:
        errors = [
            squared_errors(mixture, arguments.points, random) for _ in range(arguments.repeats)
        ]
        rows.append(1000 * np.median(errors, 0))
        print_row(mixture["name"], rows[-1], ".1f")
    print_row("geometric mean", np.exp(np.log(rows).mean(0)), ".1f")

    print_header("Mean held-out log-likelihood")
    for name, dim in REAL_SETS.items():
        x = random.permutation(table(name)[:, :dim])
        train, test = np.split(x, [min(len(x) // 2, arguments.points)])
        print_row(
            f"{name} ({dim})",
            each_selector(train, lambda kde, t=test[:2000]: kde.score(t) / len(t)),
            ".3f",
        )


if __name__ == "__main__":
    main()
