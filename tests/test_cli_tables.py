"""Tables as people save them give the clean result, or a message naming the cause."""

import csv
import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from brute_force import log_density
from fixtures.command import refused, run
from hypothesis import given
from hypothesis import strategies as st

from torchdensity.serialization import load

CLEAN = "x,y,name\n0.5,1.25,a\n-2,3.5,b\n4.75,0,c\n"
POINTS = np.array([[0.5, 1.25], [-2, 3.5], [4.75, 0]])


def expected(queries):
    return log_density(np.array(queries, float), POINTS, 2.0)[0].numpy()


@pytest.fixture(autouse=True)
def _model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("clean.csv").write_text(CLEAN)
    run("fit clean.csv --bandwidth 2 --out model")


SAME = {
    "tabs": (CLEAN.replace(",", "\t"), ""),
    "semicolons": (CLEAN.replace(",", ";"), ""),
    "decimal commas": (CLEAN.replace(",", ";").replace(".", ","), ""),
    "quoted decimal commas": ('x,y\n"0,5","1,25"\n-2,"3,5"\n"4,75",0\n', ""),
    "byte-order mark": ("\ufeff" + CLEAN, ""),
    "windows lines": (CLEAN.replace("\n", "\r\n"), ""),
    "blank lines": ("\n" + CLEAN.replace("\n", "\n\n") + "  \n", ""),
    "empty rows": (CLEAN.replace("b\n", "b\n,,\n") + ",,\n", "--drop-empty-rows"),
    "title": ("Survey, 2024\n\n" + CLEAN, ""),
    "padded title": ("Survey,,\n,,\n" + CLEAN, ""),
    "wide title": ("Survey,north,2024\n" + CLEAN, "--skip-rows 1"),
    "case and padding": (CLEAN.replace("x,y", " X , Y").replace(",", " , "), ""),
    "row numbers": (",x,y\n0,0.5,1.25\n1,-2,3.5\n2,4.75,0\n", ""),
    "signs": (CLEAN.replace("-", "\u2212").replace("0.5", "+5E-1"), ""),
    "no header": ("0.5,1.25\n-2,3.5\n4.75,0", ""),
    "spaces": (CLEAN.replace(",", " "), "--separator space"),
    "utf-16": (CLEAN.encode("utf-16"), "--encoding utf-16"),
    "cp1252": (CLEAN.replace("name", "né").encode("cp1252"), "--encoding cp1252"),
}


