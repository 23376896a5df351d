"""Features used together, on awkward data."""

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
