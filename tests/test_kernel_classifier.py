"""The kernel classifier: its densities against brute force, and what its default chooses."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression

import torchdensity as td
from torchdensity._model import classes as class_densities
from torchdensity._runtime import loops


def log_loss(model, X, y):
    logs = model.predict_log_proba(X)
    return -logs[np.arange(len(y)), np.searchsorted(model.classes_, y)].mean()


def two_classes(count, seed, apart=4.0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=count)
    return rng.normal(size=(count, 1)) + apart * labels[:, None], labels


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(
    ("bandwidth", "kind"), [(0.6, None), ("scott", None), ("scott", "full"), ("auto", "full")]
)
def test_class_densities_match_scipy(monkeypatch, apart, bandwidth, kind):
    loops.load(loops.Loops("torchdensity._engine.numba.mean", torch.float64, ("gaussian",)), True)
    if apart:
        monkeypatch.setattr(class_densities, "_LARGE_CLASS", 1)
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.repeat([0, 1, 2, 3], [8, 45, 50, 100]))
    x, weights = (
        rng.normal(size=(203, 2)) + labels[:, None],
        rng.random(203) * 1e-9 ** (labels == 1),
    )
    model = td.KernelDensityClassifier(bandwidth, bandwidth_type=kind).fit(x, labels, weights)
    terms = np.zeros((9, 203, 4))
    for label, width in enumerate(model.bandwidths_.numpy()):
        own = labels == label
        mean = np.average(x[own], 0, weights[own])
        centres = x[own] + model.shrinkage_ * (mean - x[own])
        kernel = stats.multivariate_normal([0, 0], width if width.ndim == 2 else width**2)
        terms[:, own, label] = kernel.pdf(x[:9, None] - centres) * weights[own]
    for exclude in (None, np.arange(9)):
        kept = np.ones((9, 203)) if exclude is None else 1 - np.eye(9, 203)
        sums, totals = (terms * kept[..., None]).sum(1), (kept * weights) @ np.eye(4)[labels]
        noise, shares = model.label_noise_, model.priors_.numpy()
        densities = (1 - noise) * sums / totals + noise * (sums / totals) @ shares[:, None]
        np.testing.assert_allclose(model.class_log_prob(x[:9], exclude), np.log(densities))
        posterior = np.log((1 - noise) * sums / sums.sum(1, keepdims=True) + noise * shares)
        np.testing.assert_allclose(model(x[:9], exclude), posterior, atol=1e-9)


def test_one_mistake_costs_little_under_any_priors():
    x, labels = two_classes(200, 0, apart=30)
    model = td.KernelDensityClassifier().fit(x, labels)
    assert 5 < log_loss(model, [[0.0]], [1]) < 7
    joint = model.class_log_prob(x[:5]) + torch.tensor([0.9, 0.1], dtype=torch.float64).log()
    torch.testing.assert_close(model.set_params(priors=[9, 1])(x[:5]), joint.log_softmax(1))


def test_a_column_constant_within_each_class():
    x, labels = two_classes(400, 0, apart=0)
    x = np.column_stack([1e5 * x, labels])
    assert td.KernelDensityClassifier().fit(x[:200], labels[:200]).score(x[200:], labels[200:]) == 1


def test_a_sentinel_does_not_blur_its_class():
    x, labels = two_classes(400, 0)
    x[0] = 9999
    assert td.KernelDensityClassifier().fit(x, labels).score(*two_classes(4000, 1)) > 0.97


@pytest.mark.parametrize("bandwidth", ["auto", "scott"])
def test_a_class_with_almost_no_spread(bandwidth):
    rng = np.random.default_rng(0)
    white = np.full((150, 3), 255.0)
    white[0] = 254
    colours = [rng.normal(centre, 15, (150, 3)) for centre in ([220, 220, 200], [90, 140, 60])]
    labels = np.repeat(["white", "beige", "green"], 150)
    model = td.KernelDensityClassifier(bandwidth).fit(np.concatenate([white, *colours]), labels)
    assert model.predict([[253, 253, 253]]) == ["white"]


def test_the_default_nears_the_true_posterior_and_separates_unequal_spreads():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=3400)
    x = rng.normal(size=(3400, 4)) * (1 + labels[:, None])
    model = td.KernelDensityClassifier().fit(x[:400], labels[:400])
    logs = np.stack([stats.norm(0, spread).logpdf(x[400:]).sum(1) for spread in (1, 2)], 1)
    best = np.mean(np.logaddexp(*logs.T) - logs[np.arange(3000), labels[400:]])
    assert log_loss(model, x[400:], labels[400:]) < 1.1 * best
    assert (model.bandwidths_[1] > 1.3 * model.bandwidths_[0]).any()


def test_it_is_not_overconfident_on_embeddings(reference_path):
    intents = np.load(reference_path("intents.npz"))
    some = np.unique(intents["train_label"])[::5]
    train, test = (np.isin(intents[f"{part}_label"], some) for part in ("train", "test"))
    model = td.KernelDensityClassifier().fit(intents["train"][train], intents["train_label"][train])
    rows = intents["test"][test].astype("f4"), intents["test_label"][test]
    peer = LogisticRegression(C=100).fit(intents["train"][train], intents["train_label"][train])
    assert log_loss(model, *rows) < 1.6 * log_loss(peer, *rows)


@pytest.mark.parametrize("bandwidth", ["auto", "scott", 0.5])
def test_text_columns_just_work(bandwidth):
    rng = np.random.default_rng(0)
    x, labels = two_classes(300, 0, apart=0)
    hint = np.where(rng.random(300) < 0.9, labels, 1 - labels)
    table = pd.DataFrame({"x": x[:, 0], "hint": np.array(["no", "yes"])[hint]})
    model = td.KernelDensityClassifier(bandwidth).fit(table, labels)
    query = pd.DataFrame({"x": 0.0, "hint": ["no", "yes", "maybe"]})
    assert model.predict_proba(query)[:, 1] == pytest.approx([0.1, 0.9, 0.5], abs=0.12)
    only = td.KernelDensityClassifier().fit(table[["hint"]], labels)
    assert only.predict_proba(query)[:, 1] == pytest.approx([0.1, 0.9, 0.5], abs=0.07)


def test_class_densities_with_categories_sum_to_one():
    x, labels = two_classes(40, 0)
    table = np.column_stack([x, np.arange(40) % 3])
    model = td.KernelDensityClassifier([0.5, 0.1], categorical=[1]).fit(table, labels)
    grid = np.stack(np.meshgrid(np.arange(-8, 12, 0.1), [0, 1, 2]), -1)
    assert (model.class_log_prob(grid).exp().sum((0, 1)) * 0.1).tolist() == pytest.approx([1, 1])
    assert model.smoothing_.tolist() == pytest.approx([0.1])


@pytest.mark.parametrize("kind", ["scalar", "full"])
def test_a_trainable_bandwidth_learns_under_exclude(kind):
    x, labels = map(torch.from_numpy, two_classes(100, 0))
    model = td.KernelDensityClassifier(8.0, bandwidth_type=kind, trainable=True)
    optimiser = torch.optim.Adam(model.parameters(), 0.3)
    model.fit(x, labels)
    for _ in range(10):
        optimiser.zero_grad()
        loss = torch.nn.functional.nll_loss(model(x, exclude=torch.arange(100)), labels)
        loss.backward()
        optimiser.step()
    assert loss < 0.15
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), model(x))
