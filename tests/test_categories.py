"""Kernel densities with categorical columns."""

import math
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.datasets import load_iris

import torchdensity as td

KINDS = ["p", "q", "r"]


def table(count, seed=0):
    rng = np.random.default_rng(seed)
    kind = rng.choice(3, count, p=[0.5, 0.3, 0.2])
    a = np.abs(rng.normal(1 + kind, 0.6))
    b = 0.7 * a + rng.normal(0, 0.4, count)
    flag = rng.random(count) < 0.2 + 0.3 * kind
    return pd.DataFrame({"a": a, "kind": np.array(KINDS)[kind], "b": b, "flag": flag})


SETTINGS = {
    "loo": {"bandwidth": "loo", "categorical": ["kind", "flag"]},
    "local": {"bandwidth_type": "local"},
    "cut": {
        "bandwidth": "scott",
        "bandwidth_type": "full",
        "bounds": [(0, None), None, None, None],
        "categorical": [1, 3],
    },
}


@pytest.fixture(scope="module", params=SETTINGS)
def model(request):
    return td.KernelDensity(**SETTINGS[request.param]).fit(table(150))


def test_it_equals_np(reference):
    def from_r(words):
        return next(r["value"] for r in reference("r_ks_np.json")["results"] if words in r["call"])

    iris = load_iris()
    frame = pd.DataFrame({"length": iris.data[:, 0], "species": iris.target_names[iris.target]})
    query = pd.DataFrame({"length": [5, 6, 7], "species": iris.target_names})
    densities = td.KernelDensity([0.3, 0.2]).fit(frame).log_prob(query).exp()
    np.testing.assert_allclose(densities, from_r("npudens(bws"), rtol=1e-9)
    learned = td.KernelDensity("loo").fit(frame.assign(petal=iris.data[:, 2]))
    *widths, smoothing = from_r("Petal.Length+Species")
    assert learned.bandwidth_.tolist() == pytest.approx(widths, rel=0.03)
    assert learned.smoothing_.item() == pytest.approx(smoothing, abs=2e-3)


def test_mass_sums_to_one_and_every_verb_agrees(model):
    a, b = np.arange(-2, 7, 0.1) + 0.05, np.arange(-3, 7, 0.1)
    grid = torch.from_numpy(np.stack(np.meshgrid(a, range(3), b, [0, 1], indexing="ij"), -1))
    density = model.log_prob(grid).exp()
    cells = density.sum((0, 2)) * 0.01
    assert cells.sum().item() == pytest.approx(1, abs=2e-3)
    by_kind = model.marginal("kind").log_prob(KINDS).exp()
    torch.testing.assert_close(by_kind, cells.sum(1), atol=2e-3, rtol=0)
    mixed = model.marginal(["flag", "b"]).log_prob(grid[0, 0][..., [3, 2]]).exp()
    torch.testing.assert_close(mixed, density.sum((0, 1)) * 0.1, atol=2e-3, rtol=0)

    given = model.conditional(["kind", "flag"], ["q", True]).log_prob(grid[:, 1, :, 1][..., [0, 2]])
    torch.testing.assert_close(given.exp(), density[:, 1, :, 1] / cells[1, 1], atol=1e-2, rtol=0)
    given = model.conditional(["a", "b"], [a[40], b[45]]).log_prob(grid[0, :, 0][..., [1, 3]])
    torch.testing.assert_close(given.exp(), density[40, :, 45] / density[40, :, 45].sum())
    given = model.conditional(["kind", "a"], ["r", a[50]]).log_prob(grid[0, 0][..., 2:])
    expected = density[50, 2] / density[50, 2].sum() * 10
    torch.testing.assert_close(given.exp(), expected, atol=1e-3, rtol=0)

    draws = model.sample(4000, random_state=0)
    shares = pd.crosstab(draws.kind, draws.flag, normalize=True)
    assert list(shares.index) == KINDS and draws.flag.dtype == bool
    np.testing.assert_allclose(shares, cells, atol=0.025)
    mean = (density[:, 2].sum((1, 2)).numpy() @ a) / density[:, 2].sum().item()
    assert draws.a[draws.kind == "r"].mean() == pytest.approx(mean, abs=0.1)
    assert (model.log_prob(draws) > model.level(0.8)).double().mean() == pytest.approx(
        0.8, abs=0.03
    )


