"""The default estimate on flawed data, and what its choice must not depend on."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchdensity as td
from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._selection import auto
from torchdensity._selection.request import Request

pytestmark = pytest.mark.filterwarnings("ignore::torchdensity.DegenerateDataWarning")


def lumpy(count, dim, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, dim))
    x[::2] = 0.4 * x[::2] + 2.5
    return np.c_[np.exp(x[:, :1] / 2), x[:, 1:]]


def fit(x, **columns):
    return td.KernelDensity().fit(x, **columns)


def mean_score(kde, x):
    return kde.score(x) / len(x)


@pytest.mark.parametrize("copies", [1, 3, 40])
def test_a_sentinel_moves_nothing(copies):
    kde = fit(np.r_[np.random.default_rng(0).normal(size=1000), [9999] * copies])
    assert np.exp(kde.score_samples([0.0])) == pytest.approx(0.40, abs=0.04)
    assert float(kde.cdf(5000.0)) == pytest.approx(1000 / (1000 + copies), abs=1e-3)


@pytest.mark.parametrize("dim", [1, 3])
@pytest.mark.parametrize("jitter", [0, 1e-6])
def test_copies_do_not_collapse_it(dim, jitter):
    x, fresh = lumpy(400, dim), lumpy(2000, dim, 1)
    copied = np.repeat(x, 3, 0) + jitter * np.random.default_rng(0).normal(size=(1200, dim))
    kde = fit(copied)
    assert ("near copies" if jitter else "repeats") in kde.guards_
    assert mean_score(kde, fresh) > mean_score(fit(x), fresh) - 0.05 * dim
    assert np.mean(kde.p_value(fresh) < 0.05) < 0.1


@pytest.mark.parametrize(("dim", "step"), [(1, 0.1), (1, 1), (3, 0.3), (3, 2)])
def test_rounding_costs_little(dim, step):
    rounded = (lumpy(2000, dim) / step).round() * step
    jittered = rounded + step * np.random.default_rng(1).uniform(-0.5, 0.5, rounded.shape)
    kde = fit(rounded[:800])
    assert "rounding" in kde.guards_
    assert (
        mean_score(kde, jittered[800:])
        > mean_score(fit(jittered[:800]), jittered[800:]) - 0.1 * dim
    )


def test_an_uneven_lattice_leaves_no_gaps():
    kde = fit(np.log(np.random.default_rng(0).poisson(8, 3000) + 1))
    assert np.abs(np.diff(kde.score_samples(np.log([5, 5.5, 6, 6.5, 7])))).max() < 1


@pytest.mark.parametrize("dim", [1, 2])
def test_an_atom_keeps_its_mass_and_leaves_the_rest_smooth(dim):
    x = np.random.default_rng(0).normal(size=(3000, dim))
    x[:, 0] = x[:, 0].clip(0)
    kde, rest = fit(x[:1000]), x[1000:][x[1000:, 0] > 0.2]
    assert "atoms" in kde.guards_
    assert float(kde.marginal(0).cdf(0.1)) == pytest.approx(np.mean(x[:1000, 0] < 0.1), abs=0.02)
    truth = -(rest**2).sum(1).mean() / 2 - dim * np.log(2 * np.pi) / 2
    assert mean_score(kde, rest) == pytest.approx(truth, abs=0.1)


@pytest.mark.parametrize("rule", ["auto", "scott", "loo"])
@pytest.mark.parametrize("value", [0, 0.3])
def test_a_column_that_never_varied(rule, value):
    u = np.random.default_rng(0).normal(size=300)
    kde = td.KernelDensity(rule).fit(np.c_[1e5 * u, (u + value) - u])
    assert kde.degenerate_axes_ == [1]
    usual, other = kde.p_value([[0, value], [0, 1]])
    assert usual > 0.3 and other == pytest.approx(1 / 301)


@pytest.mark.parametrize("shape", [(2, 1), (2, 5), (7, 3), (9, 2), (20, 30), (12, 70)])
def test_few_rows_give_a_usable_model(shape):
    x = np.random.default_rng(0).normal(size=(shape[0] + 20, shape[1]))
    assert np.median(fit(x[:-20]).score_samples(x[-20:])) > -40 * shape[1]


def test_equal_rows_are_refused():
    with pytest.raises(ValueError, match="equal"):
        fit(np.ones((30, 2)))


def test_dependent_columns(dtype):
    a, b, noise = np.random.default_rng(0).normal(size=(3, 2000))
    kde = fit(torch.tensor(np.c_[a, b, a + b + 1e-3 * noise], dtype=dtype))
    assert float(kde.score_samples([[0, 0, 0]])[0]) == pytest.approx(4.15, abs=0.2)
    assert fit(torch.tensor(np.c_[a, b, a + b], dtype=dtype)).score_samples([[1, 1, 2]]) > 4


@settings(max_examples=4)
@given(st.integers(0, 99), st.lists(st.integers(-40, 40), min_size=2, max_size=2))
def test_order_and_units_do_not_matter(seed, powers):
    x, units = lumpy(200, 2, seed) * [1, 100], 2.0 ** np.array(powers) * [2.0**-100, 1]
    moved = fit(np.random.default_rng(seed).permutation(x) * units)
    expected = fit(x).score_samples(x) - np.log(units).sum()
    np.testing.assert_allclose(moved.score_samples(x * units), expected, atol=1e-3)


@pytest.mark.parametrize("rule", ["auto", "scott", "sheather-jones", "lscv", "loo"])
def test_counts_equal_repeating(rule):
    x = np.random.default_rng(0).normal(size=5000).round(1) + 0.0
    values, counts = np.unique(x, return_counts=True)
    table, raw = td.KernelDensity(rule).fit(values, counts=counts), td.KernelDensity(rule).fit(x)
    np.testing.assert_allclose(table.score_samples(values), raw.score_samples(values), atol=1e-3)


def test_weights_tilt_the_estimate():
    x = np.random.default_rng(0).normal(size=4000) * 2
    kde = fit(x, sample_weight=1e-200 * np.exp(x**2 / 8 - (x - 1) ** 2 / 2))
    np.testing.assert_allclose(
        np.exp(kde.score_samples([0, 1, 2])), [0.242, 0.399, 0.242], atol=0.02
    )


@pytest.mark.parametrize("rule", ["auto", "loo"])
def test_groups_are_held_out_together(rule):
    random = np.random.default_rng(0)
    groups = np.arange(1500) // 15
    x = random.normal(size=(100, 3))[groups] + 0.05 * random.normal(size=(1500, 3))
    kde, fresh = td.KernelDensity(rule).fit(x, groups=groups), random.normal(size=(2000, 3))
    assert mean_score(kde, fresh) > -4.7
    assert np.mean(kde.p_value(fresh) < 0.05) < 0.12
    with pytest.raises(ValueError, match="two groups"):
        td.KernelDensity(rule).fit(x, groups=0 * groups)


def choose(x, kind=None, **settings):
    request = Request("auto", kind, GAUSSIAN, torch.as_tensor(x), **settings)
    return auto.choose(request), request


@pytest.mark.parametrize(
    ("kind", "rank"), [("scalar", 0), ("diagonal", 1), ("full", 2), ("local", 2)]
)
def test_given_settings_are_obeyed(kind, rank):
    adaptive = kind in ("diagonal", "local")
    parts = auto.build(*choose(lumpy(300, 2), kind, adaptive=adaptive, warp=False))
    assert parts.warp is None and parts.bandwidth.ndim == rank
    assert (parts.local is not None, parts.scales is not None) == (
        kind == "local",
        kind == "diagonal",
    )


def test_a_saved_choice_builds_the_same_kernels():
    choice, request = choose(lumpy(300, 3).round(1), warp=True)
    facts, tensors = choice.to_state()
    again = auto.Choice.from_state(json.loads(json.dumps(facts)), tensors)
    assert torch.equal(auto.build(again, request).centres, auto.build(choice, request).centres)
    assert auto.summary(again) == auto.summary(choice)


def test_progress_is_shown_and_the_global_generator_untouched(capsys):
    state = torch.get_rng_state()
    td.KernelDensity(bounds=(0, None), progress=True).fit(lumpy(100, 1))
    assert "bandwidth" in capsys.readouterr().err
    assert torch.equal(torch.get_rng_state(), state)


def test_autocast_changes_nothing():
    x = lumpy(200, 2).astype(np.float32)
    with torch.autocast("cpu"):
        kde = fit(x)
    np.testing.assert_array_equal(kde.score_samples(x), fit(x).score_samples(x))
