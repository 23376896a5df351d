"""Rows are never lost: each data row gets one result, or the command stops with line and cause."""

import csv
import datetime
import io
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from fixtures.command import refused, run
from hypothesis import given, settings
from hypothesis import strategies as st

import torchdensity as td
from torchdensity.cli import answers
from torchdensity.cli.commands import commands


@pytest.fixture(autouse=True)
def _model(tmp_path, monkeypatch):
    """A standard normal in two unnamed columns, so that a score says which row it is of."""
    monkeypatch.chdir(tmp_path)
    td.save(td.KernelDensity(1.0).fit([[0.0, 0.0]]), "model")


def normal(rows):
    return -0.5 * np.square(np.array(rows, float).reshape(-1, 2)).sum(1) - np.log(2 * np.pi)


def scores_of(text, options=""):
    Path("t.csv").write_bytes(text.encode())
    run(f"score model t.csv --out s.npy {options}")
    return np.load("s.npy")


def refusal_of(text, options=""):
    Path("t.csv").write_bytes(text.encode())
    return refused(f"score model t.csv --out s.npy {options}")


def test_integers_beside_text_are_data_when_the_text_recurs():
    scores = scores_of("1,5,red\n2,6,blue\n3,7,red\n9,9,blue\n")
    np.testing.assert_allclose(scores, normal([1, 5, 2, 6, 3, 7, 9, 9]))


@pytest.mark.parametrize("first", ["1,5,ann", "?,5,ann", "NA,NA,ann", ",,ann", "oops,1.5,ann"])
def test_a_first_row_that_could_be_data_is_a_question(first):
    assert "line 1: cannot tell" in refusal_of(f"{first}\n2,6,bob\n3,7,cy\n")


def test_numbers_can_name_columns():
    np.testing.assert_allclose(scores_of("x,2021\n1,2\n3,4\n"), normal([1, 2, 3, 4]))
    np.testing.assert_allclose(scores_of("2020,2021\n1,2\n", "--columns 2021,2020"), normal([1, 2]))


def test_an_empty_first_row_keeps_its_place():
    gap = [np.nan, np.nan]
    np.testing.assert_allclose(scores_of(",\n1,1\n,\n2,2\n"), normal([gap, [1, 1], gap, [2, 2]]))


@pytest.mark.parametrize(
    "body",
    [
        '1,"5 inch,0\n2,6 inch,1\n3,7 inch",2\n4,8,3\n',
        '1,"5 inch,0\r2,"6 inch,1\r4,8,3\r',
        '1,a,"0\n2,b,1\nthe end\n',
        '1,"5 inch,0\n2,6 inch,1\n',
    ],
)
def test_a_stray_quote_is_an_error_naming_its_line(body):
    message = refusal_of("x,size,y\n\n0,small,0\n" + body, "--columns x,y")
    assert "line 4: row 2" in message and "quote" in message


def test_cells_may_span_lines():
    text = 'x,y,note\n1,2,"two\nlines"\n3,4,"a\nb, c, d\ne"\n'
    np.testing.assert_allclose(scores_of(text), normal([1, 2, 3, 4]))
    assert "line 7: row 3, column 'y'" in refusal_of(text + "5,oops,\n")
    address = 'x,y,note\n1,2,"Ann\n12 High St, Leeds, UK"\n'
    assert "--trust-quotes" in refusal_of(address)
    np.testing.assert_allclose(scores_of(address, "--trust-quotes"), normal([1, 2]))


@pytest.mark.parametrize("cell", ["a" * 200_000, "1" * 200_000 + "x"], ids=["letters", "digits"])
def test_a_long_cell_is_read(cell):
    np.testing.assert_allclose(scores_of(f"x;y;note\n1;2;b\n3;4;{cell}\n"), normal([1, 2, 3, 4]))


NUMBERS = st.none() | st.integers(-9, 9) | st.sampled_from([0.5, -2.25])
WORDS = st.sampled_from(["red", "blue", "", "NA", '"5 inch', '7 inch"', "a,b;c", "two\nlines"])


