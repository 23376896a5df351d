"""Embeddings as they are stored: list columns, folders of parts, and identifiers beside them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from brute_force import log_density
from fixtures.command import refused, run

import torchdensity as td

VECTORS = np.random.default_rng(0).normal(size=(33, 4)).astype(np.float32)
EXPECTED = log_density(VECTORS, VECTORS, 2.0)[0].numpy()


def write_part(number, vectors=None, kind=None, **columns):
    rows = range(3 * number, 3 * number + 3)
    vectors = VECTORS[rows].tolist() if vectors is None else vectors
    table = {"id": rows, "vector": pa.array(vectors, kind or pa.list_(pa.float32()))} | columns
    order = sorted(table, reverse=number % 2)
    pq.write_table(pa.table(table).select(order), f"parts/part-{number}.parquet")


@pytest.fixture(autouse=True)
def _parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("parts").mkdir()
    Path("parts/_SUCCESS").touch()
    for number in range(11):
        write_part(number)


@pytest.mark.parametrize("columns", ["--columns vector", ""])
def test_a_folder_of_list_columns(columns):
    write_part(4, kind=pa.list_(pa.float32(), 4), id=pa.array([12, 13, 14], pa.int32()))
    write_part(5, kind=pa.large_list(pa.float32()))
    run(f"fit parts {columns} --bandwidth 2 --out model")
    assert td.load("model").data_.numpy().tobytes() == VECTORS.tobytes()
    run("score model parts --keep id --out s.csv --batch-rows 2")
    scores = pd.read_csv("s.csv")
    assert scores["id"].tolist() == list(range(33))
    np.testing.assert_allclose(scores["log_density"], EXPECTED, atol=1e-4)


def test_several_files_keep_their_order_and_match_an_array():
    np.save("bank.npy", VECTORS)
    run("fit bank.npy --bandwidth 2 --out model")
    run("score model parts/part-3.parquet parts/part-0.parquet --keep vector --out s.parquet")
    scores, rows = pq.read_table("s.parquet"), [9, 10, 11, 0, 1, 2]
    assert scores["vector"].to_pylist() == VECTORS[rows].tolist()
    np.testing.assert_allclose(scores["log_density"], EXPECTED[rows], atol=1e-4)


def test_a_missing_vector_keeps_its_row():
    run("fit parts --bandwidth 2 --out model")
    write_part(0, [None, VECTORS[1].tolist(), [1, None, 1, 1]])
    run("score model parts --out s.npy")
    np.testing.assert_allclose(np.load("s.npy")[:3], [np.nan, EXPECTED[1], np.nan], atol=1e-4)


def test_clusters_of_text_parts():
    Path("a.csv").write_text("name,x\na,0\nb,\nc,10\n")
    Path("b.tsv").write_text("X\tname\n11\td\n")
    run("cluster a.csv b.tsv --keep name --bandwidth 1 --out c.csv")
    assert Path("c.csv").read_text() == "name,cluster\na,1\nb,\nc,0\nd,0\n"


@pytest.mark.parametrize(
    "spoil, message",
    [
        ({"vectors": [[0] * 4, [0] * 3, [0] * 5]}, ": row 2, column 'vector' has 3 values"),
        ({"vectors": [[0] * 5] * 3}, ": row 1, column 'vector' has 5 values"),
        ({"vectors": [None, [0] * 4, [0, np.inf, 0, 0]]}, ": row 3, column 'vector' is infinite"),
        ({"vector": [1.0, 2.0, 3.0]}, ", column 'vector'"),
    ],
)
def test_a_bad_part_is_named_with_its_row(spoil, message):
    run("fit parts --bandwidth 2 --out model")
    write_part(7, **spoil)
    assert "part-7.parquet" + message in refused("fit parts --out other")
    assert "part-7.parquet" + message in refused("score model parts --out s.csv")


def test_mismatched_parts():
    run("fit parts --bandwidth 2 --out model")
    write_part(7, id=list("abc"), extra=[1, 2, 3])
    assert "part-7.parquet: column 'id' holds" in refused("score model parts --keep id --out s.csv")
    assert "part-7.parquet has the columns 'extra'" in refused("fit parts --out other")
    pq.write_table(pa.table({"id": [1]}), "parts/part-7.parquet")
    assert "part-7.parquet has no column 'vector'" in refused("score model parts --out s.csv")


def test_no_row_is_read_twice():
    assert "given twice" in refused("fit parts parts/part-1.parquet --out model")
    assert "read as a part" in refused("cluster parts --out parts/labels.csv")


def test_identifiers_and_excluded_columns_are_not_fitted():
    count = np.arange(33)
    columns = {"n": count + 1, "userId": count * 7, "year": count + 1990, "x": count / 2, "paid": 3}
    pd.DataFrame(columns).to_csv("t.csv", index=False)
    assert "'n', 'userId' for row identifiers" in run("fit t.csv --bandwidth 1 --out model")
    assert list(td.load("model").feature_names_in_) == ["year", "x", "paid"]
    run("fit t.csv --bandwidth 1 --exclude Year,paid --out model")
    assert list(td.load("model").feature_names_in_) == ["x"]
    run("fit t.csv --bandwidth 1 --columns n --out model")
    assert "no column 'yaer'" in refused("fit t.csv --exclude yaer --out model")
