"""The outlier detector."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from benchmarks import outlier_tables
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

from torchdensity import OutlierDetector


@pytest.mark.parametrize(("count", "dim"), [(400, 40), (9000, 2)])
def test_flags_its_share_of_fresh_rows(count, dim):
    p = OutlierDetector().fit(torch.randn(count, dim)).p_value(torch.randn(4000, dim))
    assert abs((p < 0.1).float().mean() - 0.1) < 3.5 * math.sqrt(0.09 / count + 0.09 / 4000)


def test_the_verbs_agree(dtype):
    X = torch.randn(700, 3, dtype=dtype)
    query, model = torch.cat([X, 1.5 * torch.randn(700, 3, dtype=dtype)]), OutlierDetector().fit(X)
    for alpha in (0.01, 0.2):
        flagged = model.set_params(alpha=alpha).p_value(query) < alpha
        assert torch.equal(model.predict(query) == -1, flagged)
        assert torch.equal(model.decision_function(query) < 0, flagged)
        assert flagged[:700].sum() == pytest.approx(700 * alpha, abs=1.5)
    assert torch.equal(model.score_samples(X), model.scores_)


def test_units_and_offsets_do_not_matter():
    X, query = torch.randn(2, 600, 4, dtype=torch.float64)
    unit, offset = X.new_tensor([1e-150, 1, 1e150, -3]), X.new_tensor([0, 1e6, 0, 5])
    moved = OutlierDetector().fit(X * unit + offset)(query * unit + offset)
    torch.testing.assert_close(moved, OutlierDetector().fit(X)(query), atol=1e-6, rtol=0)


@pytest.mark.parametrize(("copies", "jitter"), [(1, 0), (3, 0), (60, 0), (60, 0.05)])
def test_outliers_do_not_hide_each_other(copies, jitter):
    X = torch.cat([torch.randn(1000, 20), 4 + jitter * torch.randn(copies, 20)])
    scores = OutlierDetector().fit(X)(X)
    assert scores[1000:].max() < scores[:1000].min()


def test_a_sentinel_does_not_blind_its_column():
    X = torch.randn(1000, 5)
    X[:20, 0], X[20, 0], X[21, 1] = 9999, 9, -3e38
    model = OutlierDetector().fit(X)
    assert set(model.scores_.argsort()[:22].tolist()) == set(range(22))
    assert model.scores_.isfinite().all()


def test_a_column_that_never_varied():
    u = torch.rand(500, dtype=torch.float64)
    X = torch.stack([1e5 * torch.randn_like(u), 0 * u, (u + 0.3) - u], 1)
    p = (
        OutlierDetector()
        .fit(X)
        .p_value([[0, 1e-9, 0.3], [0, 0, 0.31], [0, 0, 0.3], [0, math.nan, 0]])
    )
    assert p[0] == p[1] == pytest.approx(1 / 501) and p[2] > 0.1 and np.isnan(p[3])


def test_common_values_are_typical():
    p = OutlierDetector().fit(np.random.default_rng(0).poisson(3, 2000)).p_value([2, 3, 14])
    assert (p[:2] > 0.2).all() and p[2] < 0.01


@given(rows=st.lists(st.integers(0, 3), min_size=2, max_size=20))
def test_any_small_table_gets_finite_scores(rows):
    model = OutlierDetector().fit(rows)
    assert model.scores_.isfinite().all() and (model.scores_ > -20).all()
    assert model.p_value([1000])[0] == pytest.approx(1 / (len(rows) + 1))
    assert np.isfinite(model.explain(rows).shares).all()


def test_too_few_rows_to_flag_any_is_said():
    with pytest.warns(UserWarning, match="raise alpha"):
        assert (OutlierDetector().fit_predict(np.arange(20.0) ** 4) == 1).all()


def test_explanations_name_the_column_and_the_neighbours():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(900, 4)) * [1, 1e3, 1e-3, 1], columns=list("abcd"))
    table.iloc[:3] = [0, 0, 0.012, 0]
    table.iloc[3] = [0, 0, 0.011, 0]
    model = OutlierDetector().fit(table)
    why = model.explain(table.iloc[:1, ::-1])
    assert why.shares[0, 2] > 0.8 and why.shares.sum() == pytest.approx(1)
    assert abs(why.expected[0, 2]) < 0.004
    assert why.neighbors[0, 0] == 3 and not {0, 1, 2} & set(why.neighbors[0])


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="alpha"):
        OutlierDetector(5).fit([0, 1])
    with pytest.raises(ValueError, match="row 1"):
        OutlierDetector(0.5).fit([0, 1, 2]).predict([0, math.nan])


def test_beats_an_isolation_forest_on_contaminated_tables(reference_path, monkeypatch):
    monkeypatch.setenv("TORCHDENSITY_DATA", str(reference_path("outliers.npz").parent))
    gains = []
    for name in ("glass", "vertebral", "wbc", "letter", "pima"):
        X, odd = outlier_tables.table(name)
        models = OutlierDetector(), IsolationForest(random_state=0)
        ours, theirs = (roc_auc_score(odd, -model.fit(X).score_samples(X)) for model in models)
        gains.append(ours - theirs)
    assert np.mean(gains) > 0.02
