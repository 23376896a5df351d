"""What is particular to KernelDensity."""

import pickle

import numpy as np
import pytest
import torch
from brute_force import assert_meets_contract
from sklearn.model_selection import GridSearchCV

import torchdensity as td


@pytest.mark.parametrize("kind", ["scalar", "diagonal", "full"])
def test_partial_fit_equals_one_fit(kind):
    data, weights = torch.randn(300, 3).double() + 1e5, torch.rand(300).double()
    weights[:50], weights[100:150] = 1, 0
    streamed = td.KernelDensity("scott", bandwidth_type=kind).partial_fit(data[:50])
    for start in range(50, 300, 50):
        streamed(data[:3])
        streamed.partial_fit(data[start : start + 50], sample_weight=weights[start : start + 50])
    whole = td.KernelDensity("scott", bandwidth_type=kind).fit(data, sample_weight=weights)
    torch.testing.assert_close(streamed.bandwidth_, whole.bandwidth_, atol=0, rtol=1e-12)
    torch.testing.assert_close(streamed(data), whole(data), atol=1e-9, rtol=0)
    assert len(pickle.dumps(streamed)) < 1.05 * len(pickle.dumps(whole))


def test_a_failed_partial_fit_changes_nothing():
    kde = td.KernelDensity("scott").fit([0, 1]).partial_fit([2])
    with pytest.raises(ValueError, match="bandwidth"):
        kde.set_params(bandwidth=-1).partial_fit([9])
    assert kde.set_params(bandwidth=1).partial_fit([3]).data_.flatten().tolist() == [0, 1, 2, 3]


def test_leave_one_out_is_by_index(backend, dtype):
    data, weights = torch.randn(40, 2, dtype=dtype).repeat(2, 1), torch.rand(80, dtype=dtype)
    weights[3] = 1e12
    kde = td.KernelDensity(0.3).fit(data, sample_weight=weights)
    options = {"weights": weights, "exclude": torch.arange(80)}
    assert_meets_contract(kde.loo_log_prob(), data, data, 0.3, **options)
    rows = torch.tensor([[5, -1], [3, 40]])
    torch.testing.assert_close(kde(data[rows], exclude=rows), kde.loo_log_prob()[rows])
    torch.testing.assert_close(kde(data[7], exclude=7), kde.loo_log_prob()[7])


@pytest.mark.parametrize("exclude", [[0, 3], [0], [0.0, 1.0], [True, False]])
def test_bad_exclusions(exclude):
    with pytest.raises((ValueError, TypeError), match="exclude"):
        td.KernelDensity(1).fit([0, 1, 2])([0, 1], exclude=exclude)


def test_a_sorted_copy_never_goes_stale(backend):
    data, query = torch.randn(100, 2), torch.randn(10, 2)
    kde = td.KernelDensity(0.5).fit(data)
    kde(query)
    kde.data_.mul_(2)
    assert_meets_contract(kde(query), query, data * 2, 0.5)
    kde.load_state_dict(td.KernelDensity(0.9, "logistic").fit(data).state_dict())
    assert_meets_contract(kde(query), query, data, 0.9, "logistic")


def test_float64_queries_get_float64_accuracy_from_a_float32_model(backend):
    data, query = torch.randn(50, 2), torch.randn(10, 2, dtype=torch.float64)
    assert_meets_contract(td.KernelDensity(0.1).fit(data)(query), query, data, 0.1)


def test_grid_search_prefers_a_sensible_bandwidth():
    data = np.random.default_rng(0).normal(size=(200, 1))
    search = GridSearchCV(td.KernelDensity("scott"), {"bandwidth": [0.01, 0.4, 5.0]}).fit(data)
    assert search.best_params_ == {"bandwidth": 0.4}
    assert search.score(data) == pytest.approx(search.best_estimator_.score_samples(data).sum())


def test_sample_shapes_and_generators():
    kde = td.KernelDensity("scott").fit(torch.randn(30, 2))
    assert (kde.sample(5).shape, kde.sample((2, 3)).shape, kde.sample(0).shape) == (
        (5, 2),
        (2, 3, 2),
        (0, 2),
    )
    assert td.KernelDensity("scott").fit([0, 1]).sample(4).shape == (4,)
    state = torch.get_rng_state()
    first, again = (kde.sample(9, torch.Generator().manual_seed(1)) for _ in range(2))
    assert torch.equal(first, again) and torch.equal(state, torch.get_rng_state())
    assert not torch.equal(kde.sample(9), kde.sample(9))


def test_loading_a_users_profile_needs_the_profile():
    def profile(r):
        return torch.exp(-(r**4))

    kde = td.KernelDensity(1, profile).fit([0, 1])
    with pytest.raises(ValueError, match="same function"):
        td.KernelDensity("scott").load_state_dict(kde.state_dict())
    fresh = td.KernelDensity("scott", kernel=profile)
    fresh.load_state_dict(kde.state_dict())
    assert fresh(0.3) == kde(0.3)


def test_oversized_input_is_refused_before_it_is_read():
    with pytest.raises(ValueError, match="limit"):
        td.KernelDensity("scott").fit(torch.zeros(1, 1).expand(2**31, 1))
    with pytest.raises(ValueError, match="features"):
        td.KernelDensity("scott").fit(torch.zeros(2, 100_000))


def test_a_large_sample_is_normal_and_follows_its_seed(dtype):
    from scipy import stats

    kde = td.KernelDensity(2.0).fit(torch.ones(1, 2, dtype=dtype))
    draws = kde.sample(150_001, random_state=3)
    assert torch.equal(draws, kde.sample(150_001, random_state=3))
    assert not torch.equal(draws, kde.sample(150_001, random_state=4))
    assert stats.kstest(draws.flatten(), "norm", (1, 2)).pvalue > 1e-3
    squares = ((draws - 1) / 2).square().flatten()
    for lag in (1, 2**15, 2**16):  # Within a row, between paired numbers, and between streams.
        assert stats.pearsonr(squares[lag:], squares[:-lag]).pvalue > 1e-3
