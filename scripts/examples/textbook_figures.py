"""Draw the classic figures of nonparametric density estimation from configs/figures/*.toml."""

import argparse
import csv
import os
import tomllib
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import torchdensity as td
from torchdensity import plot
from torchdensity.estimators.histogram import HistogramDensity
from torchdensity.plot.style import plain_log_ticks

CONFIGS = Path(__file__).parents[2] / "configs" / "figures"
LABEL_BOX = {"facecolor": "white", "edgecolor": "none", "pad": 1}


def draw_mixture(sample):
    """Points from a mixture of round Gaussians, and the component of each."""
    rng, means = np.random.default_rng(sample["seed"]), np.array(sample["means"])
    parts = rng.choice(len(means), sample["count"], p=sample.get("shares"))
    noise = rng.normal(size=means[parts].shape)
    return means[parts] + (noise.T * np.array(sample["deviations"])[parts]).T, parts


def mixture_density(sample, x):
    means, deviations = np.array(sample["means"]), np.array(sample["deviations"])
    bumps = np.exp(-0.5 * ((x[:, None] - means) / deviations) ** 2) / deviations
    return np.average(bumps, 1, sample.get("shares")) / np.sqrt(2 * np.pi)


def read_table(path, columns, label):
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file)
        if missing := [name for name in (*columns, label) if name not in (reader.fieldnames or ())]:
            raise ValueError(f"{path} lacks the columns {missing}; it has {reader.fieldnames}")
        rows = list(reader)
    return [[float(row[name]) for name in columns] for row in rows], [row[label] for row in rows]


def smoothing(config):
    """Each estimator too rough, about right and too smooth, on one sample."""
    sample, (low, high) = config["sample"], config["limits"]
    X, x = draw_mixture(sample)[0], np.linspace(low, high, 400)

    def histogram(width):
        first, last = np.floor((X.min() - low) / width), np.floor((X.max() - low) / width)
        return HistogramDensity(low + width * np.arange(first, last + 2))

    columns = {
        "histogram": ("Δ", config["bin_widths"], histogram),
        "kernel density": ("h", config["bandwidths"], td.KernelDensity),
        "nearest neighbours": ("K", config["neighbors"], td.KNeighborsDensity),
    }
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    rows = max(len(values) for _, values, _ in columns.values())
    panels = figure.subplots(rows, 3, sharex=True, sharey=True, squeeze=False)
    for column, (title, (symbol, values, build)) in zip(panels.T, columns.items(), strict=True):
        column[0].set_title(title)
        for ax, value in zip(column, values, strict=False):
            ax.plot(x, mixture_density(sample, x), color="C2", label="true density")
            plot.curve(
                build(value).fit(X), ax, limits=(low, high), color="C0", lw=1.2, label="estimate"
            )
            ax.text(
                0.02,
                0.94,
                f"{symbol} = {value:g}",
                transform=ax.transAxes,
                va="top",
                bbox=LABEL_BOX,
            )
            ax.set_ylim(0, config["height"])
            ax.label_outer()
    panels[-1, 0].legend(loc="upper right", fontsize="small", frameon=False)
    return figure


def decision_regions(config):
    """Nearest-neighbour classification as K grows."""
    if "table" in config:
        X, y = read_table(config["table"], config["columns"], config["label"])
    else:
        X, y = draw_mixture(config["sample"])
        y = np.array(config["sample"]["classes"])[y]
    neighbors = config["neighbors"]
    figure = Figure(figsize=(3 * len(neighbors), 3.2), layout="constrained")
    for ax, k in zip(figure.subplots(1, len(neighbors), squeeze=False)[0], neighbors, strict=True):
        plot.decision_regions(td.KNeighborsClassifier(k).fit(X, y), ax, limits=config.get("limits"))
        # The labels keep the plain-text setting that the picture gave them.
        for label, name in zip(
            (ax.xaxis.label, ax.yaxis.label), config.get("columns", ()), strict=False
        ):
            label.set_text(name)
        ax.set_title(f"K = {k}")
        if k != neighbors[-1] and ax.get_legend():
            ax.get_legend().remove()
        ax.label_outer()
    return figure


def kernel_sum(config):
    """One kernel on each point, and the estimate that they add up to."""
    points, kernels, bandwidth = config["points"], config["kernels"], config["bandwidth"]
    figure = Figure(figsize=(4 * len(kernels), 2.8), layout="constrained")
    panels = figure.subplots(1, len(kernels), sharey=True, squeeze=False)[0]
    for ax, kernel in zip(panels, kernels, strict=True):
        plot.curve(td.KernelDensity(bandwidth, kernel).fit(points), ax, lw=2, zorder=3)
        x = np.linspace(*ax.get_xlim(), 600)
        for point in points:
            alone = td.KernelDensity(bandwidth, kernel).fit([point])
            ax.plot(x, np.exp(alone.score_samples(x)) / len(points), "C1", lw=0.9)
        ax.set_title(f"{kernel}, h = {bandwidth:g}")
        ax.label_outer()
    return figure


