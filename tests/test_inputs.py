"""Whatever the container, values keep their meaning or are refused with the cause."""

import datetime as dt
import decimal
import enum
import fractions
import pickle
import subprocess
import sys
import tracemalloc
import uuid

import numpy as np
import pandas as pd
import pint
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stand_in import stand_in

import torchdensity as td
from torchdensity._runtime.arguments import nan_if_no_such_row, row_indices
from torchdensity._runtime.categorical import as_codes, from_codes
from torchdensity._runtime.masks import read_mask, without_padding
from torchdensity._runtime.tables import per_column
from torchdensity._runtime.tensors import as_float_tensor
from torchdensity.estimators import classifier
from torchdensity.estimators.base import Estimator

TABLES = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "batch": pa.record_batch,
}
A, B = [0.0, 1.0, 3.0], [10.0, 20.0, 40.0]
# log((exp(-1) + 1 + exp(-4)) / (3 * 2 pi * 10)), at (1, 20) with bandwidths (1, 10).
AT_THE_MIDDLE = -4.912512
UNITS = pint.UnitRegistry()


@pytest.fixture(params=TABLES)
def table(request):
    return TABLES[request.param]


def density():
    return td.KernelDensity([1.0, 10.0])


@pytest.mark.parametrize("other", TABLES.values(), ids=TABLES)
def test_columns_match_by_label_between_any_two_containers(table, other):
    data, query = table({"a": A, "b": B}), other({"note": ["x"], "b": [20], "a": [1]})
    assert density().fit(data).score(query) == pytest.approx(AT_THE_MIDDLE)
    value = td.functional.kde_log_prob(query, data, [1.0, 10.0])
    assert value.item() == pytest.approx(AT_THE_MIDDLE)
    grown = density().fit(data).partial_fit(query)
    assert grown.data_[-1].tolist() == [1, 20]


@pytest.mark.parametrize(
    "labels",
    [
        ("a", "b"),
        (2020, 2021),
        (0, 1),
        (1, 0),
        ("a", 1),
        (("x", 1), ("x", 2)),
        pd.date_range("2020", periods=2),
    ],
    ids=str,
)
def test_labels_of_any_type_match_in_tables_and_rows(labels, tmp_path):
    a, b = labels
    td.save(density().fit(pd.DataFrame({a: A, b: B})), tmp_path / "model")
    model, row = td.load(tmp_path / "model"), pd.Series({b: 20, a: 1})
    for query in (row, [row], row.to_frame().T):
        assert model.score(query) == pytest.approx(AT_THE_MIDDLE)
    with pytest.raises(ValueError, match="lacks the columns"):
        model(pd.DataFrame({b: [20], "other": [1]}))


def test_columns_that_nobody_named_go_by_position():
    named, unnamed = pd.DataFrame({"a": A, "b": B}), pd.DataFrame(np.c_[A, B])
    for data, query in ((named, unnamed), (unnamed, named)):
        assert density().fit(data).score(query[1:2]) == pytest.approx(AT_THE_MIDDLE)
    with pytest.raises(ValueError, match="3 features"):
        density().fit(unnamed)(pd.DataFrame(np.ones((1, 3))))


@pytest.mark.parametrize(
    "value", [dt.date(2020, 1, 1), dt.datetime(2020, 1, 1), dt.time(12), dt.timedelta(1)], ids=repr
)
def test_dates_and_durations_are_refused_with_the_column_and_the_cure(table, value):
    data = table({"a": A, "when": [value] * 3})
    fitted = density().fit(table({"a": A, "when": B}))
    for use in (density().fit, fitted, td.functional.entropy):
        with pytest.raises(TypeError, match=r"'when'.*dates.*convert"):
            use(data)
    with pytest.raises(TypeError, match=r"sample_weight.*dates.*convert"):
        density().fit(np.c_[A, B], sample_weight=data["when"])


@pytest.mark.parametrize(
    "values",
    [
        np.array(A) * UNITS.km,
        [1 * UNITS.km, 5 * UNITS.m],
        [np.array(A) * UNITS.km, np.array(A) * UNITS.m],
        pd.DataFrame({"a": pd.Series([1 * UNITS.km, 5 * UNITS.m], dtype=object)}),
    ],
    ids=["array", "list", "rows", "table"],
)
def test_quantities_are_refused(values):
    with pytest.raises(TypeError, match=r"kilometer.*magnitudes"):
        td.KernelDensity(1.0).fit(values)


