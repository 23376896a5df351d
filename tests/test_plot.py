"""Pictures hold the right numbers, keep names as plain text, and leave global state alone."""

import io
import math
import re

import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch
from examples import textbook_figures
from scipy import integrate, stats

import torchdensity as td
from torchdensity import plot
from torchdensity.estimators.histogram import HistogramDensity
from torchdensity.plot.view import View

pytestmark = pytest.mark.usefixtures("no_compiling")
BAD_MATH = r"$\nonsense{$"


@pytest.fixture
def coarse(monkeypatch):
    """A small grid, for tests that do not measure the picture."""
    grid = View.grid
    monkeypatch.setattr(View, "grid", lambda view, steps: grid(view, 20))


def render(ax):
    ax.figure.savefig(io.BytesIO(), format="png")


def blobs(dim=2, count=60):
    labels = np.arange(count) % 2
    return np.random.default_rng(0).normal(size=(count, dim)) + 8 * labels[:, None], labels


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_a_curve_is_the_density_over_a_rug(ax):
    assert plot.curve(td.KernelDensity(0.5).fit([0.0, 3.0]), ax, color="red") is ax
    x, y = ax.lines[0].get_data()
    np.testing.assert_allclose(y, stats.norm.pdf(x[:, None], [0, 3], 0.5).mean(1), rtol=1e-8)
    assert integrate.trapezoid(y, x) > 0.99 and ax.get_ylim()[0] == 0
    assert [segment[0, 0] for segment in ax.collections[0].get_segments()] == [0, 3]


def test_a_curve_finds_narrow_peaks_and_keeps_earlier_curves_in_sight(ax):
    plot.curve(td.KernelDensity(1.0).fit([0.0, 5e5, 5e5, 1e6 + 77]), ax)
    assert ax.lines[0].get_ydata().max() == pytest.approx(stats.norm.pdf(0) / 2)
    plot.curve(td.KernelDensity(0.1).fit([0.0]), ax)
    assert ax.get_xlim()[1] > 1e6 and ax.get_ylim()[1] > stats.norm.pdf(0) / 0.1


def test_histogram_outlines_have_unit_area(ax):
    X = np.append(np.linspace(0, 1, 100), 1e9)
    plot.curve(HistogramDensity("fd").fit(X), ax)
    plot.curve(td.KernelDensity(1.0).fit(X[:-1], sample_weight=X[:-1]), ax, data="histogram")
    for x, y in (ax.lines[0].get_data(), ax.patches[0].get_xy().T):
        assert integrate.trapezoid(y, x) == pytest.approx(1)


def test_contours_of_a_normal_are_the_known_circles(ax):
    plot.contours(td.KernelDensity(1.0).fit([[0.0, 0.0]]), ax, masses=[0.9, 0.5])
    for path, mass in zip(ax.collections[1].get_paths(), (0.9, 0.5), strict=True):
        radius = math.sqrt(-2 * math.log(1 - mass))
        np.testing.assert_allclose(np.hypot(*path.vertices.T), radius, rtol=0.03)
    assert legend_of(ax) == ["50%", "90%"]


def test_contours_of_a_flat_density(ax):
    plot.contours(td.KernelDensity(1.0, "tophat").fit([[0.0, 0.0]]), ax)
    np.testing.assert_allclose(np.hypot(*ax.collections[1].get_paths()[0].vertices.T), 1, atol=0.05)
    assert legend_of(ax) in (["99%"], ["100%"])


@pytest.mark.parametrize("bins", [(2, 4), (2**20, 2**20)])
def test_cells_show_the_density_of_occupied_bins(ax, bins):
    plot.cells(HistogramDensity(bins, (0, 1)).fit([[0.1, 0.1], [0.9, 0.6], [0.9, 0.6]]), ax)
    heights = np.ma.compressed(ax.collections[0].get_array())
    np.testing.assert_allclose(heights, np.array([1, 2]) / 3 * math.prod(bins))


