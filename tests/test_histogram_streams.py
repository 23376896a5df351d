"""Streamed and merged histograms hold what one pass over all the data would."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stand_in import stand_in

from torchdensity.estimators.histogram import HistogramDensity

pytestmark = pytest.mark.filterwarnings("ignore:some points lie outside")


def assert_holds(model, X, weights=None):
    edges = [e.numpy(force=True) for e in model.edges_]
    expected, _ = np.histogramdd(np.asarray(X), edges, weights=weights)
    np.testing.assert_allclose(model.counts_.numpy(force=True), expected, rtol=1e-12)
    total = len(X) if weights is None else np.sum(weights)
    assert model.n_outside_ == pytest.approx(total - expected.sum(), abs=1e-9)


tenths = st.integers(-40, 40).map(lambda n: n / 10)


@given(
    batches=st.lists(st.lists(st.tuples(tenths, tenths), min_size=1, max_size=30), min_size=2),
    start=st.sampled_from(["fit", "partial_fit"]),
    limits=st.sampled_from([None, (-2, 2), [None, (-1, 3)]]),
)
def test_a_stream_equals_numpy_on_its_final_edges(backend, batches, start, limits):
    model = HistogramDensity(4, limits)
    getattr(model, start)(torch.tensor(batches[0], dtype=torch.float64))
    for batch in batches[1:]:
        model.partial_fit(batch)
    assert_holds(model, np.concatenate(batches))
    assert limits is not None or model.n_outside_ == 0


def test_the_first_batch_fixes_origin_and_width():
    model = HistogramDensity(2).partial_fit([0.0, 2.0]).partial_fit([-1.5, 2.0, 4.0])
    assert model.edges_[0].tolist() == [-2, -1, 0, 1, 2, 3, 4, 5]
    assert model.counts_.tolist() == [1, 0, 1, 0, 2, 0, 1]


def test_counts_stay_exact_past_what_floats_hold():
    model = HistogramDensity(1, (0, 1)).fit(torch.tensor([0.5]))
    for _ in range(60):
        model.merge(model)
    assert model.float().partial_fit([0.5]).counts_.item() == 2**60 + 1


def test_weights_may_start_and_stop_and_earlier_results_stay():
    X, weights = np.random.default_rng(0).normal(size=90), np.ones(90)
    weights[30:60] = np.linspace(0.1, 3, 30)
    model = HistogramDensity(5).partial_fit(X[:30])
    counts, state = model.counts_, model.state_dict()
    model.partial_fit(X[:30])
    assert counts.sum() == state["totals"].sum() == 30
    model.load_state_dict(state)
    model.partial_fit(X[30:60], sample_weight=weights[30:60]).partial_fit(X[60:])
    assert_holds(model, X, weights)


def test_a_stream_that_outgrows_a_dense_grid(backend):
    model = HistogramDensity(2).partial_fit(torch.tensor([[0.0, 0], [2, 2]]))
    assert model([0.5, 0.5]).exp().item() == pytest.approx(0.5)
    for _ in range(200):
        model.partial_fit([[-1e9, 1e12], [0.5, 0.5]])
    low, _, counts = model.occupied_bins()
    assert low.tolist() == [[-1e9, 1e12], [0, 0], [2, 2]] and counts.tolist() == [200, 201, 1]
    assert model([0.5, 0.5]).exp().item() == pytest.approx(201 / 402)
    assert len(model.state_dict()["cells"]) <= 6


def test_a_failed_batch_changes_nothing():
    model = HistogramDensity(2).fit([0.0, 1.0])
    for batch, weights in (([1e300], None), ([[1.0, 2.0]], None), ([5.0], [-1])):
        with pytest.raises(ValueError, match=r"X|sample_weight"):
            model.partial_fit(batch, sample_weight=weights)
    assert model.counts_.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ((10, (0, 1)), (10, (0, 1))),
        ((10, (0, 1)), (7, (0.6, 1.3))),
        ((10, (0, 1)), (3, (-0.8, -0.5))),
        ((10, (0, 1)), (2, (0.3, 0.5))),
        (([0, 1, 3, 7], None), ([1, 3, 7, 8], None)),
        (([0, 0.5, 1, 4], None), (4, (-1, 1))),
    ],
)
def test_aligned_histograms_merge(one, other):
    rng, models, parts = np.random.default_rng(0), [], []
    for bins, limits in (one, other):
        low, high = limits or (bins[0], bins[-1])
        parts.append(rng.uniform(low, high, (200, 2)))
        models.append(HistogramDensity(bins, limits).fit(parts[-1]))
    for first, second in ((0, 1), (1, 0)):
        assert_holds(copy.deepcopy(models[first]).merge(models[second]), np.concatenate(parts))
        assert_holds(models[second], parts[second])


def test_shards_merge_into_an_unfitted_model():
    X, total = torch.randn(300, 2, dtype=torch.float64), HistogramDensity()
    shards = [HistogramDensity(6, (-1, 1)).fit(shard) for shard in X.split(100)]
    for shard in shards:
        total.merge(shard)
    assert_holds(total, X)
    assert_holds(shards[0], X[:100])


def test_streams_that_grew_apart_merge():
    seed = HistogramDensity(3).partial_fit([0.0, 0.7])
    merged = copy.deepcopy(seed).partial_fit([9.0]).merge(seed.partial_fit([-4.0]))
    assert_holds(merged.partial_fit([20.0]), [0, 0.7, 9, 0, 0.7, -4, 20])


def test_sparse_histograms_merge():
    X = torch.rand(60, 20).repeat(2, 1)
    whole, one, other = (HistogramDensity(10, (0, 1)).fit(part) for part in (X, X[:70], X[70:]))
    torch.testing.assert_close(one.merge(other).occupied_bins(), whole.occupied_bins())


def test_a_refused_merge_names_the_cause_and_changes_nothing():
    table = pd.DataFrame({"a": [0.2, 0.7]})
    model = HistogramDensity(2, (0, 1)).fit(table)
    refused = {
        "line up": HistogramDensity(3, (0, 1)).fit([0.5]),
        "axis 0": HistogramDensity([0, 0.4, 1]).fit([0.5]),
        "2 features": HistogramDensity(2, (0, 1)).fit([[0.5, 0.5]]),
        "columns": HistogramDensity(2, (0, 1)).fit(table.rename(columns={"a": "b"})),
        "outside": HistogramDensity(1, (0, 0.5)).fit([0.2, 0.7]),
        "not fitted": HistogramDensity(),
        "must be a HistogramDensity": table,
    }
    for cause, other in refused.items():
        with pytest.raises((ValueError, TypeError), match=cause):
            model.merge(other)
    assert model.counts_.tolist() == [1, 1]


@pytest.mark.parametrize("kind", ["xpu", "mps"])
@pytest.mark.parametrize("settings", [(10, (0, 1)), (10, None), ([0, 0.1, 0.7, 1], None)])
def test_a_batch_on_a_device_takes_few_launches_and_one_wait(kind, settings):
    X = torch.cat([torch.rand(200, 3), torch.arange(11.0)[:, None].expand(11, 3) / 10])
    expected = HistogramDensity(*settings).fit(X).partial_fit(X).counts_
    with stand_in(kind) as mode:
        model = HistogramDensity(*settings).fit(batch := X.to(mode.device))
        with mode.counting() as costs:
            model.partial_fit(batch)
        assert torch.equal(model.counts_.cpu(), expected) and model.n_outside_ == 0
    assert len(costs.launches) <= 15 and len(costs.stalls) <= 1, costs
