"""Bounded and periodic axes, against brute force over explicit images."""

import itertools
import math

import numpy as np
import pytest
import torch
from brute_force import KERNELS, allowed_error, assert_meets_contract, log_density, wide
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, stats
from stand_in import stand_in

import torchdensity as td


def with_images(data, kinds, copies):
    """Every image of data on [0, 1], for axes that are "period", "both", "low" or "free"."""
    shifts = range(-copies, copies + 1)
    maps = {
        "period": [(1, n) for n in shifts],
        "both": [(sign, 2 * n) for n in shifts for sign in (1, -1)],
        "low": [(1, 0), (-1, 0)],
        "free": [(1, 0)],
    }
    combinations = wide(list(itertools.product(*(maps[kind] for kind in kinds))))
    return (wide(data) * combinations[:, None, :, 0] + combinations[:, None, :, 1]).flatten(
        0, 1
    ), len(combinations)


def options_for(kinds):
    bounds = [{"both": (0, 1), "low": (0, None)}.get(kind) for kind in kinds]
    return {"bounds": bounds, "period": [1 if kind == "period" else None for kind in kinds]}


@given(
    seed=st.integers(0, 999),
    kinds=st.lists(st.sampled_from(["period", "both", "low", "free"]), min_size=1, max_size=2),
    kernel=st.sampled_from(["gaussian", "gaussian", "exponential", "biweight"]),
    width=st.sampled_from([0.002, 0.05, 0.4, 1.0]),
)
def test_equals_the_sum_over_images(backend, dtype, seed, kinds, kernel, width):
    torch.manual_seed(seed)
    width /= 4 if kernel == "exponential" else 1
    data, query = torch.rand(12, len(kinds), dtype=dtype), torch.rand(10, len(kinds), dtype=dtype)
    query[0], query[1], weights = 0, 1, torch.rand(12, dtype=dtype)
    kde = td.KernelDensity(width, kernel, **options_for(kinds)).fit(data, sample_weight=weights)
    images, count = with_images(data, kinds, 9)
    assert_meets_contract(
        kde(query) - math.log(count), query, images, width, kernel, weights=weights.repeat(count)
    )


@given(
    seed=st.integers(0, 999),
    dim=st.sampled_from([3, 6, 13]),
    width=st.sampled_from([0.01, 0.08, 0.5]),
    offset=st.sampled_from([0.0, 300.1]),
    loaded=st.booleans(),
)
def test_many_walls(dtype, seed, dim, width, offset, loaded):
    """Against the product over the axes of each one's images, with enough rows to be pruned."""
    pytest.importorskip("numba")
    torch.manual_seed(seed)
    data, query = (torch.rand(n, dim, dtype=dtype) ** 2 * 0.999 + 5e-4 + offset for n in (700, 650))
    weights, scales = (torch.rand(700, dtype=dtype) * loaded + 0.5 for _ in range(2))
    exclude = torch.randint(700, (650,)) if loaded else None
    kde = td.KernelDensity(width, bounds=[(offset, offset + 1)] * dim)
    with td.use_backend("numba"):
        actual = kde.fit(data, None, weights, scales)(query, exclude)[:12]
    x, q, h = wide(data) - offset, wide(query[:12, None, :, None]) - offset, width * wide(scales)
    images = with_images(x.reshape(-1, 1), ["both"], 5)[0].reshape(-1, 700, dim).permute(1, 2, 0)
    terms = torch.distributions.Normal(images, h[:, None, None]).log_prob(q).logsumexp(3).sum(2)
    kept = wide(weights) * (exclude[:12, None] != torch.arange(700) if loaded else 1)
    expected = (terms + kept.log()).logsumexp(1) - kept.sum(-1).log()
    depth = (-dim * (h.min() * math.sqrt(2 * math.pi)).log() - expected).clamp_min(0)
    assert ((actual - expected).abs() <= allowed_error(expected, depth, dtype)).all()


