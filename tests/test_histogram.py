"""HistogramDensity against NumPy and closed forms."""

import math
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import torchdensity as td
from torchdensity.binning.rules import RULES
from torchdensity.estimators.histogram import HistogramDensity, OutsideRangeWarning

pytestmark = pytest.mark.filterwarnings("ignore:some points lie outside")


def array(tensor):
    return tensor.numpy(force=True)


def on_and_around(edges, dtype, rng, count=600):
    """Each edge, its neighbours in ``dtype``, and values in between."""
    on = edges.astype(dtype)
    near = [on, np.nextafter(on, dtype(np.inf)), np.nextafter(on, dtype(-np.inf))]
    between = rng.uniform(edges[0], edges[-1], 20).astype(dtype)
    return rng.choice(np.concatenate([*near, between]), count)


@pytest.mark.parametrize("kind", [np.float32, np.float64])
@given(
    axes=st.lists(
        st.tuples(st.floats(-1e6, 1e6), st.floats(1e-3, 1e3), st.integers(1, 30), st.booleans()),
        min_size=1,
        max_size=2,
    ),
    weighted=st.booleans(),
)
def test_counts_and_densities_equal_numpy_on_and_around_edges(backend, kind, axes, weighted):
    rng, bins, limits, columns = np.random.default_rng(0), [], [], []
    for low, span, count, unequal in axes:
        edges = np.linspace(low, low + span, count + 1)
        edges = low + span * np.linspace(0, 1, count + 1) ** 2 if unequal else edges
        bins.append(edges if unequal else count)
        limits.append(None if unequal else (low, low + span))
        columns.append(on_and_around(edges, kind, rng))
    X, weights = np.stack(columns, 1), rng.random(600) if weighted else None
    expected, edges = np.histogramdd(X, bins, limits, weights=weights)
    model = HistogramDensity(bins, limits).fit(torch.tensor(X), sample_weight=weights)
    np.testing.assert_allclose(array(model.counts_), expected, rtol=1e-13)
    for ours, theirs in zip(model.edges_, edges, strict=True):
        np.testing.assert_array_equal(array(ours), theirs)
    total = weights.sum() if weighted else 600
    assert model.n_outside_ == pytest.approx(total - expected.sum(), abs=1e-9)
    if expected.any():
        density = np.histogramdd(X, bins, limits, weights=weights, density=True)[0]
        centres = np.stack(np.meshgrid(*[(e[1:] + e[:-1]) / 2 for e in edges], indexing="ij"), -1)
        np.testing.assert_allclose(np.exp(model.score_samples(centres)), density, rtol=1e-10)


def test_five_dimensions_with_unequal_numbers_of_bins(backend):
    X = torch.randn(3000, 5, dtype=torch.float64)
    expected, _ = np.histogramdd(array(X), [2, 3, 4, 1, 5])
    np.testing.assert_array_equal(array(HistogramDensity([2, 3, 4, 1, 5]).fit(X).counts_), expected)


def test_a_float32_range_spaces_edges_as_numpy_does():
    X = np.random.default_rng(0).integers(0, 71, 500).astype(np.float32) / 10
    limits = [(X.min(), X.max())]
    expected, _ = np.histogramdd(X, 70, limits)
    np.testing.assert_array_equal(HistogramDensity(70, limits).fit(X).counts_, expected)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.filterwarnings("ignore:The number of bins estimated")
def test_rules_equal_numpy(rule):
    rng = np.random.default_rng(1)
    for X in [rng.normal(size=500), rng.lognormal(size=77), np.full(5, 3.0), np.array([1.0, 2.5])]:
        for limits in (None, (0.5, 4)):
            if rule == "auto" and np.lib.NumpyVersion(np.__version__) < "2.3.0":
                pytest.skip("NumPy changed this rule in 2.3")
            (edges,) = HistogramDensity(rule, limits).fit(X).edges_
            np.testing.assert_array_equal(edges, np.histogram_bin_edges(X, rule, limits))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("values", "limits"),
    [
        (np.arange(30), None),
        (np.arange(31.0), None),
        (np.arange(30), (-0.5, 29.5)),
        (np.arange(30), (0, 30)),
        (np.arange(-20, 40, dtype="f4") / 10, None),
        (1000 + 5 * np.arange(48), None),
    ],
)
def test_evenly_spread_rounded_values_give_a_flat_histogram(rule, values, limits):
    X, step = np.tile(values, 100), float(values[-1] - values[0]) / (len(values) - 1)
    for model in (
        HistogramDensity(rule, limits).fit(X),
        HistogramDensity(rule, limits).partial_fit(X),
    ):
        np.testing.assert_allclose(model(values).exp(), 1 / (len(values) * step), rtol=1e-5)


