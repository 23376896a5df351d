"""How close ``KernelDensity()`` comes to the truth, beside each specialist on its own ground."""

import argparse
import importlib
import json
import os
import tomllib
import warnings
from pathlib import Path

import numpy as np
from scipy import stats

import torchdensity as td
from benchmarks import laws, quality_peers
from benchmarks.datasets import table
from torchdensity._selection.guards import lattice_step

CONFIG = Path(__file__).parents[2] / "configs" / "benchmarks" / "quality.toml"
ATOM_JITTER = 0.1  # of the standard deviation, for ties that lie on no lattice


class Bench:
    def __init__(self, group, cache):
        self.group, self.cache, self.config = group, cache, tomllib.loads(CONFIG.read_text())
        self.known = json.loads(cache.read_text()) if cache and cache.exists() else {}

    def peer(self, key, measure):
        """The peers take most of the time, and their results do not change."""
        if (key := f"{self.group} {key}") not in self.known:
            self.known[key] = float(measure())
            if self.cache:
                self.cache.write_text(json.dumps(self.known))
        return self.known[key]


def ours(x, bounds):
    kde = td.KernelDensity(bounds=bounds).fit(x)
    return lambda q: np.exp(kde.score_samples(q))


def squared_error(law):
    """Integrates on a grid in one dimension, and by draws from the law in more."""
    draws = law.draw(20_000, np.random.default_rng(0))
    if draws.shape[1] > 1:
        points, truth = draws[:4000], law.density(draws[:4000])
        return lambda density: np.mean((density(points) - truth) ** 2 / truth)
    low, lower, upper, high = np.quantile(draws, [5e-4, 0.25, 0.75, 1 - 5e-4])
    margin = min((high - low) / 5, upper - lower)
    ends = np.clip([low - margin, high + margin], *(law.bounds or [(-np.inf, np.inf)])[0])
    grid = np.union1d(np.linspace(*ends, 1000), np.sort(draws[:, 0])[::20])
    truth = law.density(grid[:, None])
    return lambda density: np.trapezoid((density(grid[:, None]) - truth) ** 2, grid)


def error_ratios(bench, family, peer, sizes, repeats):
    print(f"\nIntegrated squared error over that of {peer.__name__}\n")
    print(f"| law | {' | '.join(map(str, sizes))} | all |\n{'|---' * (len(sizes) + 2)}|")
    overall = []
    for name, law in family.items():
        error, ratios = squared_error(law), []
        for size in sizes:
            totals = np.zeros(2)
            for seed in range(repeats):
                x = law.draw(size, np.random.default_rng([size, seed, *name.encode()]))
                key = f"{peer.__name__} {name} {size} {seed}"
                theirs = bench.peer(key, lambda x=x, law=law, e=error: e(peer(x, law.bounds)))
                totals += error(ours(x, law.bounds)), theirs
            ratios.append(totals[0] / totals[1])
        overall.append(stats.gmean(ratios))
        print(f"| {name} | {' | '.join(f'{r:.2f}' for r in (*ratios, overall[-1]))} |", flush=True)
    print(f"\ngeometric mean {stats.gmean(overall):.2f}, worst law {max(overall):.2f}")


def column(bench):
    sizes, repeats = bench.config["sizes"], bench.config["repeats"]
    error_ratios(bench, laws.one_column(bench.group), quality_peers.sheather_jones, sizes, repeats)


def walls(bench):
    sizes, repeats = bench.config["sizes"], bench.config["repeats"]
    error_ratios(bench, laws.walled(bench.group), quality_peers.getdist, sizes, repeats)


def mixtures(bench):
    sizes = [bench.config["mixture_rows"]]
    error_ratios(bench, laws.mixtures(bench.group), quality_peers.hpi, sizes, 1)