def test_an_unseen_category_scores_at_the_floor(model):
    query = table(5, 1).assign(kind="new")
    rest = model.marginal(["a", "b", "flag"]).log_prob(query)
    torch.testing.assert_close(model.log_prob(query), rest - math.log(151))
    assert model.log_prob(query.assign(kind=None)).isnan().all()


def test_p_values_are_calibrated_and_survive_saving(model, tmp_path):
    fresh = table(500, 1)
    assert 0.03 < np.mean(model.p_value(fresh) < 0.1) < 0.17
    td.save(model, tmp_path / "model.safetensors")
    for other in (td.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(other.log_prob(fresh), model.log_prob(fresh))
        assert "smoothing" in other.summary() and other.sample(2).shape == (2, 4)
    with pytest.raises(ValueError, match="numeric columns"):
        model.box_probability(model.data_[0], model.data_[0])


@pytest.mark.parametrize("bounds", [None, [(0, None), None, None, None]])
def test_leaving_a_row_out_equals_fitting_without_it(bounds):
    rows, weights = table(30), np.arange(1.0, 31)
    settings = {"bandwidth": [0.5, 0.1, 0.4, 0.2], "categorical": [1, 3], "bounds": bounds}
    left_out = td.KernelDensity(**settings).fit(rows, sample_weight=weights).loo_log_prob()
    others = td.KernelDensity(**settings).fit(rows[1:], sample_weight=weights[1:])
    torch.testing.assert_close(left_out[:1], others.log_prob(rows[:1]))


def test_only_categories_with_counts_and_declared_ones():
    colours = pl.Enum(["red", "green", "blue"])
    frame = pl.DataFrame({"colour": pl.Series(["red", "green"], dtype=colours)})
    model = td.KernelDensity().fit(frame, counts=[300, 100])
    shares = model.log_prob(pl.DataFrame({"colour": ["red", "green", "blue"]})).exp()
    assert shares.tolist() == pytest.approx([0.75, 0.25, 0], abs=0.01) and shares[2] > 0
    assert shares.sum().item() == pytest.approx(1)
    assert isinstance(model.sample(3), pl.DataFrame)
    assert set(td.KernelDensity().fit(["x", "y", "x"]).sample(50)) == {"x", "y"}


@pytest.mark.parametrize("settings", [{}, {"bandwidth": "scott"}, {"trainable": True}])
def test_a_later_batch_may_bring_a_new_category(settings):
    rows = table(50)[["a", "kind"]]
    model = td.KernelDensity(**settings).fit(rows).partial_fit(rows[:9].assign(kind="s"))
    shares = model.marginal("kind").log_prob([*KINDS, "s"]).exp()
    assert shares.sum().item() == pytest.approx(1) and shares[3] > 0.1
    if model.trainable:
        model.loo_log_prob().sum().backward()
        assert model.log_stretch.grad.abs() > 0


def test_thousands_of_categories_cost_no_more_columns():
    codes = torch.arange(3000.0).repeat(2)
    rows = torch.stack([codes + 0.1 * torch.randn(6000), codes], 1)
    model = td.KernelDensity([0.3, 0.01], categorical=[1]).fit(rows)
    terms = (-((rows[:5, :1] - rows[:, 0]).double() / 0.3).square() / 2).exp() / (
        0.3 * math.tau**0.5
    )
    exact = (terms * torch.where(codes[:5, None] == codes, 0.99, 0.01 / 2999)).mean(1).log()
    torch.testing.assert_close(model.log_prob(rows[:5]), exact.float(), atol=1e-4, rtol=0)