@given(
    possible=st.integers(3, 400), step=st.sampled_from([1, 0.1, 0.25, 7]), seed=st.integers(0, 9)
)
def test_no_edge_falls_on_a_rounded_value(possible, step, seed):
    X = np.random.default_rng(seed).integers(0, possible, 3000) * step
    model = HistogramDensity().fit(X)
    steps = model.edges_[0].numpy() / step + 0.5
    np.testing.assert_allclose(steps, steps.round(), atol=1e-6)
    assert model.counts_.sum() == 3000 and model.counts_[0] > 0 and model.counts_[-1] > 0


def test_values_apart_only_by_rounding_share_a_bin():
    assert HistogramDensity().fit([0.3, 0.1 + 0.2]).counts_.tolist() == [2]


def test_each_axis_has_its_own_rule_count_or_edges():
    X = np.random.default_rng(0).normal(size=(400, 3))
    model = HistogramDensity(["fd", 4, [-9, 0, 1, 9]], [None, (-8, 8), None]).fit(X)
    edges = [np.histogram_bin_edges(X[:, 0], "fd"), [-8, -4, 0, 4, 8], [-9, 0, 1, 9]]
    np.testing.assert_array_equal(model.counts_, np.histogramdd(X, edges)[0])
    assert HistogramDensity([-9, 0, 1, 9]).fit(X).n_bins_ == (3, 3, 3)


def test_scores_outside_in_empty_bins_and_for_nan(backend):
    for model in (HistogramDensity([0, 1, 2, 3]), HistogramDensity(3, (0, 3))):
        model.fit(torch.tensor([0.5, 0.5, 0.5, 3]))
        scores = model(torch.tensor([0, 1.5, 3, -1e-30, 1e30, math.inf, -math.inf, math.nan]))
        expected = torch.tensor([0.75, 0, 0.25, 0, 0, 0, 0, math.nan]).log()
        torch.testing.assert_close(scores, expected, equal_nan=True)


def test_points_outside_are_reported_and_the_rest_integrates_to_one():
    with pytest.warns(OutsideRangeWarning, match="n_outside_") as caught:
        model = HistogramDensity(2, (0, 1)).fit([0.1, 0.7, 5, -1])
        model.partial_fit([9.0])
    assert model.n_outside_ == 3 and {warning.filename for warning in caught} == {__file__}
    np.testing.assert_allclose(model.score_samples([0.1, 0.7]), 0, atol=1e-15)
    with warnings.catch_warnings(action="error"), pytest.raises(OutsideRangeWarning):
        model.partial_fit([0.1, 9.0])
    assert model.counts_.tolist() == [1, 1] and model.n_outside_ == 3


def test_nothing_inside():
    for bins in (2, 2**40):
        model = HistogramDensity(bins, (0, 1)).fit([5.0])
        assert model.score_samples([0.5]) == -math.inf
        with pytest.raises(ValueError, match="nothing to sample"):
            model.sample()


def test_zero_weight_rows_have_no_say():
    model = HistogramDensity(2).fit([0.0, 1, 50], sample_weight=[1, 3, 0])
    assert model.edges_[0].tolist() == [0, 0.5, 1] and model.n_outside_ == 0
    model.partial_fit([-70.0], sample_weight=[0])
    assert model.counts_.tolist() == [1, 3]


def test_samples_follow_the_density(backend):
    edges = [0.0, 1, 3, 4, 8]
    model = HistogramDensity(edges).fit(torch.tensor([0.5, 2, 6]), sample_weight=[1, 5, 2])
    truth = stats.rv_histogram(([1, 5, 0, 2], edges), density=False)
    assert stats.kstest(array(model.sample(20_000)), truth.cdf).pvalue > 1e-3
    assert model.sample((2, 3)).shape == (2, 3) and model.sample(0).shape == (0,)


def test_samples_stay_in_their_bins_and_repeat_by_generator():
    X = 1e6 + torch.randn(30, 2)
    model = HistogramDensity(25).fit(X)
    first, second = (model.sample(5000, torch.Generator().manual_seed(1)) for _ in range(2))
    assert first.dtype == torch.float32 and torch.equal(first, second)
    assert model(first).isfinite().all()


@pytest.mark.parametrize("rule", ["auto", "fd"])
@pytest.mark.parametrize("stray", [1e12, 1e300])
def test_a_stray_value_takes_little_memory(backend, rule, stray):
    X = torch.cat([torch.rand(100).double(), torch.tensor([stray], dtype=torch.float64)])
    model = HistogramDensity(rule).fit(X)
    low, high, counts = model.occupied_bins()
    assert counts.sum() == model.counts_.sum() == 101 and model(X).isfinite().all()
    mass = model((low + high)[:, 0] / 2).exp() @ (high - low)[:, 0]
    assert mass.item() == pytest.approx(1)
    assert sum(t.nbytes for t in model.state_dict().values()) < 2000


