"""Delimited text. Arrow reads it; only a fault is sought line by line, to say where it is."""

import csv
import functools
import itertools
import re
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torchdensity.cli.cells import Notation
from torchdensity.cli.messages import counted, quoted
from torchdensity.cli.sources import Source
from torchdensity.cli.text_layout import (
    MAX_LINE_BYTES,
    TextOptions,
    find_layout,
    open_text,
    stray_quote,
    swallows_rows,
    wrong_encoding,
)


class TextSource(Source):
    """Every cell is read as text, so that a kept 007 stays 007 and no type is guessed."""

    def __init__(
        self, path: Path, missing: str | None, options: TextOptions, expected: Collection[str]
    ) -> None:
        super().__init__(path, missing)
        self._options, self._layout = options, find_layout(path, options, expected)
        self._set_names(self._layout.names, self._layout.width)
        self.types = [pa.string()] * self._layout.width
        self.notation = Notation(self._layout.decimal_comma, missing)

    def _blocks(self) -> Iterator[pa.RecordBatch]:
        layout, keys = self._layout, [str(n) for n in range(self._layout.width)]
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
            invalid_row_handler=lambda row: (
                "error" if row.text.replace(layout.separator, "").strip() else "skip"
            ),
        )
        as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()))
        try:
            with pyarrow.csv.open_csv(self.path.absolute(), reading, parsing, as_text) as reader:
                yield from reader
        except (OSError, pa.ArrowInvalid, UnicodeError) as error:
            if isinstance(error, UnicodeError) or "UTF8" in str(error):
                raise wrong_encoding(self.path, self._options.encoding) from None
            # Arrow's words for a header with nothing under it.
            if "Empty CSV file" in str(error) or "Could not skip" in str(error):
                return
            if isinstance(error, pa.ArrowInvalid):
                deque(self._places(), 0)
            raise ValueError(f"cannot read {self.path}: {error}") from None

    def _pieces(self, columns: list[int], rows: int) -> Iterator[list[pa.Array]]:
        self.empty_rows, count, last_cell = 0, 0, ""
        for block in self._blocks():
            if pc.any(_blank(block.column(0))).as_py():
                empty = functools.reduce(pc.and_, map(_blank, block.columns))
                if self._options.drop_empty_rows:
                    block = block.filter(pc.invert(empty))
                else:
                    self.empty_rows += empty.true_count
            self._check_quotes(block, count + 1)
            if len(block):
                count, last_cell = count + len(block), block.columns[-1][-1].as_py()
                self.ends_with_total = any(
                    re.fullmatch(r"(?i) *((grand )?totals?|sum):? *", cells[-1].as_py())
                    for cells in block.columns
                )
            yield [block.column(column) for column in columns]
        # Arrow lets a quote that never closes swallow the rest of the file.
        if re.search("[\r\n]", last_cell.strip()) and not self._ends_with_quote():
            raise stray_quote(self.place(count), last_cell)

    def _check_quotes(self, block: pa.RecordBatch, first_row: int) -> None:
        for column, cells in enumerate(() if self._options.trust_quotes else block.columns):
            text = bytes(cells.buffers()[2] or b"")
            if b"\n" in text or b"\r" in text:
                rows = pc.indices_nonzero(pc.match_substring_regex(cells, "[\r\n]"))
                for row, cell in zip(rows.to_pylist(), cells.take(rows).to_pylist(), strict=True):
                    if swallows_rows(cell, column, len(self.names), self._layout.separator):
                        raise stray_quote(self.place(first_row + row), cell)

    def _ends_with_quote(self) -> bool:
        with open_text(self.path, self._options.encoding) as file:
            tail = deque(iter(lambda: file.read(MAX_LINE_BYTES), ""), 2)
        return "".join(tail).rstrip(" \t\n" + self._layout.separator).endswith('"')

    def place(self, row: int) -> str:
        lines = itertools.islice(self._places(), row - 1, None)
        return self._place(next(lines, self._layout.lines_before_data + row), row)

    def _place(self, line: int, row: int) -> str:
        return f"{self.path}, line {line:,}: row {row:,}"

    def _places(self) -> Iterator[int]:
        """The line on which each row starts. A row that cannot be read raises."""
        layout, row = self._layout, 1
        line = layout.lines_before_data + 1
        with open_text(self.path, self._options.encoding) as file:
            file.reconfigure(errors="replace")
            lines = iter(lambda: file.readline(2 * MAX_LINE_BYTES).removeprefix("\ufeff"), "")
            reader = csv.reader(itertools.islice(lines, line - 1, None), delimiter=layout.separator)
            try:
                for cells in reader:
                    cells, filled = cells or [""], any(map(str.strip, cells))
                    if filled and len(cells) != layout.width:
                        raise self._ragged(self._place(line, row), cells)
                    if sum(map(len, cells)) >= MAX_LINE_BYTES:
                        raise csv.Error
                    if len(cells) == layout.width and (filled or not self._options.drop_empty_rows):
                        yield line
                        row += 1
                    line = layout.lines_before_data + reader.line_num + 1
            except csv.Error:
                raise ValueError(
                    f"{self._place(line, row)} is over the limit of {MAX_LINE_BYTES:,} bytes; "
                    "is a quote left open?"
                ) from None

    def _ragged(self, place: str, cells: list[str]) -> ValueError:
        separator = self._layout.separator
        if spanning := [cell for cell in cells if "\n" in cell.strip()]:
            cure = f"the quote before {quoted(spanning[0].splitlines()[0])} may be left open"
        else:
            cure = (
                "correct or remove the row. For a title line pass --skip-rows; "
                "for another separator, or decimal commas, --separator"
            )
        return ValueError(
            f"{place}, {quoted(separator.join(cells))}, has {counted(len(cells), 'cell')} between "
            f"{separator!r}, but the first line has {len(self.names)}; {cure}"
        )


def _blank(cells: pa.Array) -> pa.Array:
    return pc.or_(pc.equal(cells, ""), pc.utf8_is_space(cells))
