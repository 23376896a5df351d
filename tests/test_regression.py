"""The regressor and the conditional density against R's np, brute force and known truths."""

import io
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from torchdensity.estimators.conditional_density import ConditionalKernelDensity
from torchdensity.estimators.kernel_regressor import KernelRegressor


@pytest.fixture(scope="module")
def from_r(reference):
    results = reference("r_ks_np.json")["results"]
    return lambda *words: next(r["value"] for r in results if all(w in r["call"] for w in words))


@pytest.fixture(scope="module")
def faithful(reference):
    eruptions, waiting = reference("faithful.csv").T
    return waiting, eruptions


def weighted_fit(query, x, y, kernel_weights, degree):
    """Least squares around each query, the way a textbook has it."""
    fits = []
    for q, w in zip(query, kernel_weights, strict=True):
        design = np.column_stack([np.ones(len(x)), x - q][: degree + 1])
        root = np.sqrt(w)[:, None]
        fits.append(np.linalg.lstsq(design * root, y * root, rcond=None)[0][0])
    return np.array(fits)


def gaussian(query, x, widths):
    return np.exp(-np.square((query[:, None] - x) / widths).sum(2) / 2)


def uneven(count, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (count, 2))
    mean, spread = np.sin(3 * x[:, 0]) + x[:, 1], 0.2 + 0.1 * x[:, 0]
    return x, mean + spread * rng.normal(size=count), spread


@pytest.mark.parametrize(("degree", "kind"), [(0, "'lc'"), (1, "'ll'")])
def test_the_regressor_equals_np(faithful, from_r, degree, kind):
    predicted = KernelRegressor(4.0, degree).fit(*faithful).predict([45, 60, 70, 80, 95])
    np.testing.assert_allclose(predicted, from_r("npreg(", kind), rtol=1e-8)
    learned = KernelRegressor(degree=degree).fit(*faithful).bandwidth_
    assert learned.item() == pytest.approx(from_r("npregbw", kind), rel=0.02)


@pytest.mark.parametrize("degree", [0, 1])
def test_weights_categories_and_outputs_match_least_squares(degree):
    rng = np.random.default_rng(1)
    x, y, weights = rng.normal(size=(150, 2)) + 1e4, rng.normal(size=(150, 2)), rng.random(150)
    colour = rng.choice(["red", "green", "blue"], 150)
    table = pd.DataFrame({"a": x[:, 0], "colour": colour, "b": x[:, 1]})
    model = KernelRegressor([0.7, 0.2, 1.1], degree).fit(table, y, weights)
    query = table[:20].assign(colour=[*colour[:19], "unseen"])
    factors = np.where(query.colour.to_numpy()[:, None] == colour, 0.8, 0.1)
    kernel = gaussian(x[:20], x, [0.7, 1.1]) * factors * weights
    expected = weighted_fit(x[:20], x, y, kernel, degree)
    np.testing.assert_allclose(model.predict(query[["b", "colour", "a"]]), expected, atol=1e-7)
    np.testing.assert_allclose(model.bandwidth_, [0.7, 0.2, 1.1])
    expected = weighted_fit(x[:19], x, y, kernel[:19] * (1 - np.eye(19, 150)), degree)
    np.testing.assert_allclose(model.loo_predict()[:19], expected, atol=1e-7)


def test_useless_columns_fade_out():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(600, 2)) * [1, 1e5], columns=["signal", "noise"])
    table["kind"], table["junk"] = rng.choice(["a", "b"], 600), rng.choice(list("uvwx"), 600)
    y = np.sin(2 * table.signal) + 2 * (table.kind == "a") + 0.2 * rng.normal(size=600)
    signal, noise, kind, junk = KernelRegressor().fit(table, y).bandwidth_.tolist()
    assert signal < 0.3 and noise > 1e5 and kind < 0.02 and junk > 0.5


def test_copies_of_the_rows_change_nothing():
    x, y, _ = uneven(150, 0)
    once, twice = KernelRegressor().fit(x, y), KernelRegressor().fit([*x, *x], [*y, *y])
    torch.testing.assert_close(once.bandwidth_, twice.bandwidth_)


@pytest.mark.parametrize("degree", [0, 1])
def test_far_queries_and_flat_neighbourhoods_stay_sensible(dtype, degree):
    t = torch.linspace(0, 1, 60, dtype=dtype)
    x, y = torch.stack([t, 2 * t, torch.ones_like(t)], 1), t + 0.01 * torch.randn_like(t)
    model = KernelRegressor(0.05, degree).fit(x, y)
    query = torch.tensor([[0.5, 1, 1], [0.5, 1, 1.1], [30, 60, 1], [1e30, 1e30, 1]], dtype=dtype)
    assert model.predict(query).tolist() == pytest.approx([0.5, 0.5, 1, 1], abs=0.05)
    assert model(query * math.nan).isnan().all()
    with pytest.raises(ValueError, match="NaN"):
        model.predict(query * math.nan)


