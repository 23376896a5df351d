"""Result tables, written a batch at a time to a draft that replaces the output at the end."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from torchdensity.cli import cells
from torchdensity.cli.cells import Cells
from torchdensity.cli.messages import quoted
from torchdensity.serialization import replacing


class _Writer(Protocol):
    def write_table(self, table: pa.Table) -> None: ...

    def close(self) -> None: ...


def _inert(text: Cells) -> Cells:
    """With an apostrophe before whatever a spreadsheet would run as a formula."""
    formula = pc.and_not(
        pc.match_substring_regex(text, "^([\\s\\pZ]*[-+=@\uff0d\uff0b\uff1d\uff20]|[\t\r])"),
        pc.match_substring_regex(text, r"^ *[-+](([\d.,]*\d\.?)([eE][-+]?\d+)?)? *$"),
    )
    return pc.if_else(formula, pc.utf8_replace_slice(text, 0, 0, "'"), text)


class _TextWriter:
    def __init__(self, file: BinaryIO, schema: pa.Schema, separator: str = ",") -> None:
        for field in schema:
            if pa.types.is_nested(field.type) or cells.is_vector(field.type):
                raise ValueError(f"column {quoted(field.name)} holds {field.type}; write .parquet")
        self._file, self._separator = file, separator
        header = io.StringIO()
        names = _inert(pa.array(schema.names)).to_pylist()
        csv.writer(header, delimiter=separator).writerow(names)
        file.write(header.getvalue().removesuffix("\r\n").encode() + b"\n")

    def write_table(self, table: pa.Table) -> None:
        columns, quoting = [], "none"
        for column in map(cells.decoded, table.columns):
            if "binary" in str(column.type):
                column = column.cast(pa.string())
            if cells.is_text(column.type):
                column = _inert(column)
                # Arrow quotes all text or none, and kept numbers are text.
                if pc.any(pc.match_substring_regex(column, '[,;"\t\r\n]')).as_py():
                    quoting = "needed"
            columns.append(column)
        options = pyarrow.csv.WriteOptions(
            include_header=False, delimiter=self._separator, quoting_style=quoting
        )
        lines = io.BytesIO()
        # Arrow writes uninitialised memory for a table that starts with an empty chunk.
        for batch in pa.table(columns, table.column_names).to_batches():
            if len(batch):
                pyarrow.csv.write_csv(batch, lines, options)
        lone_gaps = len(columns) == 1 and columns[0].null_count
        # Readers skip an empty line, which would shift every later row.
        self._file.write(
            re.sub(rb"(?m)^\n", b'""\n', lines.getvalue()) if lone_gaps else lines.getbuffer()
        )

    def close(self) -> None:
        self._file.flush()


class _ArrayWriter:
    """float64, (M,) or (M, columns), with NaN for a missing value."""

    def __init__(self, file: BinaryIO, schema: pa.Schema) -> None:
        for field in schema:
            if not (cells.is_number(field.type) or field.type == pa.bool_()):
                raise ValueError(
                    f".npy holds only numbers, and column {quoted(field.name)} is {field.type}; "
                    "write .csv or .parquet"
                )
        self._file, self._rows = file, 0
        self._tail = () if len(schema) == 1 else (len(schema),)
        self._write_header()

    def _write_header(self) -> None:
        # NumPy pads the header so that the row count can grow in place.
        header = {"descr": "<f8", "fortran_order": False, "shape": (self._rows, *self._tail)}
        self._file.seek(0)
        np.lib.format.write_array_header_1_0(self._file, header)

    def write_table(self, table: pa.Table) -> None:
        columns = [column.cast(pa.float64()).to_numpy() for column in table.columns]
        self._file.write(np.stack(columns, axis=1, dtype="<f8").tobytes())
        self._rows += len(table)

    def close(self) -> None:
        self._write_header()


def _parquet_writer(file: BinaryIO, schema: pa.Schema) -> _Writer:
    # Scores hardly repeat, so a dictionary or compression of them is wasted time.
    repetitive = [field.name for field in schema if not pa.types.is_floating(field.type)]
    codecs = dict.fromkeys(repetitive, "snappy")
    return pyarrow.parquet.ParquetWriter(
        file, schema, use_dictionary=repetitive, compression=codecs
    )


_WRITERS: dict[str, Callable[[BinaryIO, pa.Schema], _Writer]] = {
    ".csv": _TextWriter,
    ".tsv": lambda file, schema: _TextWriter(file, schema, "\t"),
    ".parquet": _parquet_writer,
    ".pq": _parquet_writer,
    ".npy": _ArrayWriter,
}


@contextmanager
def result_table(path: Path, schema: pa.Schema) -> Iterator[Callable[[list[Cells]], None]]:
    """A function that appends columns. What the format cannot hold is refused before any work."""
    if path.suffix.lower() not in _WRITERS:
        raise ValueError(f"--out {path} must end in .csv, .tsv, .parquet or .npy")
    with replacing(path) as draft, draft.open("wb") as file:
        writer = _WRITERS[path.suffix.lower()](file, schema)
        try:
            # Each batch is written while the next is read and scored.
            with ThreadPoolExecutor(1) as background:
                pending = background.submit(lambda: None)

                def write(columns: list[Cells]) -> None:
                    nonlocal pending
                    pending.result()
                    pending = background.submit(
                        writer.write_table, pa.table(columns, schema=schema)
                    )

                yield write
                pending.result()
        finally:
            writer.close()
