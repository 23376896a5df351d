"""Regressors, conditional densities, categories, counts and groups, from the command line."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fixtures.command import refused, run
from scipy import stats

import torchdensity as td

X, Y = np.array([0.0, 1, 2, 4]), np.array([1.0, -3, 2, 5])
NEAR = np.exp(-0.5 * (X[:, None] - X) ** 2)
SHARES = NEAR / NEAR.sum(1, keepdims=True)


@pytest.fixture(autouse=True)
def _table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"x": X, "y": Y, "z": 2 * Y, "kind": list("aabb")}).to_csv("t.csv", index=False)


def scored(fit_options, score_options="", table="t.csv"):
    run(f"fit t.csv --out model {fit_options}")
    run(f"score model {table} --out s.csv {score_options}")
    return pd.read_csv("s.csv")


def test_regression():
    np.testing.assert_allclose(
        scored("--target y --exclude z --bandwidth 1")["prediction"], SHARES @ Y
    )
    both = scored("--target z,y --bandwidth 1")
    np.testing.assert_allclose(both[["prediction_z", "prediction_y"]], np.outer(SHARES @ Y, [2, 1]))
    assert "needs --target" in refused("fit t.csv --estimator regressor --out model")
    assert "--target needs" in refused("fit t.csv --estimator kde --target y --out model")
    assert "--quantiles needs" in refused("score model t.csv --quantiles 0.5 --out s.csv")


def test_a_conditional_density_gives_quantiles_and_scores_its_target():
    Path("q.csv").write_text("y,x\n1,0\n,1\n")
    fit = "--estimator conditional --columns x --target y --bandwidth 1 --set y_bandwidth=0.5"
    scores = scored(fit, "--quantiles 0.05,0.9 --target y", "q.csv")
    np.testing.assert_allclose(scores["prediction"], (SHARES @ Y)[:2])
    for share in (0.05, 0.9):
        below = stats.norm.cdf(scores[[f"quantile_{share}"]], Y, 0.5) * SHARES[:2]
        np.testing.assert_allclose(below.sum(1), share, atol=1e-6)
    density = SHARES[0] @ stats.norm.pdf(1, Y, 0.5)
    np.testing.assert_allclose(scores["log_density"], [np.log(density), np.nan])


def test_text_is_fitted_only_when_named():
    run("fit t.csv --target y --exclude z --bandwidth 1 --out model")
    assert list(td.load("model").feature_names_in_) == ["x"]
    Path("q.csv").write_text("kind,x\n b ,0\nnew,0\nNA,0\n")
    # Aitchison and Aitken's kernel: 0.8 for the same category, and 0.2 for the other.
    same = NEAR[0] * [0.2, 0.2, 0.8, 0.8]
    expected = [same @ Y / same.sum(), SHARES[0] @ Y, np.nan]
    for named in ("--columns x,kind", "--exclude z --categorical kind"):
        scores = scored(f"--target y {named} --bandwidth 1,0.2", table="q.csv")
        np.testing.assert_allclose(scores["prediction"], expected)


def test_names_and_quantities_are_not_taken_for_categories():
    names = ["x" * n for n in range(1, 31)]
    pd.DataFrame({"y": range(30), "name": names, "mass": "5 kg"}).to_csv("t.csv", index=False)
    assert "nearly every row" in refused("fit t.csv --target y --columns name --out model")
    assert "'5 kg' is not a number" in refused("fit t.csv --target y --columns mass --out model")


def test_the_detector_flags_and_explains_the_odd_row():
    rows = np.random.default_rng(0).normal(size=(300, 3)) * [1, 100, 1]
    rows[7, 2] = 12
    pd.DataFrame(rows, columns=list("abc")).to_csv("t.csv", index=False)
    scores = scored("--estimator outliers --alpha 0.008", "--explain")
    assert scores["outlier"].equals(scores["p_value"] < 0.008) and scores["score"].idxmin() == 7
    odd = scores.loc[7]
    assert odd["outlier"] and odd["oddest_column"] == "c" and abs(odd["expected_value"]) < 3


def test_counts_stand_for_repeated_rows():
    Path("t.csv").write_text("x,n\n0,1\n1,3\n5,2\n")
    rows = np.repeat([0.0, 1, 5], [1, 3, 2])
    scott = rows.std(ddof=1) * len(rows) ** -0.2
    expected = stats.norm.pdf([[0], [1], [5]], rows, scott).mean(1)
    np.testing.assert_allclose(
        np.exp(scored("--counts n --bandwidth scott")["log_density"]), expected
    )


def test_groups_reach_the_default_fit_which_says_what_it_chose():
    x = np.repeat(np.random.default_rng(0).normal(size=20), 3) + np.tile([0, 0.01, 0.02], 20)
    table = pd.DataFrame({"x": x, "patient": np.repeat([f"p{n}" for n in range(20)], 3)})
    table.to_csv("t.csv", index=False)
    said = run("fit t.csv --groups patient --out model")
    kde = td.KernelDensity().fit(table[["x"]], groups=table["patient"])
    assert str(kde.summary()) in said
    np.testing.assert_allclose(td.load("model").bandwidth_, kde.bandwidth_)