@settings(max_examples=150)
@given(
    rows=st.lists(st.tuples(NUMBERS, NUMBERS, WORDS), min_size=1, max_size=6),
    order=st.permutations(range(3)),
    header=st.sampled_from(["", "names", "title"]),
    separator=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    careless=st.booleans(),
)
def test_one_result_for_each_row_or_a_message(rows, order, header, separator, ending, careless):
    lines = [["x", "y", "note"]] * bool(header) + [
        ["" if v is None else v for v in r] for r in rows
    ]
    lines = [[line[column] for column in order] for line in lines]
    text = io.StringIO("Survey" + ending if header == "title" else "", newline="")
    text.seek(0, io.SEEK_END)
    for line in lines:
        if careless and any('"' in str(cell) for cell in line):
            text.write(separator.join(map(str, line)) + ending)
        else:
            csv.writer(text, delimiter=separator, lineterminator="\r\n").writerow(line)
            text.seek(text.tell() - 2)
            text.truncate()
            text.write(ending)
    Path("t.csv").write_bytes(text.getvalue().encode())
    columns = "x,y" if header else f"{order.index(0) + 1},{order.index(1) + 1}"
    result = CliRunner().invoke(
        commands, f"score model t.csv --out s.npy --columns {columns}", catch_exceptions=False
    )
    if result.exit_code:
        assert careless or not header, result.stderr
        assert result.stderr.splitlines()[-1].startswith("Error: t.csv")
    else:
        np.testing.assert_allclose(np.load("s.npy"), normal([row[:2] for row in rows]))


def test_only_numbers_may_start_with_a_sign():
    cells = ["-E5", "-.E5", "+e1", "-1,E5", "\u00a0=A1", "\uff1dA1", "-1E5", "-1,5", "+.5", "-"]
    pd.DataFrame({"x": 0, "y": 0, "note": cells}).to_csv("t.csv", index=False)
    run("score model t.csv --out s.csv --keep note")
    assert list(pd.read_csv("s.csv")["note"]) == ["'" + c for c in cells[:6]] + cells[6:]


def test_one_word_in_two_encodings_is_one_class():
    spellings = [unicodedata.normalize(form, "café") for form in ("NFC", "NFD")]
    pd.DataFrame({"x": [0, 1, 5], "kind": [*spellings, "tea"]}).to_csv("t.csv", index=False)
    run("fit t.csv --label kind --bandwidth 1 --out other")
    assert td.load("other").classes_.tolist() == [spellings[0], "tea"]


def test_measurements_are_not_classes():
    Path("t.csv").write_text("x,y\n1,0.13\n2,0.57\n4,0.91\n")
    assert "continuous values" in refused("fit t.csv --label y --out other")


def test_a_row_of_totals_is_not_fitted():
    Path("t.csv").write_text("name,x\na,1\nb,2.5\nc,4\nTotal,7.5\n")
    assert "line 5: row 4 is the total" in refused("fit t.csv --out other")


@pytest.mark.parametrize(
    "value", [datetime.date(2024, 1, 2), datetime.timedelta(3), datetime.time(12, 30)], ids=str
)
@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_dates_and_durations_are_refused_by_name(value, kind):
    frame = pd.DataFrame({"x": [1.0, 2.5], "when": [value] * 2})
    getattr(frame, f"to_{kind}")(f"t.{kind}", index=False)
    for line in ("fit", "score model"):
        message = refused(f"{line} t.{kind} --columns x,when --out {len(line)}.pq")
        assert "column 'when'" in message and "such as days" in message
    assert "Not using 'when'" in run(f"fit t.{kind} --bandwidth 1 --out other")


def test_many_classes_are_scored_a_few_rows_at_a_time(monkeypatch):
    centres = np.arange(50.0)
    td.save(td.KNeighborsClassifier(1).fit(centres[:, None], np.arange(50)), "other")
    np.save("t.npy", np.tile(centres, 4)[:, None])
    monkeypatch.setattr(answers, "_RESULT_CELLS", 51 * 25)
    run("score other t.npy --out s.parquet")
    assert pq.ParquetFile("s.parquet").num_row_groups == 8
    run("score other t.npy --out t.parquet --no-probabilities")
    expected = pa.table({"class": np.tile(np.arange(50), 4)})
    assert pq.read_table("t.parquet") == expected == pq.read_table("s.parquet", columns=["class"])


def test_leaving_on_an_error_while_the_file_is_being_read():
    Path("t.csv").write_text("x,y\n1,oops\n" + "1.5,2.5\n" * 1_000_000, "cp1252")
    line = "-m torchdensity.cli score model t.csv --columns x,y --encoding cp1252 --out s.csv"
    command = [sys.executable, *line.split(), "--batch-rows", "9"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.strip().endswith("--skip-rows")