def test_a_time_among_numbers_is_refused():
    for values in (
        [1.5, np.timedelta64(1, "ns")],
        np.array([1.5, np.timedelta64(1, "ns")], object),
    ):
        with pytest.raises(TypeError, match="durations"):
            as_float_tensor(values, "X")


def test_numbers_of_any_type_keep_their_value():
    values = [decimal.Decimal("0.5"), fractions.Fraction(1, 4), True, 3, np.float16(2)]
    assert as_float_tensor(values, "X").tolist() == [0.5, 0.25, 1, 3, 2]
    columns = {"units": [decimal.Decimal("0.5")], "flag": [True], "count": [3]}
    for table in TABLES.values():
        assert as_float_tensor(table(columns), "X").tolist() == [[0.5, 1, 3]]


def test_masked_values_are_missing_wherever_they_sit():
    rows = np.ma.masked_equal([[1, 20], [-999, 10]], -999)
    model = density().fit(np.c_[A, B])
    for X in (rows, list(rows), [list(row) for row in rows], rows.astype(object)):
        np.testing.assert_allclose(model.score_samples(X), [AT_THE_MIDDLE, np.nan], rtol=1e-6)
        with pytest.raises(ValueError, match="row 1"):
            density().fit(X)
    with pytest.raises(ValueError, match=r"sample_weight.*row 1"):
        density().fit(np.ones((2, 2)), sample_weight=rows[:, 0])
    for y in (rows[:, 0], list(rows[:, 0]), np.ma.masked_equal(["a", "?"], "?"), ["a", np.nan]):
        with pytest.raises(ValueError, match=r"missing.*row 1"):
            td.KNeighborsClassifier(1).fit([0, 1], y)


def test_a_missing_query_scores_nan(table):
    model = density().fit(table({"a": A, "b": B}))
    columns = {"a": [1, None], "b": [20.0, 10.0]}
    nullable = pd.DataFrame(columns).convert_dtypes()
    for query in (
        table(columns),
        nullable,
        nullable.astype(object),
        nullable.astype({"a": "boolean"}),
    ):
        np.testing.assert_allclose(model.score_samples(query), [AT_THE_MIDDLE, np.nan], rtol=1e-6)
    with pytest.raises(ValueError, match="row 1, column 'a'"):
        density().fit(table(columns))


def _objects(*values):
    return pd.Series(values, dtype=object)


LABELS = {
    "intervals": pd.cut(pd.Series([0.2, 0.9]), [0, 0.5, 1]),
    "intervals of dates": pd.Series(pd.interval_range(pd.Timestamp("2020"), periods=2)),
    "StringDType": np.array(["b", "a"], "T" if hasattr(np.dtypes, "StringDType") else "U"),
    "categorical": pd.Categorical(["low", "high"], ["low", "high"], ordered=True),
    "nullable": pd.array([3, 1], "Int64"),
    "periods": pd.Series(pd.period_range("2020-01", periods=2, freq="M")),
    "zoned": pd.Series(pd.date_range("2020", periods=2, tz="Europe/Paris")),
    "durations": np.array([5, 2], "m8[h]"),
    "huge": np.array([2**64 - 1, 2**64 - 2], "u8"),
    "records": np.array([(1, "a"), (1, "b")], [("n", "i4"), ("s", "U1")]),
    "tuples": _objects(("a", 1), ("a", 2)),
    "dates": [dt.date(2020, 1, 2), dt.date(2020, 1, 1)],
    "times": pa.array([dt.time(1), dt.time(2)]),
    "timedeltas": _objects(pd.Timedelta(1, "ns"), pd.Timedelta(1, "h")),
    "decimals": [decimal.Decimal(1), decimal.Decimal(2)],
    "bytes": _objects(b"\xff", b"\x00"),
    "uuids": [uuid.UUID(int=2), uuid.UUID(int=1)],
    "polars": pl.Series(["b", "a"], dtype=pl.Categorical),
}