def test_walls_with_scales_of_every_size(backend, dtype):
    data, query = torch.rand(30, 1, dtype=dtype), torch.rand(20, 1, dtype=dtype)
    scales = torch.logspace(-5, 0.5, 30, dtype=dtype)
    kde = td.KernelDensity(0.1, bounds=(0, 1)).fit(data, sample_scale=scales)
    images, count = with_images(data, ["both"], 4)
    assert_meets_contract(
        kde(query) - math.log(count), query, images, 0.1, scales=scales.repeat(count)
    )


def test_bounds(backend):
    kde = td.KernelDensity(0.5, bounds=[(0, None)]).fit(torch.tensor([0.1]))
    assert kde([0, -1e-9]).exp().tolist() == pytest.approx([1.564171, 0])
    assert kde(math.nan).isnan()


def test_period(backend):
    kde = td.KernelDensity(5, period=360).fit(torch.tensor([359.0]))
    assert kde([1, 361, -719]).tolist() == pytest.approx([-2.608376] * 3, abs=1e-5)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("support", [{"bounds": (2, 3)}, {"period": 1}])
@pytest.mark.parametrize("width", [0.1, 1.3])
def test_integrates_to_one(kernel, support, width):
    kde = td.KernelDensity(width, kernel, **support).fit([2.0, 2.03, 2.6], sample_scale=[1, 2, 0.5])
    grid = 2 + (np.arange(4000) + 0.5) / 4000
    assert np.exp(kde.score_samples(grid)).mean() == pytest.approx(1, abs=2e-3)


def test_a_matrix_wraps_too():
    data, query, matrix = (
        torch.rand(9, 2).double(),
        torch.rand(9, 2).double(),
        [[0.2, 0.1], [0.1, 0.1]],
    )
    images, count = with_images(data, ["period", "period"], 6)
    assert_meets_contract(
        td.KernelDensity(matrix, period=1).fit(data)(query) - math.log(count), query, images, matrix
    )


def test_gradients_to_queries_and_bandwidth():
    kinds = ["both", "period"]
    data, query = torch.rand(9, 2).double(), torch.rand(4, 2).double().requires_grad_()
    kde = td.KernelDensity([0.3, 0.2], trainable=True, **options_for(kinds)).fit(data)
    actual = torch.autograd.grad(kde(query).sum(), [query, kde.log_stretch])
    width = wide([0.3, 0.2]).requires_grad_()
    expected = torch.autograd.grad(
        log_density(query, with_images(data, kinds, 4)[0], width)[0].sum(), [query, width]
    )
    torch.testing.assert_close(actual, (expected[0], expected[1] * width))


@pytest.mark.parametrize("kind", ["both", "period"])
def test_loo_maximises_the_folded_likelihood(kind):
    data = torch.tensor(stats.beta(1, 3).rvs((150, 1), random_state=0))
    images, count = with_images(data, [kind], 3)
    others = (1 - torch.eye(150).double()).repeat(1, count)
    expected = optimize.minimize_scalar(
        lambda h: -log_density(data, images, h, weights=others)[0].mean().item(), bounds=(0.01, 0.3)
    ).x
    assert td.KernelDensity("loo", **options_for([kind])).fit(data).bandwidth_ == pytest.approx(
        expected, rel=0.01
    )


def test_loo_on_uniform_angles_ends_flat():
    kde = td.KernelDensity("loo", period=1).fit(np.arange(50) / 50)
    np.testing.assert_allclose(kde.score_samples([0.1, 0.77]), 0, atol=1e-3)


@pytest.mark.parametrize("rule", ["scott", "sheather-jones", "loo"])
def test_rules_do_not_see_the_seam(reference, rule):
    for name in ("wind_col_de_la_roa.csv", "protein_8tim_dihedrals.csv"):
        angles = reference(name)
        one, other = (
            td.KernelDensity(rule, period=2 * np.pi).fit((angles + turn) % (2 * np.pi))
            for turn in (0, 2)
        )
        np.testing.assert_allclose(one.bandwidth_, other.bandwidth_, rtol=0.01)


