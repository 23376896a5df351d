"""What the default fit costs, beside a fit with a given bandwidth."""

import argparse

import numpy as np

import torchdensity as td
from benchmarks.harness import timed


def clusters(count, dim, random, groups=30):
    return (
        random.normal(size=(count, dim))
        + 5 * random.normal(size=(groups, dim))[random.integers(groups, size=count)]
    )


def sheet(count, dim, random):
    """A curved sheet of six dimensions, on which a warp and neighbours both pay."""
    flat = random.normal(size=(count, 6)) @ random.normal(size=(6, dim))
    return np.tanh(flat / 2) + 0.02 * random.normal(size=(count, dim))


# The rows, the columns, how often to time it, and whether all the rows are then scored.
JOBS = {
    "small": (1000, 5, 3, False),
    "million": (1_000_000, 2, 2, True),
    "long": (100_000, 20, 1, False),
    "wide": (20_000, 384, 1, False),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--data", nargs="*", default=["clusters", "sheet"])
    arguments = parser.parse_args()
    for name in arguments.jobs:
        count, dim, repeats, scored = JOBS[name]
        for kind in arguments.data:
            x = {"clusters": clusters, "sheet": sheet}[kind](count, dim, np.random.default_rng(0))
            x = x.astype(np.float32)

            def run(bandwidth, x=x, scored=scored):
                kde = td.KernelDensity(bandwidth).fit(x)
                return kde.score_samples(x) if scored else kde

            seconds = min(timed(lambda: run("auto"))[0] for _ in range(repeats))
            line = f"{count:,} x {dim}, {kind}: {seconds:.3g} s"
            if scored:
                width = td.KernelDensity("scott").fit(x).bandwidth_
                given = min(timed(lambda w=width: run(w))[0] for _ in range(3))
                line += f", {seconds / given:.3g} times the {given:.3g} s with Scott's widths given"
            print(line, flush=True)


if __name__ == "__main__":
    main()