@pytest.mark.parametrize("y", LABELS.values(), ids=LABELS)
def test_any_label_fits_predicts_saves_and_loads(y, tmp_path):
    model = td.KNeighborsClassifier(1).fit([0, 1], y)
    td.save(model, tmp_path / "model")
    for each in (model, td.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        predicted = each.predict([0.1, 0.9])
        assert predicted.dtype == np.asarray(y).dtype
        assert repr(predicted.tolist()) == repr(np.asarray(y).tolist())
        assert each.score([0.1, 0.2], y) == 0.5


def test_labels_that_are_code_predict_but_need_a_pickle(tmp_path):
    y = list(enum.Enum("Colour", "RED BLUE"))
    model = td.KNeighborsClassifier(1).fit([0, 1], y)
    assert model.predict([0, 1]).tolist() == y
    with pytest.raises(TypeError, match=r"holds no Colour.*pickle"):
        td.save(model, tmp_path / "model")


@pytest.mark.parametrize("y", [[0.13, 0.57, 0.91], [0, 1, np.inf], _objects(1, 2, 2.5)])
@pytest.mark.parametrize("kind", [td.KNeighborsClassifier, td.KernelDensityClassifier])
def test_a_regression_target_is_not_classes(kind, y):
    with pytest.raises(ValueError, match="continuous"):
        kind(1).fit(A, y)


def test_scoring_against_labels_of_another_type_is_refused():
    with pytest.raises(ValueError, match="labels like"):
        td.KNeighborsClassifier(1).fit([0, 1], [0, 1]).score([0, 1], ["0", "1"])


@pytest.mark.parametrize(
    "values",
    [
        np.broadcast_to(np.int8(0), (2**31, 1)),
        np.broadcast_to(np.int8(0), (2**10, 2**17)),
        torch.zeros(1, 1, dtype=torch.int8).expand(2**40, 1),
        [[0] * 2**17] * 2**10,
        range(2**31),
    ],
    ids=["rows", "features", "tensor", "lists", "range"],
)
def test_input_past_a_limit_is_refused_before_it_is_copied(values):
    model = td.KernelDensity(1.0).fit([[0.0]])
    uses = [td.KernelDensity(1.0).fit, model, lambda X: td.functional.knn(X, X, 1)]
    tracemalloc.start()
    for use in uses:
        with pytest.raises(ValueError, match=r"limit|needs 1 to|expecting"):
            use(values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


@pytest.mark.parametrize("kind", [td.KNeighborsClassifier, td.KernelDensityClassifier])
def test_many_classes_are_predicted_in_slices(kind, monkeypatch):
    model, X = kind(1).fit(np.arange(50.0), np.arange(50)), np.arange(50.0).repeat(2) + 0.1
    whole, sizes = model.predict_proba(X), []
    monkeypatch.setattr(classifier, "_CELLS_AT_ONCE", 50 * 16)
    best = model._best_classes
    monkeypatch.setattr(model, "_best_classes", lambda X: sizes.append(len(X)) or best(X))
    assert (model.predict(X.reshape(50, 2)) == np.arange(50)[:, None]).all() and max(sizes) == 16
    np.testing.assert_allclose(model.predict_proba(X), whole, atol=1e-12)
    with pytest.raises(ValueError, match="row 100"):
        model.predict([*X, np.nan])


def test_no_table_library_is_imported():
    code = (
        "import sys, torchdensity as td; td.KNeighborsClassifier(1).fit([0, 1], ['a', 'b']);"
        "assert not {'pandas', 'polars', 'pyarrow', 'narwhals', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def _read(X, categorical=None, **options):
    model = Estimator()
    points, facts = model._training_points(X, categorical=categorical, **options)
    model._commit(points.device, **facts)
    return model, points


def test_text_and_booleans_are_categories(table):
    columns = {"x": A, "word": ["b", "a", "b"], "flag": [True, False, True]}
    model, points = _read(table(columns))
    assert model.categories_ == {1: ["a", "b"], 2: [False, True]}
    assert points.tolist() == [[0, 1, 1], [1, 0, 0], [3, 1, 1]]
    query = table({"flag": [False] * 3, "x": B, "word": ["new", None, "b"]})
    codes = as_codes(model._query_points(query)[0], model._categories)
    np.testing.assert_array_equal(codes[:, 1], [2, np.nan, 1])
    assert _read(table(columns), numbers_stay=True)[0].categories_ == {1: ["a", "b"]}
    _, facts = model._training_points(table({**columns, "word": ["A", "a", "b"]}), appending=True)
    assert facts["_categories"][1] == ["a", "b", "A"]


def test_declared_categories_count_though_they_never_occur():
    columns = pd.DataFrame({"size": pd.Categorical([3, 3], [7, 3]), "x": [1.0, 2.0]})
    for X in (columns, pa.table(columns)):
        assert _read(X)[0].categories_ == {0: [3, 7]}
    assert _read(pl.DataFrame({"a": ["x"]}, {"a": pl.Enum(["y", "x"])}))[0].categories_ == {
        0: ["x", "y"]
    }


@given(st.lists(st.integers(-(2**40), 2**40), min_size=1, max_size=9))
def test_numbers_named_as_categories_keep_their_values(values):
    model, points = _read(pd.DataFrame({"x": np.float32(0.5), "id": values}), "id")
    codes = as_codes(points, model._categories)
    assert points[:, 1].tolist() == values
    assert codes[:, 1].tolist() == np.unique(values, return_inverse=True)[1].tolist()
    assert torch.equal(from_codes(codes, model._categories), points)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["1.5", "2", "n/a"] * 10, "mostly numbers.*n/a"),
        ([f"id{i}" for i in range(30)], "every row"),
    ],
)
def test_text_that_is_not_categories_is_refused_unless_named(table, words, cause):
    with pytest.raises(ValueError, match=f"'word'.*{cause}"):
        _read(table({"word": words}))
    assert _read(table({"word": words}), ["word"])[0].categories_ == {0: sorted(set(words))}