def test_samples_follow_the_folded_density():
    for support in ({"bounds": (0, 1)}, {"period": 1}):
        kde, grid = td.KernelDensity(0.4, **support).fit([0.05, 0.3]), np.linspace(0, 1, 1001)
        cdf = integrate.cumulative_trapezoid(np.exp(kde.score_samples(grid)), grid, initial=0)
        assert (
            stats.kstest(
                kde.sample(20_000), lambda x, cdf=cdf, grid=grid: np.interp(x, grid, cdf)
            ).pvalue
            > 1e-3
        )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bounds": [(0, 0.5), None]}, "outside the bounds in row 1"),
        ({"bounds": [(1, 0), None]}, "low < high"),
        ({"bounds": [(0, 1)]}, "one entry for each"),
        ({"period": [0, None]}, "positive"),
        ({"bounds": [(0, 1), None], "period": 1}, "no bounds"),
        ({"bounds": [(0, 1), None], "bandwidth_type": "full", "kernel": "cosine"}, "gaussian"),
        ({"period": 1, "kernel": lambda r: (-r).exp()}, "named kernel"),
    ],
)
def test_bad_supports(options, cause):
    with pytest.raises(ValueError, match=cause):
        td.KernelDensity(0.1, **options).fit([[0, 0], [1, 1]])


def test_too_many_images_are_refused():
    with pytest.raises(ValueError, match="20,000 images"):
        td.KernelDensity(1.0, period=1).fit(np.zeros((1, 12)))(np.zeros(12))


def test_a_row_of_weight_zero_leaves_adaptive_scales_alone():
    X, weights = torch.rand(200, 2, dtype=torch.float64) / 2, torch.ones(200)
    X[0], weights[0] = 0.9, 0
    model = td.KernelDensity(0.05, adaptive=True, bounds=[(0, 1)] * 2)
    torch.testing.assert_close(model.fit(X, None, weights)(X[1:9]), model.fit(X[1:])(X[1:9]))


def test_rows_on_a_bound_stay_inside_when_widened():
    model = td.KernelDensity(0.2, bounds=[(0.7, 1.1)]).fit(torch.tensor([0.7, 0.8, 1.1]))
    before = model.loo_log_prob()
    torch.testing.assert_close(model.double().loo_log_prob().float(), before)


def test_streaming_forgets_a_dropped_period():
    X = torch.randn(300, 2, dtype=torch.float64)
    model = td.KernelDensity("scott", period=[3, None]).fit(X[:295]).set_params(period=None)
    expected = X.std(0) * 300 ** (-1 / 6)
    torch.testing.assert_close(model.partial_fit(X[295:]).bandwidth_, expected)


def test_importance_weights_suit_adaptive_scales():
    X = torch.rand(2000, 2, dtype=torch.float64)
    weights = (-0.5 * ((X - torch.tensor([0, 0.9])) / 0.07).square().sum(1)).exp()
    kde = td.KernelDensity("scott", bounds=[(0, 1)] * 2, adaptive=True).fit(
        X, sample_weight=weights
    )
    middles = (torch.arange(60, dtype=torch.float64) + 0.5) / 60
    assert kde(torch.cartesian_prod(middles, middles)).exp().mean() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    "support",
    [
        {"bounds": [(0, None), None]},
        {"bounds": [(0, 1), (0, 1)]},
        {"bounds": [(0, 1), None], "period": [None, 1]},
    ],
)
@pytest.mark.parametrize("width", [0.03, 0.2])
def test_on_a_device_a_small_call_takes_every_image_at_once(support, width, monkeypatch):
    model = td.KernelDensity(width, **support).fit(torch.rand(50, 2).square())
    query = torch.cat(
        [3 * torch.rand(40, 2) - 1, torch.tensor([[0, 1], [math.nan, 0], [0, math.inf]])]
    )
    expected = model(query)
    monkeypatch.delattr("torchdensity._model.folded.FoldedMixture._images")
    with stand_in() as mode:
        actual = model.to(mode.device)(query.to(mode.device)).cpu()
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-5, equal_nan=True)