def test_a_scatter_puts_the_densest_on_top(ax):
    kde = td.KernelDensity(1.0).fit(pd.DataFrame({"a": [0.0], "b": [0.0]}))
    plot.scatter(kde, ax, X=pd.DataFrame({"b": [0.0, 9.0, 1.0], "a": [0.0, 0.0, 0.0]}))
    dots = ax.collections[0]
    assert dots.get_offsets().tolist() == [[0, 9], [0, 1], [0, 0]] and ax.get_ylim()[1] > 9
    np.testing.assert_allclose(dots.get_array(), np.array([-40.5, -0.5, 0]) - math.log(2 * math.pi))


def test_the_learning_curve_ends_at_the_optimum(ax):
    kde = td.KernelDensity("loo").fit([0.0, 2.0])
    objective = plot.learning_curve(kde, ax).lines[0].get_ydata()
    assert objective[-1] == pytest.approx(stats.norm.logpdf(2, 0, 2), abs=1e-4)
    assert plot.learning_curve(kde, ax, show="bandwidth").lines[1].get_ydata()[-1] == pytest.approx(
        2, rel=0.01
    )


def test_mean_shift_paths_end_on_the_modes(ax):
    X = np.array([[-0.5, 0], [0.5, 0], [9, 4.5], [9, 5.5]])
    plot.mean_shift(td.MeanShift(1.0).fit(X), ax)
    _, paths, modes = ax.collections
    np.testing.assert_allclose([path[0] for path in paths.get_segments()], X)
    ends = [path[-1] for path in paths.get_segments()]
    np.testing.assert_allclose(ends, [[0, 0], [0, 0], [9, 5], [9, 5]], atol=0.01)
    np.testing.assert_allclose(np.sort(modes.get_offsets(), 0), [[0, 0], [9, 5]], atol=0.01)


def test_decision_regions_split_at_the_bisector(ax):
    plot.decision_regions(td.KNeighborsClassifier(1).fit([[0, 0], [2, 1]], [7, 3]), ax)
    mesh = ax.collections[0]
    corners = np.asarray(mesh.get_coordinates())
    side = (corners[1:, 1:] + corners[:-1, :-1]) / 2 @ [2, 1] - 2.5
    clear = np.abs(side) > 0.02
    np.testing.assert_array_equal(mesh.get_array()[clear], side[clear] < 0)
    assert legend_of(ax) == ["3", "7"]


def test_names_stay_plain_text(ax, coarse):
    X, y = blobs()
    table = pd.DataFrame(X, columns=[BAD_MATH, "_" + BAD_MATH])
    plot.model(td.KNeighborsClassifier().fit(table, np.array([BAD_MATH, "_hidden"])[y]), ax)
    render(ax)
    assert legend_of(ax) == [BAD_MATH, "_hidden"] and ax.get_xlabel() == BAD_MATH
    ax.clear()
    render(plot.learning_curve(td.KernelDensity("loo").fit(table), ax, show="bandwidth"))
    assert legend_of(ax) == list(table.columns)


@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize(
    "name",
    [
        "KernelDensity",
        "HistogramDensity",
        "KNeighborsDensity",
        "KNeighborsClassifier",
        "KernelDensityClassifier",
        "MeanShift",
    ],
)
def test_every_model_has_a_picture_that_changes_no_global_state(ax, coarse, name, dim):
    X, y = blobs(dim)
    estimator = (HistogramDensity if name == "HistogramDensity" else getattr(td, name))().fit(X, y)
    settings, state = matplotlib.rcParams.copy(), torch.get_rng_state()
    assert plot.model(estimator, ax) is ax and ax.has_data()
    render(ax)
    assert ax.get_xlim()[0] < X[:, 0].min() and ax.get_xlim()[1] > X[:, 0].max()
    assert dict.items(settings) == dict.items(matplotlib.rcParams)
    assert torch.equal(state, torch.get_rng_state())


def test_bounds_and_periods_set_the_limits(ax, coarse):
    kde = td.KernelDensity([1.0, 20.0], bounds=[(0, None), None], period=[None, 360])
    plot.model(kde.fit([[0.1, 359], [2, 10]]), ax)
    assert ax.get_xlim() == (0, 5) and np.ptp(ax.get_ylim()) == 360