def test_masks_hold_booleans_or_zeros_and_ones():
    points = torch.tensor([[torch.nan], [2.0], [3.0]])
    assert without_padding(points, read_mask([0, 1, 1], points)).tolist() == [[2], [2], [3]]
    for wrong in ([0, 1, 2], [0.0, 0.0, -np.inf], [True, False]):
        with pytest.raises((TypeError, ValueError), match="mask"):
            read_mask(wrong, points)


def test_a_category_survives_a_change_of_float_type():
    model, _ = _read(np.float32([0.1, 0.2]), [0])
    assert as_codes(model._query_points([0.2, 0.3])[0], model._categories).tolist() == [[1], [2]]
    X = pd.DataFrame({"x": [0.0, 0.0], "code": [3000, 3001]})
    regressor = td.KernelRegressor([1.0, 1e-6], categorical=["code"]).fit(X, [0.0, 1.0]).half()
    np.testing.assert_allclose(regressor.predict(X), [0, 1], atol=1e-3)


def test_settings_for_each_column_match_by_label():
    table = pd.DataFrame({"a": A, "b": B})
    bins, limits = pd.Series({"b": 4, "a": 3}), pd.Series({"b": (0, 40), "a": (0, 3)})
    model = td.HistogramDensity(bins, limits).fit(table)
    assert [edges.tolist() for edges in model.edges_] == [[0, 1, 2, 3], [0, 10, 20, 30, 40]]
    assert td.functional.soft_histogram(table, bins, limits).shape == (3, 4)
    assert td.HistogramDensity(table["a"].quantile([0, 0.5, 1])).fit(table[["a"]]).n_bins_ == (2,)
    assert per_column(table[["b", "a"]].cov(), ["a", "b"], "bandwidth").equals(table.cov())


def test_a_row_number_out_of_range_raises_on_the_host_and_gives_nan_on_a_device():
    for wrong in (3, [0, -4], np.uint8([3]), torch.tensor([3])):
        with pytest.raises(ValueError, match="outside the 3 rows"):
            row_indices(wrong, 3, "exclude", torch.device("cpu"))
    with stand_in("xpu") as mode:
        given = torch.tensor([-3, 2, 3, -4]).to(mode.device)
        with mode.counting() as costs:
            rows = row_indices(given, 3, "exclude", mode.device)
            result = nan_if_no_such_row(rows[:, None] * 1.0, given, 3, axes=1)
        np.testing.assert_array_equal(result.cpu()[:, 0], [0, 2, np.nan, np.nan])
    assert not costs.stalls


def test_lists_compile_into_one_graph():
    def score(query):
        data = torch.tensor([[5.0, 5.0], *zip(A, B, strict=True)])
        return td.functional.kde_log_prob(query, data, [1.0, 10.0], exclude=[0])

    value = torch.compile(score, fullgraph=True, backend="eager")(torch.tensor([[1.0, 20.0]]))
    assert value.item() == pytest.approx(AT_THE_MIDDLE)
