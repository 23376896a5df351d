"""Tables on disk, read a piece at a time through Arrow. Columns are known by position."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from torchdensity._runtime.tensors import MAX_FEATURES
from torchdensity.cli.cells import Notation
from torchdensity.cli.messages import counted, quoted
from torchdensity.cli.text_layout import MAX_LINE_BYTES, TextOptions, find_layout, wrong_encoding

_BATCH_CELLS = 2**21
_BATCH_BYTES = 2**26
_UNREAD_FORMATS = (".xlsx", ".xls", ".ods", ".json", ".jsonl", ".npz", ".pt", ".pkl", ".zip")


class Source(ABC):
    names: list[str]  # "1", "2", ... in a file that gives none
    types: list[pa.DataType]
    named = True
    row_count: int | None = None
    empty_rows = 0  # met in the last pass

    def __init__(self, path: Path, missing: str | None) -> None:
        self.path, self.notation = path, Notation(missing=missing)

    def _set_names(self, names: list[str] | None, width: int) -> None:
        if width > MAX_FEATURES:
            raise ValueError(f"{self.path} has {width:,} columns; the limit is {MAX_FEATURES:,}")
        self.named = names is not None
        self.names = [str(n + 1) for n in range(width)] if names is None else names

    @abstractmethod
    def _pieces(self, columns: list[int], rows: int) -> Iterator[list[Any]]:
        """The columns' cells, in pieces of any convenient length."""

    def batches(
        self, columns: list[int], rows: int | None = None
    ) -> Iterator[tuple[int, dict[int, Any]]]:
        """Each batch's first row number, from 1, and its cells. An empty file gives one batch."""
        columns = sorted(set(columns))
        rows = rows or _BATCH_CELLS // max(2, len(columns))
        schema = pa.schema([(str(column), self.types[column]) for column in columns])
        held, first_row, fresh_bytes = schema.empty_table(), 1, 0
        for piece in self._pieces(columns, rows):
            fresh = pa.table(piece, schema=schema)
            held = pa.concat_tables([held, fresh])
            fresh_bytes += fresh.get_total_buffer_size()
            while len(held) >= rows or (len(held) and fresh_bytes > _BATCH_BYTES):
                batch, held = held.slice(0, rows), held.slice(min(rows, len(held)))
                yield first_row, dict(zip(columns, batch.columns, strict=True))
                first_row, fresh_bytes = first_row + len(batch), 0
        if len(held) or first_row == 1:
            yield first_row, dict(zip(columns, held.columns, strict=True))


class TextSource(Source):
    """Every cell is read as text, so that a kept 007 stays 007 and no type is guessed."""

    def __init__(self, path: Path, missing: str | None, options: TextOptions) -> None:
        super().__init__(path, missing)
        self._options, self._layout = options, find_layout(path, options)
        self._set_names(self._layout.names, self._layout.width)
        self.types = [pa.string()] * self._layout.width
        self.notation = Notation(self._layout.decimal_comma, missing)

    def _blocks(self) -> Iterator[pa.RecordBatch]:
        layout, keys = self._layout, [str(n) for n in range(self._layout.width)]
        ragged = []

        def on_ragged(row: Any) -> str:
            if not row.text.replace(layout.separator, "").strip():
                return "skip"
            ragged.append(row)
            return "error"

        reading = pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=MAX_LINE_BYTES,
            skip_rows=layout.lines_before_data,
            column_names=keys,
            encoding=self._options.encoding,
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=layout.separator,
            newlines_in_values=True,
            # With one column, an empty line is how spreadsheets write a missing value.
            ignore_empty_lines=layout.width > 1,
            invalid_row_handler=on_ragged,
        )
        as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()))
        try:
            with pyarrow.csv.open_csv(self.path.absolute(), reading, parsing, as_text) as reader:
                yield from reader
        except (OSError, pa.ArrowInvalid, UnicodeError) as error:
            if ragged:
                raise self._ragged(ragged[0]) from None
            if isinstance(error, UnicodeError) or "UTF8" in str(error):
                raise wrong_encoding(self.path, self._options.encoding) from None
            if "straddl" in str(error):
                raise ValueError(
                    f"{self.path} has a row over the limit of {MAX_LINE_BYTES:,} bytes; "
                    "is a quote left open?"
                ) from None
            # Arrow's words for a header with nothing under it.
            if "Empty CSV file" not in str(error) and "Could not skip" not in str(error):
                raise ValueError(f"cannot read {self.path}: {error}") from None

    def _ragged(self, row: Any) -> ValueError:
        return ValueError(
            f"{self.path}: row {row.number - self._layout.lines_before_data:,}, {quoted(row.text)}, "
            f"has {counted(row.actual_columns, 'cell')} between {self._layout.separator!r}, but "
            f"the first line has {row.expected_columns}; correct or remove the row. For a title "
            "line pass --skip-rows; for another separator, or decimal commas, --separator"
        )

    def _pieces(self, columns: list[int], rows: int) -> Iterator[list[Any]]:
        self.empty_rows, last_cell = 0, ""
        for block in self._blocks():
            last_cell = block.columns[-1][-1].as_py() if len(block) else last_cell
            if pc.any(_blank(block.column(0))).as_py():
                empty = functools.reduce(pc.and_, map(_blank, block.columns))
                if self._options.drop_empty_rows:
                    block = block.filter(pc.invert(empty))
                else:
                    self.empty_rows += empty.true_count
            yield [block.column(column) for column in columns]
        # Arrow lets a quote that never closes swallow the rest of the file.
        lines = last_cell.strip().splitlines()
        if len(lines) > 1 and lines[-1].count(self._layout.separator) >= len(self.names) - 1:
            raise ValueError(
                f"{self.path}: the quote before {quoted(lines[0])} is left open, so the rows after "
                "it are read as one cell; close it"
            )