@pytest.mark.parametrize("dim", [12, 40])
def test_many_dimensions_store_only_occupied_cells(backend, dim):
    corners = torch.randint(10, (40, dim))
    corners[20:, : dim - 1] = corners[0, : dim - 1]
    bins = corners[torch.randint(40, (500,))]
    model = HistogramDensity(10, (0, 20)).fit(2 * bins + 1.0)
    queries = torch.cat([corners, corners.flip(1), corners.roll(1, 0).clamp(max=8), corners + 1])
    matches = (queries[:, None] == bins).all(-1).sum(1).double()
    expected = (matches / 500).log() - dim * math.log(2)
    restored = HistogramDensity()
    restored.load_state_dict(model.state_dict())
    for each in (model, restored):
        torch.testing.assert_close(each(2 * queries.double() + 0.5), expected)
    assert len(model.occupied_bins()[2]) == len(bins.unique(dim=0))
    assert model(model.sample(100)).isfinite().all()


def test_what_is_too_large_to_list_says_so():
    with pytest.raises(ValueError, match="occupied_bins"):
        _ = HistogramDensity(10).fit(torch.rand(5, 40)).counts_
    with pytest.raises(ValueError, match="occupied_bins"):
        _ = HistogramDensity(2**40).fit([0.0, 1.0]).edges_


def test_casting_rounds_neither_edges_nor_weights():
    X = torch.tensor([0.1, 0.3], dtype=torch.float64)
    model = HistogramDensity(2).fit(X, sample_weight=[1e9 + 1, 1]).half()
    assert model.counts_.tolist() == [1e9 + 1, 1] and model.edges_[0][0] == 0.1
    assert model(torch.tensor([0.15])).dtype == torch.float32


def test_scores_under_vmap(backend):
    X = torch.randn(50, 2)
    model = HistogramDensity([3, [-9, 0, 9]]).fit(X)
    torch.testing.assert_close(torch.vmap(model)(X), model(X))


def test_large_inputs_take_the_compiled_loop():
    pytest.importorskip("numba")
    X = torch.randn(4_000_001, 2)
    with td.record_passes() as passes:
        model = HistogramDensity(20).fit(X)
    assert [each.backend for each in passes] == ["numba", "numba"]
    np.testing.assert_array_equal(model.counts_, np.histogramdd(X.double().numpy(), 20)[0])


@pytest.mark.parametrize(
    ("bins", "limits", "cause"),
    [
        (0, None, "from 1 to"),
        (10**30, None, "from 1 to"),
        (2.5, None, "whole number"),
        (True, None, "whole number"),
        (None, None, "whole number"),
        ("best", None, "unknown rule"),
        ([0, 2, 1], None, "increasing"),
        ([0, 1, math.inf], None, "finite"),
        ([[0], [0, 1]], None, "edges"),
        (["fd"] * 3, None, "3 entries"),
        (3, (1, 0), "low before high"),
        (3, (0, math.nan), "finite"),
        (3, (0, None), "low, high"),
        (3, 5, "low, high"),
        (3, [(0, 1)], "1 entries"),
        ([0, 1, 2], (0, 2), "both edges and a range"),
        (1000, (1e15, 1e15 + 1), "fewer bins"),
    ],
)
def test_bad_arguments_name_the_cause(bins, limits, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        HistogramDensity(bins, limits).fit(torch.rand(9, 2))


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, math.nan], [1e308, 1e308]])
def test_bad_weights(weights):
    with pytest.raises(ValueError, match="sample_weight"):
        HistogramDensity().fit([0.0, 1.0], sample_weight=weights)


def test_a_damaged_state_is_refused():
    model = HistogramDensity(2).fit([0.0, 1.0])
    for totals in (torch.ones(3), torch.tensor([1, -1])):
        with pytest.raises(ValueError, match="saved counts"):
            model.load_state_dict(model.state_dict() | {"totals": totals})
    assert model.counts_.tolist() == [1, 1]


def test_bad_values_name_the_first_row(backend):
    for bad in (math.nan, math.inf, -math.inf):
        X = torch.rand(50, 2)
        X[7, 1] = X[9, 0] = bad
        for model in (
            HistogramDensity(),
            HistogramDensity(2, (0, 1)),
            HistogramDensity([0, 0.1, 1]),
        ):
            for weights in (None, torch.ones(50), torch.arange(50) % 7):
                with pytest.raises(ValueError, match="row 7"):
                    model.fit(X, sample_weight=weights)
            with pytest.raises(ValueError, match="row 7"):
                model.fit(X[:5]).partial_fit(X)
            assert model.counts_.sum() == 5
