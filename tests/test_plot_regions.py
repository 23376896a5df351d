"""Drawn regions hold the mass on their labels, and default limits show the bulk of the data."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from matplotlib.path import Path
from scipy import integrate, stats

import torchdensity as td
from torchdensity import plot

pytestmark = pytest.mark.usefixtures("no_compiling")
BAD_MATH = r"$\nonsense{$"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def shares_inside(ax, points):
    """Of the points, in each filled region from the innermost out, by the even-odd rule."""
    (regions,) = (c for c in ax.collections if isinstance(c, ContourSet) and c.filled)
    shares = []
    for band in regions.get_paths()[::-1]:
        inside = np.zeros(len(points), bool)
        for ring in np.split(band.vertices, np.flatnonzero(band.codes == Path.MOVETO)[1:]):
            near = ((points >= ring.min(0)) & (points <= ring.max(0))).all(1)
            inside[near] ^= Path(ring).contains_points(points[near])
        shares.append(inside.mean())
    return np.cumsum(shares)


def texts_of(ax):
    return [text.get_text() for text in ax.texts]


@pytest.mark.parametrize("shape", ["tight clusters", "heavy tails", "smooth"])
def test_a_contour_holds_its_mass(ax, rng, shape):
    X, h = {
        "tight clusters": (rng.uniform(0, 1000, (60, 2)), 0.01),
        "heavy tails": (rng.standard_cauchy((80, 2)), 0.1),
        "smooth": (rng.normal(size=(50, 2)), 0.5),
    }[shape]
    plot.contours(td.KernelDensity(h).fit(X), ax, masses=[0.5, 0.9])
    fresh = rng.choice(X, 10_000) + h * rng.normal(size=(10_000, 2))
    np.testing.assert_allclose(shares_inside(ax, fresh), [0.5, 0.9], atol=0.02)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["50%", "90%"]


def test_given_limits_crop_a_region_and_do_not_move_it(ax):
    kde = td.KernelDensity(1.0).fit([[0.0, 0.0]])
    plot.contours(kde, ax, masses=0.5, limits=[(0, 3), (0, 3)], filled=False, data=False)
    (outline,) = ax.collections
    radii = np.hypot(*outline.get_paths()[0].vertices.T)
    np.testing.assert_allclose(radii, np.sqrt(2 * np.log(2)), rtol=0.02)
    assert not outline.filled


@pytest.mark.parametrize("count", [30, 1000])
@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize("model", [td.KernelDensity(0.3), td.MeanShift(1.0)], ids=["kde", "modes"])
def test_a_stray_is_noted_and_sets_no_limit(ax, rng, count, dim, model):
    X = np.vstack([rng.normal(size=(count, dim)), [[1e4] * dim]])
    plot.model(model.fit(X), ax)
    assert -6 < ax.get_xlim()[0] < X.min(0)[0] and X[:-1, 0].max() < ax.get_xlim()[1] < 6
    assert texts_of(ax) == ["1 row outside this view"]


def test_a_curve_follows_peaks_finer_than_its_grid(ax, rng):
    plot.curve(td.KernelDensity(0.01).fit(rng.uniform(0, 1000, 300)), ax)
    x, y = ax.lines[0].get_data()
    assert integrate.trapezoid(y, x) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("dim", [1, 2])
def test_models_share_axes_and_a_legend(ax, dim):
    models = {name: td.KernelDensity(1.0).fit([[x] * dim]) for name, x in [(BAD_MATH, 0), ("b", 9)]}
    plot.model(models, ax).figure.savefig(io.BytesIO(), format="png")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(models)
    assert ax.get_xlim()[0] <= -3 and ax.get_xlim()[1] >= 12
    assert len({line.get_color() for line in ax.lines}) == 2


def test_maps_are_not_stretched(ax):
    plot.model(td.SphericalKernelDensity(0.01, degrees=True).fit([[60.0, 10.0]]), ax)
    assert ax.get_aspect() == pytest.approx(2)
    plot.model(td.KernelDensity(0.5).fit(pd.DataFrame({"lat": [60.0], "Lon": [10.0]})), ax)
    assert ax.get_aspect() == pytest.approx(0.5, rel=0.01)


def test_mean_shift_of_places_is_a_map(ax):
    plot.model(td.MeanShift("300 km", degrees=True).fit([[10.0, 179], [10, -179]]), ax)
    ((longitude, latitude),) = ax.collections[-1].get_offsets()
    assert abs(longitude) == pytest.approx(180, abs=0.01) and latitude == pytest.approx(
        10, abs=0.01
    )


def posterior(rng, count):
    z = rng.normal(size=(count, 2))
    return np.c_[z[:, 0], 5 + 0.99 * z[:, 0] + 0.14 * z[:, 1], rng.exponential(size=count)]


def test_a_corner_plot_of_weighted_bounded_samples(rng):
    # Drawn twice as wide in the first column, and weighted back.
    X = posterior(rng, 60_000)
    X[:, :2] += X[:, :1]
    weights = stats.norm.pdf(X[:, 0]) / stats.norm.pdf(X[:, 0], 0, 2)
    X[:, 1] -= 0.01 * X[:, 0] / 2
    table = pd.DataFrame(X, columns=["a", BAD_MATH, "rate"])
    state = torch.get_rng_state()
    figure = plot.corner(
        table, Figure(dpi=30), weights=weights, bounds={"rate": (0, None)}, truths={"a": 0.25}
    )
    figure.savefig(io.BytesIO(), format="png")
    a, ab, _, a_rate, _, rate = figure.axes
    fresh = posterior(rng, 20_000)
    for ax, columns in ((ab, [0, 1]), (a_rate, [0, 2])):
        np.testing.assert_allclose(shares_inside(ax, fresh[:, columns]), [0.68, 0.95], atol=0.02)
    for ax, law, error in ((a, stats.norm, 0.015), (rate, stats.expon, 0.06)):
        x, y = ax.lines[0].get_data()
        np.testing.assert_allclose(y, law.pdf(x), atol=error)
    middle, width = map(float, texts_of(a)[0].replace("\u2212", "-").split("±"))
    assert middle == pytest.approx(0, abs=0.03) and width == pytest.approx(0.994, abs=0.03)
    assert float(texts_of(rate)[0].removeprefix("< ")) == pytest.approx(-np.log(0.32), abs=0.03)
    assert rate.get_xlim()[0] == 0 and ab.lines[0].get_xdata() == [0.25, 0.25]
    assert ab.get_ylabel() == BAD_MATH and torch.equal(state, torch.get_rng_state())


def test_chains_and_models_are_overlaid_by_column_name(rng):
    chain = pd.DataFrame(rng.normal([0, 10, 0], 1, (500, 3)), columns=list("abc"))
    model = td.KernelDensity(2.0).fit(pd.DataFrame({"c": [0.0], "b": [20.0], "a": [-3.0]}))
    figure = plot.corner({"chain": chain, "model": model}, Figure(), columns=["b", "a"])
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["chain", "model"]
    x, y = figure.axes[0].lines[1].get_data()
    np.testing.assert_allclose(y, stats.norm.pdf(x, 20, 2), atol=0.004)
    assert figure.axes[1].get_xlabel() == "b" and figure.axes[1].get_xlim()[0] < 8


def test_a_corner_plot_survives_strays_constants_and_few_rows(rng):
    X = np.c_[np.append(rng.normal(size=999), 1e4), np.full(1000, 3.0), rng.integers(2, size=1000)]
    figure = plot.corner(X, Figure())
    assert figure.axes[0].get_xlim()[1] < 6 and "1 row far" in figure.texts[0].get_text()
    assert texts_of(figure.axes[2]) == ["3"]
    for few in (X[:1], X[:2], {"a": X[:, 0], "b": X[:, 2]}, X.reshape(4, 250, 3)):
        plot.corner(few, Figure(dpi=20)).savefig(io.BytesIO(), format="png")


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"bounds": [(0, 1), None]}, "outside its bounds"),
        ({"truths": [1]}, "each of the 2 columns"),
        ({"truths": {"z": 1}}, "names 'z'"),
        ({"weights": [1, -1, 1]}, "non-negative"),
        ({"masses": [68]}, "between 0 and 1"),
    ],
)
def test_corner_names_what_is_wrong(options, cause):
    with pytest.raises(ValueError, match=cause):
        plot.corner([[0, 1], [2, 3], [5, 4]], Figure(), **options)


def test_a_conditional_density_is_its_mean_and_its_bands(ax):
    given = td.ConditionalKernelDensity(1.0, 0.5).fit([1.0, 3.0], [4.0, 4.0])
    plot.regression(given, ax, masses=0.9)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), 4)
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose(np.abs(band - 4), 0.5 * stats.norm.ppf(0.95), rtol=1e-4)


def test_a_regression_on_a_category_is_drawn_in_strips(ax):
    X, y = pd.DataFrame({"kind": [BAD_MATH, "b"], "x": [0.0, 1.0]}), pd.Series([2.0, 6], name="y")
    plot.model(td.KernelRegressor([0.01, 1e3]).fit(X, y), ax)
    ax.figure.savefig(io.BytesIO(), format="png")
    assert [label.get_text() for label in ax.get_xticklabels()] == [BAD_MATH, "b"]
    np.testing.assert_allclose(ax.collections[0].get_array()[0, [0, -1]], [2.04, 5.96], atol=1e-3)


@pytest.mark.parametrize("dim", [1, 2])
def test_outliers_are_marked(ax, rng, dim):
    detector = td.OutlierDetector().fit(rng.normal(size=(300, dim)))
    plot.outliers(detector, ax, X=np.array([[0.1] * dim, [8.0] * dim]))
    assert ax.collections[-1].get_offsets()[:, 0].tolist() == [8] and ax.get_xlim()[1] > 8


def test_categories_of_a_density(ax):
    table = pd.DataFrame({"kind": list("abbb"), "x": [0.0, 1, 2, 3]})
    plot.model(td.KernelDensity([0.2]).fit(table[["kind"]]), ax)
    np.testing.assert_allclose(ax.lines[0].get_ydata()[[0, -1]], [0.35, 0.65])
    (panel,) = plot.corner(td.KernelDensity([0.2, 1]).fit(table), Figure()).axes
    assert panel.get_xlabel() == "x"