def _blank(cells: Any) -> Any:
    return pc.or_(pc.equal(cells, ""), pc.utf8_is_space(cells))


class ParquetSource(Source):
    def __init__(self, path: Path, missing: str | None) -> None:
        super().__init__(path, missing)
        with self._open() as file:
            schema, self.row_count = file.schema_arrow, file.metadata.num_rows
        self._set_names(schema.names, len(schema))
        self.types = schema.types

    def _open(self) -> pyarrow.parquet.ParquetFile:
        try:
            # Buffered, so that one huge row group is not read whole.
            return pyarrow.parquet.ParquetFile(
                self.path.absolute(), buffer_size=2**16, pre_buffer=False
            )
        except pa.ArrowInvalid as error:
            raise ValueError(f"{self.path} is truncated, or is not Parquet: {error}") from None

    def _pieces(self, columns: list[int], rows: int) -> Iterator[list[Any]]:
        names = [self.names[column] for column in columns]
        with self._open() as file:
            try:
                for piece in file.iter_batches(min(rows, 2**17), columns=names):
                    yield [piece.column(name) for name in names]
            except (OSError, pa.ArrowInvalid) as error:
                raise ValueError(f"{self.path} is damaged: {str(error).strip()}") from None


class ArraySource(Source):
    def __init__(self, path: Path, missing: str | None) -> None:
        super().__init__(path, missing)
        array = self._open()
        fields = array.dtype.names
        if array.ndim not in ((1,) if fields else (1, 2)) or 0 in array.shape[1:]:
            raise ValueError(f"{path} must have shape (N, D) or (N,), got {array.shape}")
        width = len(fields) if fields else array.shape[1] if array.ndim == 2 else 1
        self._set_names(list(fields) if fields else None, width)
        self.row_count = len(array)
        try:
            self.types = [self._column(array[:0], column).type for column in range(width)]
        except pa.ArrowException:
            raise ValueError(f"{path} holds {array.dtype}, not real numbers") from None

    def _open(self) -> Any:
        try:
            return np.lib.format.open_memmap(self.path, mode="r")
        except ValueError as error:
            raise ValueError(
                f"{self.path} is truncated, or is not a .npy array of numbers: {error}"
            ) from None

    def _column(self, rows: Any, column: int) -> Any:
        cells = (
            rows[self.names[column]] if self.named else rows if rows.ndim == 1 else rows[:, column]
        )
        return pa.array(np.array(cells, cells.dtype.newbyteorder("=")))

    def _pieces(self, columns: list[int], rows: int) -> Iterator[list[Any]]:
        rows = min(rows, _BATCH_CELLS // len(self.names))
        for start in range(0, self.row_count or 0, rows):
            # Mapped afresh, or every page that was read would stay in the process's memory.
            piece = np.asarray(self._open()[start : start + rows])
            yield [self._column(piece, column) for column in columns]


def open_table(path: Path, missing: str | None = None, **text_options: Any) -> Source:
    suffix, options = path.suffix.lower(), TextOptions(**text_options)
    if suffix in (*_UNREAD_FORMATS, ".safetensors", ".feather", ".arrow"):
        raise ValueError(f"{path} is a {suffix} file; a table must be CSV, TSV, Parquet or .npy")
    if not path.is_file():
        raise ValueError(f"{path} is a pipe or a device; save it to a file first")
    if suffix not in (".parquet", ".pq", ".npy"):
        return TextSource(path, missing, options)
    for name, value, default in zip(options._fields, options, TextOptions(), strict=True):
        if value != default:
            raise ValueError(f"--{name.replace('_', '-')} is for text files, not for {path}")
    return ArraySource(path, missing) if suffix == ".npy" else ParquetSource(path, missing)