def cluster_count(config):
    """Modes merge as the bandwidth grows."""
    X, shown = draw_mixture(config["sample"])[0], config["shown"]
    bandwidths = np.geomspace(*config["bandwidths"], config["steps"])
    counts = [len(modes) for modes in td.MeanShift().sweep(X, bandwidths.tolist())]
    figure = Figure(figsize=(3 * (len(shown) + 1), 3.1), layout="constrained")
    first, *panels = figure.subplots(1, len(shown) + 1, squeeze=False)[0]
    first.step(bandwidths, counts, where="mid")
    first.set(xscale="log", xlabel="bandwidth", ylabel="clusters", ylim=(0, None))
    plain_log_ticks(first.xaxis)
    first.yaxis.set_major_locator(MaxNLocator(integer=True))
    for ax, bandwidth in zip(panels, shown, strict=True):
        first.axvline(bandwidth, color="0.6", linestyle=":")
        plot.mean_shift(td.MeanShift(bandwidth).fit(X), ax).set_title(f"h = {bandwidth:g}")
    return figure


def gallery(config):
    """A picture of each kind of model, with its default settings."""
    X, parts = draw_mixture(config["sample"])
    rng, kde = np.random.default_rng(config["sample"]["seed"]), td.KernelDensity().fit(X)
    x = rng.uniform(0, 6, len(X))
    y = np.sin(x) + (0.1 + 0.08 * x) * rng.normal(size=len(x))
    dirty = np.vstack([X, rng.uniform(X.min(0) - 2, X.max(0) + 2, (config["strays"], 2))])
    figure = Figure(figsize=(10.5, 6), layout="constrained")
    panels = figure.subplots(2, 3).flat
    plot.curve(td.KernelDensity().fit(X[:, 0]), panels[0], data="histogram").set_title("curve")
    pictures = {
        plot.contours: kde,
        plot.regression: td.ConditionalKernelDensity().fit(x, y),
        plot.outliers: td.OutlierDetector(0.02).fit(dirty),
        plot.decision_regions: td.KernelDensityClassifier().fit(X, np.array(list("ABC"))[parts]),
        plot.mean_shift: td.MeanShift().fit(X),
    }
    for index, (picture, model) in enumerate(pictures.items(), 1):
        picture(model, panels[index]).set_title(picture.__name__)
    return figure


def corner(config):
    """Two curved, bounded posteriors."""
    rng, samples = np.random.default_rng(config["seed"]), {}
    for name, shift in config["shifts"].items():
        a, b, c, d = rng.normal(size=(4, config["count"]))
        columns = [1 + 0.2 * (a + shift), 3 - 0.9 * a + 0.4 * b, 0.5 * a**2 + 0.5 * c - shift]
        samples[name] = np.column_stack([*columns, np.abs(0.1 * (1 + shift / 2) * d)])
    return plot.corner(
        samples,
        Figure(figsize=(7, 7)),
        names=config["names"],
        bounds={3: (0, None)},
        truths=[*config["truths"], None],
    )


FIGURES = {
    f.__name__: f for f in (smoothing, decision_regions, kernel_sum, cluster_count, gallery, corner)
}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", help="names or .toml paths; by default, all")
    parser.add_argument("--out", type=Path, default=Path("output/figures"), help="a folder")
    parser.add_argument("--dpi", type=int, default=100)
    parser.add_argument("--table", type=Path, help="a labelled CSV file for the decision regions")
    parser.add_argument("--columns", nargs=2, metavar="NAME", help="the table's two features")
    parser.add_argument("--label", default="label", help="the table's class column")
    arguments = parser.parse_args(argv)
    if bool(arguments.table) != bool(arguments.columns):
        parser.error("--table and --columns go together")
    paths = [Path(c) if c.endswith(".toml") else CONFIGS / f"{c}.toml" for c in arguments.configs]
    for path in paths or sorted(CONFIGS.glob("*.toml")):
        try:
            config = tomllib.loads(path.read_text(encoding="utf-8"))
            if config["figure"] not in FIGURES:
                raise ValueError(f"figure must be one of {', '.join(FIGURES)}")
            if arguments.table:
                config |= {key: getattr(arguments, key) for key in ("table", "columns", "label")}
                if config["figure"] == "decision_regions":
                    config.pop("limits", None)
            elif "table" in config:
                config["table"] = Path(os.environ.get("TORCHDENSITY_DATA", ".")) / config["table"]
                if not paths and not config["table"].exists():
                    print(f"Skipped {path.stem}: set TORCHDENSITY_DATA to the folder of its table")
                    continue
            figure = FIGURES[config["figure"]](config)
        except KeyError as error:
            parser.error(f"{path} lacks the setting {error}")
        except (OSError, ValueError, TypeError) as error:
            parser.error(f"{path.name}: {error}")
        arguments.out.mkdir(parents=True, exist_ok=True)
        figure.savefig(target := arguments.out / f"{path.stem}.png", dpi=arguments.dpi)
        print(f"Saved {target}")


if __name__ == "__main__":
    main()