def write(content, name="t.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize("content, options", SAME.values(), ids=SAME)
def test_same_as_the_clean_file(content, options):
    write(content)
    run(f"fit t.csv --out other {options}")
    assert load("other").data_.tolist() == POINTS.tolist()
    run(f"score model t.csv --out s.npy {options}")
    np.testing.assert_allclose(np.load("s.npy"), expected(POINTS))


REFUSED = {
    "stray word": (CLEAN.replace("3.5", "tall"), "row 2, column 'y': 'tall' is not a number"),
    "stray word first": (CLEAN.replace("0.5", "?"), "row 1, column 'x': '?' is not a number"),
    "infinity": (CLEAN.replace("3.5", "inf"), "row 2, column 'y' is infinite"),
    "thousands or decimals": ("x;y\n1,250;2\n3,500;4\n", "--decimal comma"),
    "points among commas": ("x;y\n1,5;2\n1.234,5;4\n", "row 2, column 'x'"),
    "currency": ("x,y\n$5,1\n$6,2\n", "currency"),
    "long row": (CLEAN.replace(",b", ",b,7"), "row 2, '-2,3.5,b,7', has 4 cells"),
    "short first row": (CLEAN.replace(",1.25,a", ""), "row 1, '0.5', has 1 cell"),
    "open quote": (CLEAN.replace(",a", ',"a') + "1,2,d\n", "left open"),
    "utf-16": (CLEAN.encode("utf-16"), "--encoding"),
    "late bad byte": (CLEAN.encode() + b"1,2,a\n" * 5000 + b"1,2,\xe9\n", "--encoding"),
    "empty": ("", "is empty"),
    "same name twice": ("x,y,x\n1,2,3\n", "2 columns named 'x'"),
    "numbered header": ("0,1\n0.5,1.25\n", "--no-header"),
    "data with text, no header": (CLEAN.partition("\n")[2], "--no-header"),
    "endless line": ("x,y\n" + "1" * 2**22, "limit"),
}


@pytest.mark.parametrize("content, message", REFUSED.values(), ids=REFUSED)
def test_refused_with_the_cause(content, message):
    write(content)
    assert message in refused("fit t.csv --out other")
    assert message in refused("score model t.csv --out s.csv")
    assert sorted(path.name for path in Path().iterdir()) == ["clean.csv", "model", "t.csv"]


def test_a_stray_word_far_down_is_found():
    write("x,y\n" + "1.5,2.5\n" * 300_000 + "1.5,oops\n")
    assert "row 300,001, column 'y'" in refused("fit t.csv --out other")
    assert "row 300,001, column 'y'" in refused("score model t.csv --out s.csv --batch-rows 70000")


def test_missing_values_keep_their_rows():
    write("x,y\n1,NA\n1,2\n,\n-999,3\n n/a ,1\n")
    said = run("score model t.csv --out s.csv --missing -999")
    assert "4 rows with a missing value" in said and "--drop-empty-rows" in said
    scores = pd.read_csv("s.csv")["log_density"]
    np.testing.assert_allclose(scores, [np.nan, *expected([[1, 2]]), np.nan, np.nan, np.nan])
    assert "Left out 4 rows" in run("fit t.csv --out other --bandwidth 1 --missing -999")


def test_a_header_alone_scores_no_rows():
    write("x,y\n")
    run("score model t.csv --out s.csv --keep x")
    assert Path("s.csv").read_text() == "x,log_density\n"
    assert "no values" in refused("fit t.csv --out other")


def test_binary_and_compressed_tables():
    frame = pd.DataFrame({"y": POINTS[:, 1], "tag": pd.Categorical(list("aba")), "X": POINTS[:, 0]})
    frame.to_parquet("t.parquet")
    np.save("plain.npy", POINTS)
    np.save("fortran.npy", np.asfortranarray(POINTS).astype(">f4"))
    np.save("named.npy", frame[["y", "X"]].to_records(index=False))
    write(gzip.compress(CLEAN.encode()), "t.csv.gz")
    write(CLEAN, "odd [1]*'.CSV")
    for name in ("t.parquet", "plain.npy", "fortran.npy", "named.npy", "t.csv.gz", "odd [1]*'.CSV"):
        run(f'score model "{name}" --out s.npy --batch-rows 2')
        np.testing.assert_allclose(np.load("s.npy"), expected(POINTS))
    run("score model t.parquet --out s.tsv --keep tag")
    assert pd.read_csv("s.tsv", sep="\t")["tag"].tolist() == list("aba")


def test_bad_binary_tables():
    write(CLEAN, "t.parquet")
    assert "not Parquet" in refused("score model t.parquet --out s.csv")
    np.save("t.npy", np.array([{}], object))
    assert "not a .npy array of numbers" in refused("score model t.npy --out s.csv")
    np.save("t.npy", np.zeros((2, 3)))
    assert "has 2 features, not the 3" in refused("score model t.npy --out s.csv")
    run("score model t.npy --out s.csv --columns 3,1")
    np.save("t.npy", np.zeros((1, 70_000)))
    assert "the limit is 65,536" in refused("fit t.npy --out other")


def test_kept_text_stays_text():
    cells = ["=1+1", "@SUM(A1)", "-2.5", "007", 'a "b", c\nd', "+x", "NA"]
    with open("t.csv", "w", newline="") as file:
        csv.writer(file).writerows([["x", "y", '=a,"b"'], *([0, 0, cell] for cell in cells)])
    keep = """--keep '"=a,""b\"\"\"'"""
    run(f"score model t.csv --out s.csv {keep}")
    with open("s.csv", newline="") as file:
        written = [row[0] for row in csv.reader(file)]
    assert written == ['\'=a,"b"', "'=1+1", "'@SUM(A1)", *cells[2:5], "'+x", "NA"]
    run(f"score model t.csv --out s.parquet {keep}")
    assert pq.read_table("s.parquet")['=a,"b"'].to_pylist() == cells
    assert "holds only numbers" in refused(f"score model t.csv --out s.npy {keep}")


def test_a_kept_column_never_hides_a_result():
    write("x,y,log_density\n0,0,old\n")
    run("score model t.csv --out s.csv --keep log_density")
    assert list(pd.read_csv("s.csv")) == ["input_log_density", "log_density"]


@given(
    rows=st.lists(st.tuples(*[st.none() | st.floats(-50, 50)] * 2), min_size=1, max_size=12),
    formats=st.tuples(*[st.sampled_from(["csv", "parquet"])] * 2),
    batch=st.integers(1, 13),
)
def test_one_row_out_for_each_row_in(rows, formats, batch):
    points = np.array(rows, float)
    frame = pd.DataFrame({"y": points[:, 1], "id": range(len(rows)), "x": points[:, 0]})
    getattr(frame, f"to_{formats[0]}")(f"t.{formats[0]}", index=False)
    run(f"score model t.{formats[0]} --out s.{formats[1]} --keep id --batch-rows {batch}")
    result = getattr(pd, f"read_{formats[1]}")(f"s.{formats[1]}")
    assert result["id"].astype(int).tolist() == list(range(len(rows)))
    scores = np.where(np.isnan(points).any(1), np.nan, expected(np.nan_to_num(points)))
    np.testing.assert_allclose(result["log_density"], scores)


def test_memory_does_not_grow_with_the_file(monkeypatch):
    """Arrow's live bytes at each write, for a file that is one row group."""
    points = np.random.default_rng(0).normal(size=(2, 500_000))
    pq.write_table(pa.table(list(points), ["x", "y"]), "t.parquet")
    held, write_table = [], pq.ParquetWriter.write_table

    def watched(writer, table):
        held.append(pa.total_allocated_bytes())
        write_table(writer, table)

    monkeypatch.setattr(pq.ParquetWriter, "write_table", watched)
    run("score model t.parquet --out s.parquet --batch-rows 10000")
    assert len(held) == 50 and held[-2] - held[20] < points.nbytes / 8


@pytest.mark.parametrize("name, features, gaps", [("penguins", 5, 2), ("penguins_raw", 7, 14)])
def test_penguins_as_they_are(reference_path, name, features, gaps):
    path = reference_path(f"{name}.csv")
    said = run(f"fit {path} --bandwidth scott --out other")
    numeric = pd.read_csv(path).select_dtypes("number")
    assert all(repr(column) in said for column in numeric) and f"Left out {gaps} rows" in said
    run(f"score other {path} --out s.csv")
    scores, data = pd.read_csv("s.csv")["log_density"], numeric.dropna()
    assert scores.isna().equals(numeric.isna().any(axis=1))
    scott = data.std().to_numpy() * len(data) ** (-1 / (features + 4))
    reference = log_density(data.to_numpy(), data.to_numpy(), scott)[0]
    np.testing.assert_allclose(scores.dropna(), reference)