def cut(_):
    print("\nKL divergence from a correlated normal, cut at x = 0; 1,000 rows")
    for correlation in (0.8, 0.95, 0.99):
        law, random = (
            stats.multivariate_normal(cov=[[1, correlation], [correlation, 1]]),
            np.random.default_rng(0),
        )
        x = law.rvs(12_000, random)
        train, test = np.split(x[x[:, 0] > 0], [1000])
        kde = td.KernelDensity(bounds=[(0, None), None]).fit(train)
        divergence = np.mean(law.logpdf(test) + np.log(2) - kde.score_samples(test))
        print(f"correlation {correlation}: {divergence:.4f}")


def read_table(name):
    source, _, short = name.partition(".")
    if source == "sklearn":
        return getattr(importlib.import_module("sklearn.datasets"), f"load_{short}")().data
    if source == "statsmodels":
        return importlib.import_module(f"statsmodels.datasets.{short}").load().data.to_numpy(float)
    if source == "outliers":
        return np.load(Path(os.environ["TORCHDENSITY_DATA"]) / "outliers.npz")[short].astype(float)
    return table(name)


def jittered(x, random):
    """Without ties, on which any method can gain as many nats as it dares."""
    x = x + (random.random(x.shape) - 0.5) * [lattice_step(column) for column in x.T]
    tied = stats.rankdata(x, "max", axis=0) > stats.rankdata(x, "min", axis=0) + 1
    return x + (random.random(x.shape) - 0.5) * tied * ATOM_JITTER * x.std(0)


def tables(bench):
    print("\nHeld-out nats a row; rounding is jittered away, but the last column trains on it\n")
    print(
        "| table | rows | columns | ahead of a Gaussian mixture | p under 0.05 | rounded, a column |"
    )
    print("|---" * 6 + "|")
    leads, flagged = [], []
    for name, most in bench.config["tables"][bench.group].items():
        random = np.random.default_rng(0)
        rounded = random.permutation(np.unique(read_table(name), axis=0))
        x = jittered(rounded, random)
        count = min(most, len(x) * 3 // 4)
        train, test = x[:count], x[count : count + bench.config["test_rows"]]
        theirs = bench.peer(
            name, lambda a=train, b=test: quality_peers.gaussian_mixture(a)(b).mean()
        )
        kde = td.KernelDensity().fit(train)
        score = kde.score_samples(test).mean()
        loss = (
            td.KernelDensity().fit(rounded[:count]).score_samples(test).mean() - score
        ) / x.shape[1]
        leads.append(score - theirs)
        flagged.append(kde.p_value(test) < 0.05)
        cells = (
            f"{count} | {x.shape[1]} | {leads[-1]:+.2f} | {flagged[-1].mean():.3f} | {loss:+.3f}"
        )
        print(f"| {name} | {cells} |", flush=True)
    print(f"\nmean {np.mean(leads):+.2f}, median {np.median(leads):+.2f}, worst {min(leads):+.2f}")
    print(f"p under 0.05: {np.concatenate(flagged).mean():.3f} of {sum(map(len, flagged))} rows")


def calibration(_):
    print(
        "\nShare of fresh rows with p under 0.05, from three skewed clusters; the mean of five fits"
    )
    for count, dim in ((100, 1), (100, 10), (100, 200), (500, 3), (500, 50)):
        shares = []
        for seed in range(5):
            random = np.random.default_rng([count, dim, seed])
            x = (
                random.gamma(4, size=(count + 1000, dim))
                @ random.normal(size=(dim, dim))
                / dim**0.5
            )
            x += 4 * random.normal(size=(3, dim))[random.integers(3, size=len(x))]
            shares.append(np.mean(td.KernelDensity().fit(x[:count]).p_value(x[count:]) < 0.05))
        print(f"{count} x {dim}: {np.mean(shares):.3f} +- {stats.sem(shares):.3f}", flush=True)


PARTS = {part.__name__: part for part in (column, mixtures, walls, cut, tables, calibration)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--group", choices=["fresh", "tuning"], default="fresh")
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps the peers' results")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    bench = Bench(arguments.group, arguments.cache)
    for name in arguments.parts:
        PARTS[name](bench)


if __name__ == "__main__":
    main()