def test_a_trainable_bandwidth_learns_and_is_saved():
    x, y, _ = uneven(200, 0)
    model = KernelRegressor(1.0, trainable=True)
    optimiser = torch.optim.Adam(model.parameters(), 0.2)
    model.fit(x, y)
    losses = []
    for _ in range(15):
        optimiser.zero_grad()
        losses.append((model.loo_predict() - torch.from_numpy(y)).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 4
    for other in (KernelRegressor(), KernelRegressor(trainable=True)):
        other.load_state_dict(model.state_dict())
        np.testing.assert_allclose(pickle.loads(pickle.dumps(other)).predict(x), model.predict(x))


def test_the_conditional_density_equals_np(faithful, from_r):
    model = ConditionalKernelDensity(4.0, 0.15).fit(*faithful)
    densities = model.log_prob([2, 3.5, 4.4], [55, 70, 80]).exp()
    np.testing.assert_allclose(densities, from_r("npcdens("), rtol=1e-8)
    model = ConditionalKernelDensity("loo").fit(*faithful)
    learned = [model.y_bandwidth_.item(), model.bandwidth_.item()]
    assert learned == pytest.approx(from_r("c(ybw, xbw)"), rel=0.02)


@pytest.fixture(scope="module")
def centred():
    return ConditionalKernelDensity().fit(*uneven(1000, 3)[:2])


def test_the_default_band_is_honest_and_narrow(centred):
    x, y, spread = uneven(3000, 4)
    low, high = centred.quantile(x, [0.05, 0.95]).numpy().T
    assert 0.86 < np.mean((low < y) & (y < high)) < 0.95
    assert np.mean(high - low) < 1.25 * np.mean(2 * 1.645 * spread)
    # A large job moves the kernels' weights to a few nodes; a small one does not.
    np.testing.assert_allclose(centred.quantile(x[:9], 0.95), high[:9], atol=1e-6)


def test_all_its_answers_describe_one_density(centred):
    x = torch.tensor([[0.2, -0.5], [-0.9, 0.9], [1e9, 0.0]], dtype=torch.float64)
    grid = torch.linspace(-6, 6, 2401, dtype=torch.float64)[:, None]
    mass = centred.log_prob(grid, x).exp() * 0.005
    assert mass.sum(0).tolist() == pytest.approx([1, 1, 1], abs=1e-5)
    torch.testing.assert_close((mass * grid).sum(0), centred.mean(x), atol=1e-5, rtol=0)
    torch.testing.assert_close(mass.cumsum(0) - mass / 2, centred.cdf(grid, x), atol=2e-4, rtol=0)
    levels = torch.tensor([0, 1e-9, 0.3, 0.999, 1], dtype=torch.float64)
    torch.testing.assert_close(centred.cdf(centred.quantile(x, levels).T, x).T, levels.expand(3, 5))
    for draws in (centred.sample(x, 400, random_state=0), centred.rsample(x, 400, random_state=0)):
        ranks = centred.cdf(draws.T, x).sort(0).values
        assert (ranks - torch.linspace(0, 1, 400)[:, None]).abs().max() < 0.09


def test_its_answers_are_differentiable(centred):
    x = torch.tensor([[0.2, -0.5], [-0.7, 0.6]], dtype=torch.float64, requires_grad=True)
    y = centred.mean(x).detach().requires_grad_()
    assert torch.autograd.gradcheck(centred.log_prob, (y, x))
    for answer in (centred.mean, lambda x: centred.quantile(x, [0.1, 0.7])):
        assert torch.autograd.gradcheck(answer, (x,))


def test_several_columns_of_y_keep_their_dependence():
    x, noise = torch.rand(400, 1, dtype=torch.float64), torch.randn(400, 2, dtype=torch.float64)
    y = 5 * x + noise @ torch.tensor([[1.0, 0.9], [0.0, 0.3]], dtype=torch.float64)
    model, query = ConditionalKernelDensity().fit(x, y), x.new_tensor([[0.5]])
    for draws in (model.sample(query, 300), model.rsample(query, 300)):
        assert draws.shape == (1, 300, 2) and torch.corrcoef(draws[0].T)[0, 1] > 0.8
    assert torch.autograd.gradcheck(lambda q: model.rsample(q, 2, 0), (query.requires_grad_(),))
    checkpoint = io.BytesIO()
    torch.save(model.state_dict(), checkpoint)
    other = ConditionalKernelDensity()
    other.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue())))
    torch.testing.assert_close(other.log_prob(y, x), model.log_prob(y, x))


def test_counts_as_y_do_not_collapse_the_kernels():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 6, 400)
    assert ConditionalKernelDensity().fit(x, rng.poisson(x)).y_bandwidth_.item() > 0.499


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (KernelRegressor(), ["a", "b", "c"], "KernelDensityClassifier"),
        (KernelRegressor(), [1, math.nan, 2], "y has NaN or infinity in row 1"),
        (KernelRegressor(), [1, 2], "a row for each row of X"),
        (KernelRegressor(degree=2), [1, 2, 3], "degree"),
        (KernelRegressor("scott"), [1, 2, 3], "'loo'"),
        (KernelRegressor([1, 2, 3]), [1, 2, 3], "each of the 2 columns"),
        (KernelRegressor([1, 0.9], categorical=[1]), [1, 2, 3], "smoothing"),
        (ConditionalKernelDensity(y_bandwidth=0), [1, 2, 3], "y_bandwidth must be positive"),
    ],
)
def test_bad_input_is_named(model, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit([[0, 1], [1, 0], [2, 1]], y)
