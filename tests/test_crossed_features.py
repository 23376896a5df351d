"""Features used together, on awkward data."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch

import torchdensity as td


def wave(count, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((count, 2))
    return x, np.sin(2 * x[:, 0]) + 0.3 * rng.standard_normal(count)


@pytest.mark.parametrize("seed", range(3))
def test_long_tails_do_not_blur_a_classifier(seed):
    x, y = wave(900, seed)
    X, labels = np.exp(2 * x), y > 0
    best = np.mean((np.sin(2 * x[200:, 0]) > 0) == labels[200:])
    model = td.KernelDensityClassifier().fit(X[:200], labels[:200])
    assert model.score(X[200:], labels[200:]) > best - 0.1


@pytest.mark.parametrize(
    ("change", "dtype"),
    [
        (lambda x: x + 1.7e9, torch.float32),
        (lambda x: x + 2020, torch.float16),
        (lambda x: x * [1, 1e-60], torch.float32),
    ],
)
def test_a_cast_does_not_collapse_a_column(change, dtype):
    x, y = wave(60, 0)
    X, width = change(x), change(x).std(0) / 2
    weights = np.exp(-(((X[:, None] - X) / width) ** 2).sum(2) / 2)
    density = np.log(weights.mean(1) / (2 * np.pi * width.prod()))
    kde = td.KernelDensity(width).fit(X).to(dtype)
    np.testing.assert_allclose(kde.score_samples(X), density, atol=1e-3)
    regressor = td.KernelRegressor(width).fit(X, y).to(dtype)
    np.testing.assert_allclose(regressor.predict(X), weights @ y / weights.sum(1), atol=1e-2)


def test_a_cast_rounds_ordinary_and_constant_columns():
    X = np.column_stack([wave(60, 0)[0], np.full(60, 1000.0), np.arange(60) % 7 == 0])
    assert td.KernelDensity(1.0).fit(X).half().data_.dtype == torch.float16


NORMAL_PAIR = -np.log(2 * np.pi) - 1  # the mean log density of two standard normal columns


@pytest.mark.parametrize("first", [1, 100])
def test_a_stream_notices_that_a_constant_column_has_begun_to_vary(first):
    x = wave(1000, 1)[0]
    with pytest.warns(td.DegenerateDataWarning):
        kde = td.KernelDensity().fit(x[:200] * [1, 0])
    with warnings.catch_warnings(action="ignore"):
        kde.partial_fit(x[200 : 200 + first]).partial_fit(x[200 + first : 350])
    assert kde.score_samples(x[350:]).mean() > NORMAL_PAIR + np.log(150 / 350) - 1


@pytest.mark.parametrize("max_rows", [None, 200])
def test_a_stream_that_moves_is_followed(max_rows):
    x = wave(1000, 2)[0]
    kde = td.KernelDensity(max_rows=max_rows).fit(np.exp(2 * x[:200]))
    kde = pickle.loads(pickle.dumps(kde)).partial_fit(x[200:350] - 500)
    share = 150 / len(kde.data_)
    assert kde.score_samples(x[350:] - 500).mean() > NORMAL_PAIR + np.log(share) - 1.5


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_a_classifier_works_where_variances_overflow(unit):
    x = wave(200, 3)[0] @ [[1, 1], [0, 0.3]]
    labels = x[:, 0] > x[:, 1]
    assert td.KernelDensityClassifier().fit(x * unit, labels).score(x * unit, labels) > 0.85


@pytest.mark.parametrize("prepare", [lambda kde: kde, lambda kde: kde.double(), copy.deepcopy])
def test_the_default_follows_rows_that_were_edited_in_place(prepare):
    x = wave(1000, 4)[0]
    kde = prepare(td.KernelDensity().fit(x[:200]))
    kde.data_.add_(100)
    assert kde.score_samples(x[200:] + 100).mean() > NORMAL_PAIR - 0.15


@pytest.mark.parametrize(
    "then",
    [
        lambda model: model.set_params(progress=False),
        lambda model: model.cpu(),
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
    ],
)
@pytest.mark.parametrize("set_before", [False, True])
def test_an_edit_of_the_rows_outlives_whatever_comes_before_scoring(then, set_before):
    X = torch.randn(300, 1).exp()
    model = td.KernelDensity().fit(X)
    if set_before:
        model.set_params(progress=False)
    model.data_.add_(50)
    torch.testing.assert_close(then(model)(X + 50), td.KernelDensity().fit(X + 50)(X + 50))


def test_a_stream_notices_rows_that_were_edited_in_place():
    x = wave(1000, 4)[0]
    kde = td.KernelDensity().fit(x[:200]).partial_fit(x[200:205])
    kde.data_.mul_(100)
    kde.partial_fit(100 * x[205:210])
    assert kde.score_samples(100 * x[210:]).mean() > NORMAL_PAIR - 2 * np.log(100) - 0.15


@pytest.mark.parametrize("seed", range(6))
def test_a_conditional_density_is_not_overconfident_at_the_edge_of_its_data(seed):
    torch.manual_seed(seed)
    x = torch.randn(1200, 2, dtype=torch.float64)
    y = torch.sin(2 * x[:, 0]) + 0.3 * torch.randn(1200)
    model = td.ConditionalKernelDensity().fit(x[:200], y[:200])
    scores = model.log_prob(y[200:], x[200:])
    # The true law scores -0.215, and a normal that ignores x scores -1.16.
    assert scores.min() > -20 and scores.mean() > (-0.215 - 1.16) / 2

    far, grid = torch.tensor([[4.0, 0.0]]).double(), torch.linspace(-12, 12, 4801).double()
    masses = model.log_prob(grid, far[0]).exp() * 0.005
    assert masses.sum().item() == pytest.approx(1, abs=1e-6)
    assert (masses @ grid).item() == pytest.approx(model.predict(far).item(), abs=1e-6)
    upper = model.quantile(far, [0.9]).item()
    assert masses[grid < upper].sum().item() == pytest.approx(0.9, abs=0.01)
    assert (model.sample(far, 4000) < upper).double().mean().item() == pytest.approx(0.9, abs=0.025)
