"""One file of a table, read a piece at a time through Arrow. Columns are known by position."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from torchdensity._runtime.tensors import MAX_FEATURES
from torchdensity.cli.cells import Array, Cells, Notation

BATCH_CELLS = 2**21
_BATCH_BYTES = 2**26


class Source(ABC):
    names: list[str]  # "1", "2", ... in a file that gives none
    types: list[pa.DataType]
    named = True
    row_count: int | None = None
    empty_rows = 0  # met in the last pass
    ends_with_total = False  # its last row says so

    def __init__(self, path: Path, missing: str | None) -> None:
        self.path, self.notation = path, Notation(missing=missing)

    def _set_names(self, names: list[str] | None, width: int) -> None:
        if width > MAX_FEATURES:
            raise ValueError(f"{self.path} has {width:,} columns; the limit is {MAX_FEATURES:,}")
        self.named = names is not None
        self.names = [str(n + 1) for n in range(width)] if names is None else names

    def place(self, row: int) -> str:
        """Where a row is, for a message."""
        return f"{self.path}: row {row:,}"

    @abstractmethod
    def _pieces(self, columns: list[int], rows: int) -> Iterator[list[pa.Array]]:
        """The columns' cells, in pieces of any convenient length."""

    def batches(self, columns: list[int], rows: int) -> Iterator[tuple[int, list[Cells]]]:
        """Each batch's first row number, from 1, and its cells. An empty file gives one batch."""
        schema = pa.schema([(str(column), self.types[column]) for column in columns])
        held, first_row, fresh_bytes = schema.empty_table(), 1, 0
        for piece in self._pieces(columns, rows):
            fresh = pa.table(piece, schema=schema)
            held = pa.concat_tables([held, fresh])
            fresh_bytes += fresh.get_total_buffer_size()
            while len(held) >= rows or (len(held) and fresh_bytes > _BATCH_BYTES):
                batch, held = held.slice(0, rows), held.slice(min(rows, len(held)))
                yield first_row, batch.columns
                first_row, fresh_bytes = first_row + len(batch), 0
        if len(held) or first_row == 1:
            yield first_row, held.columns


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

    def _pieces(self, columns: list[int], rows: int) -> Iterator[list[pa.Array]]:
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

    def _open(self) -> Array:
        try:
            return np.lib.format.open_memmap(self.path, mode="r")
        except ValueError as error:
            raise ValueError(
                f"{self.path} is truncated, or is not a .npy array of numbers: {error}"
            ) from None

    def _column(self, rows: Array, column: int) -> pa.Array:
        cells = (
            rows[self.names[column]] if self.named else rows if rows.ndim == 1 else rows[:, column]
        )
        return pa.array(np.array(cells, cells.dtype.newbyteorder("=")))

    def _pieces(self, columns: list[int], rows: int) -> Iterator[list[pa.Array]]:
        rows = min(rows, BATCH_CELLS // len(self.names))
        for start in range(0, self.row_count or 0, rows):
            # Mapped afresh, or every page that was read would stay in the process's memory.
            piece = np.asarray(self._open()[start : start + rows])
            yield [self._column(piece, column) for column in columns]