@pytest.mark.parametrize("degrees", [True, False])
def test_a_cluster_on_the_date_line_is_drawn_whole(ax, degrees):
    latitude, longitude = np.radians(places := np.array([[-20, -21], [179, -179]]))
    flat = np.cos(latitude) * [np.cos(longitude), np.sin(longitude)]
    X = places.T if degrees else np.vstack([flat, np.sin(latitude)]).T
    plot.model(td.SphericalKernelDensity(0.03, degrees=degrees).fit(X), ax)
    assert np.ptp(ax.get_xlim()) < 20
    x, y = ax.collections[1].get_paths()[-1].vertices.T
    assert abs(x.mean()) == pytest.approx(180, abs=0.5) and y.mean() == pytest.approx(
        -20.5, abs=0.5
    )


def test_with_no_axes_a_figure_is_made():
    from matplotlib import pyplot

    ax = plot.model(td.KernelDensity(1.0).fit([0.0]))
    assert ax.figure is pyplot.gcf() and len(ax.lines) == 1
    pyplot.close(ax.figure)


def test_misuse_names_the_cause(ax):
    line, plane = (td.KernelDensity().fit(blobs(dim)[0]) for dim in (1, 2))
    calls = {
        "has 3": lambda: plot.model(td.KernelDensity().fit(blobs(3)[0]), ax),
        "not fitted": lambda: plot.model(td.KernelDensity(), ax),
        "torchdensity model": lambda: plot.model([1, 2], ax),
        "has 2": lambda: plot.curve(plane, ax),
        "a classifier": lambda: plot.decision_regions(plane, ax),
        "a MeanShift": lambda: plot.mean_shift(plane, ax),
        "loo": lambda: plot.learning_curve(line, ax),
        "masses": lambda: plot.contours(plane, ax, masses=[50]),
        "limits": lambda: plot.curve(line, ax, limits=(1, 0)),
        "data must": lambda: plot.curve(line, ax, data="dots"),
        "keeps no data": lambda: plot.scatter(HistogramDensity().fit(blobs()[0]), ax),
        "3 features": lambda: plot.scatter(plane, ax, X=blobs(3)[0]),
    }
    for cause, call in calls.items():
        with pytest.raises(ValueError, match=cause):
            call()
    assert not ax.has_data()


def test_the_script_draws_every_config_that_needs_no_table(tmp_path, monkeypatch, coarse):
    for path in textbook_figures.CONFIGS.glob("*.toml"):
        smaller = re.sub(r"count = \d+", "count = 40", path.read_text(encoding="utf-8"))
        (tmp_path / path.name).write_text(re.sub(r"steps = \d+", "steps = 3", smaller), "utf-8")
    monkeypatch.setattr(textbook_figures, "CONFIGS", tmp_path)
    monkeypatch.setenv("TORCHDENSITY_DATA", str(tmp_path))
    textbook_figures.main(["--out", str(tmp_path), "--dpi", "30"])
    expected = {path.stem for path in textbook_figures.CONFIGS.glob("*.toml")} - {"oil_flow"}
    assert {path.stem for path in tmp_path.glob("*.png")} == expected


def test_the_script_takes_any_labelled_table(tmp_path, capsys, coarse):
    X, y = blobs()
    table = tmp_path / "table.csv"
    pd.DataFrame({BAD_MATH: X[:, 0], "b": X[:, 1], "kind": y}).to_csv(table)
    arguments = ["oil_flow", "--out", str(tmp_path), "--dpi", "30", "--table", str(table)]
    textbook_figures.main([*arguments, "--columns", BAD_MATH, "b", "--label", "kind"])
    assert (tmp_path / "oil_flow.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit):
        textbook_figures.main([*arguments, "--columns", "absent", "b"])
    assert "lacks the columns ['absent', 'label']" in capsys.readouterr().err


def test_marks_and_limits_follow_the_weights():
    X = torch.rand(3000, 2) * 10
    kde = td.KernelDensity().fit(X, sample_weight=(-2 * (X - 2).square().sum(1)).exp())
    ax = plot.contours(kde)
    assert ax.get_xlim()[1] < 6 and ax.collections[-1].get_offsets().max() < 5
