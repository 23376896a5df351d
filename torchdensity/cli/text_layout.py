"""Where the table starts in a text file, and how it is written."""

import codecs
import csv
import io
import itertools
import re
import statistics
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from torchdensity.cli.cells import MISSING_NUMBERS, NUMBER, NUMBER_LIKE
from torchdensity.cli.messages import counted, note, quoted

MAX_LINE_BYTES = 2**21
_SAMPLE_LINES = 200
_SNIFFED_CHARACTERS = 2**14


class TextOptions(NamedTuple):
    """None leaves the choice to the file."""

    separator: str | None = None
    decimal: str | None = None
    skip_rows: int | None = None
    header: bool | None = None
    encoding: str = "utf-8"
    drop_empty_rows: bool = False
    trust_quotes: bool = False


class Layout(NamedTuple):
    separator: str
    names: list[str] | None
    width: int
    lines_before_data: int
    decimal_comma: bool


class _Row(NamedTuple):
    cells: list[str]
    start: int  # lines above it
    end: int


def wrong_encoding(path: Path, encoding: str) -> ValueError:
    return ValueError(
        f"{path} is not {encoding} text; pass --encoding, such as cp1252 or utf-16 for a file "
        "saved on Windows"
    )


def open_text(path: Path, encoding: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(pa.input_stream(path.absolute()), encoding)


def swallows_rows(cell: str, column: int, width: int, separator: str) -> bool:
    """Whether a quoted cell spans lines that would each be a full row without its quotes."""
    lines = re.split("[\r\n]+", separator * column + cell + separator * (width - 1 - column))
    counts = [line.count(separator) for line in lines if line.strip(" ")]
    return len(counts) > 1 and set(counts) == {width - 1}


def stray_quote(place: str, cell: str) -> ValueError:
    return ValueError(
        f"{place}: the quote before {quoted(cell.splitlines()[0])} is left open, so the rows "
        "after it are read as one cell; close or remove it. If the cell does span those lines, "
        "pass --trust-quotes"
    )


def _first_lines(path: Path, options: TextOptions) -> list[str]:
    try:
        codecs.lookup(options.encoding)
        with open_text(path, options.encoding) as file:
            lines, size = [], 0
            every_line = iter(lambda: file.readline(MAX_LINE_BYTES), "")
            for line in itertools.islice(every_line, options.skip_rows or 0, None):
                if len(line) == MAX_LINE_BYTES:
                    raise ValueError(
                        f"{path} has a line over the limit of {MAX_LINE_BYTES:,} bytes"
                    )
                if "\0" in line:
                    raise ValueError(
                        f"{path} holds NUL bytes, so it is binary, damaged or UTF-16; "
                        "for the last, pass --encoding utf-16-le"
                    )
                lines.append(line.removeprefix("\ufeff"))
                size += len(line)
                if len(lines) == _SAMPLE_LINES or size > 2 * MAX_LINE_BYTES:
                    break
            return lines
    except UnicodeError:
        raise wrong_encoding(path, options.encoding) from None
    except OSError as error:
        raise OSError(f"cannot read {path}: {error}") from None
    except LookupError:
        raise ValueError(f"--encoding {options.encoding} is not a known encoding") from None


def _separator(path: Path, lines: list[str], given: str | None) -> str:
    if given is not None:
        separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(given.lower(), given)
        if len(separator) != 1 or not separator.isascii() or separator in '"\r\n':
            raise ValueError(f"--separator must be one character, tab or space, got {given!r}")
        return separator
    sniffer = csv.Sniffer()
    # Where commas and another mark are equally regular, the commas are decimal.
    sniffer.preferred = ["\t", ";", "|", ","]
    # Only the marks between cells matter, and the later lines, which are past any title.
    marks = re.sub(r'(?:"[^"]*"|[^\t;|,\n])+', "x", "".join(filter(str.strip, lines)))
    filled = marks.splitlines()
    most = max(1, _SNIFFED_CHARACTERS // max(map(len, filled), default=1))
    sample = "\n".join(filled[len(filled) // 2 :][:most])
    try:
        return sniffer.sniff(sample, "\t;|,").delimiter
    except csv.Error:
        return "\t" if {".tsv", ".tab"} & {suffix.lower() for suffix in path.suffixes} else ","


def _rows(path: Path, lines: list[str], separator: str) -> list[_Row]:
    csv.field_size_limit(MAX_LINE_BYTES)
    reader, rows, start = csv.reader(lines, delimiter=separator), [], 0
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append(_Row([cell.strip() for cell in cells], start, reader.line_num))
            start = reader.line_num
    except csv.Error as error:
        raise ValueError(f"{path}, line {start + 1}: {error}; is a quote left open?") from None
    if not rows:
        raise ValueError(f"{path} is empty")
    return rows


def _is_number(cell: str) -> bool:
    # The pattern's time grows with the square of a cell's length.
    return len(cell) < 400 and re.match(NUMBER_LIKE, cell) is not None


def _is_word(cell: str) -> bool:
    return not _is_number(cell) and cell.lower() not in MISSING_NUMBERS


def _has_numbers(row: _Row) -> bool:
    return any(map(_is_number, row.cells))


def _title_rows(rows: list[_Row]) -> int:
    """Rows count as a title only if a full header follows, so that data is never skipped."""
    width = statistics.mode(len(row.cells) for row in reversed(rows))
    above_numbers = list(itertools.takewhile(lambda row: not _has_numbers(row), rows))
    for index, row in enumerate(rows):
        filled = sum(map(bool, row.cells))
        if len(row.cells) == width and filled > width / 2:
            return 0 if _has_numbers(row) else index
        if len(row.cells) == width and index + 1 == len(above_numbers):
            return index
    return 0


def _has_header(path: Path, rows: list[_Row], expected: Collection[str]) -> bool:
    """A row is taken for names only on evidence, since it would be lost if it were data."""
    first, positions = rows[0].cells, {str(n + 1) for n in range(len(rows[0].cells))}
    if set(expected) - positions and set(expected) <= set(first):
        return True
    filled = [cell for cell in first if cell]
    if len(first) > 1 and filled == [str(index) for index in range(len(filled))]:
        raise ValueError(
            f"{path} starts with 0, 1, ..., which may be column names or data; "
            "pass --header or --no-header"
        )
    if _has_numbers(rows[0]) and not any(map(_is_word, first)):
        return False
    body = [row.cells for row in rows[1:] if len(row.cells) == len(first)]
    columns = list(zip(first, *body, strict=True))
    above_numbers = [top for top, *below in columns if any(map(_is_number, below))]
    names = [top for top in above_numbers if _is_word(top)]
    if not _has_numbers(rows[0]):
        if names or not above_numbers:
            return True
    elif not names and any(_is_word(top) and top in below for top, *below in columns):
        return False
    elif any(name[0].isalpha() for name in names) and all(
        top.isdigit() and top not in below for top, *below in columns if _is_number(top)
    ):
        note(f"Reading {quoted(', '.join(first))} as the header; --no-header says otherwise.")
        return True
    raise ValueError(
        f"{path}, line {rows[0].start + 1}: cannot tell what {quoted(', '.join(first))} is; "
        "pass --header if it names the columns, --no-header if it is data, "
        "or --skip-rows if it is a title"
    )


def _has_decimal_commas(rows: list[_Row]) -> bool:
    """1,234 alone proves nothing: it may be a thousand."""
    cells = [cell for row in rows for cell in row.cells if len(cell) < 400]
    return any(
        re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", cell)
        and not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell)
        for cell in cells
    ) and not any("." in cell and re.fullmatch(NUMBER, cell) for cell in cells)


def find_layout(path: Path, options: TextOptions, expected: Collection[str]) -> Layout:
    """A first row that holds the ``expected`` names is the header, even if they are numbers."""
    lines = _first_lines(path, options)
    separator = _separator(path, lines, options.separator)
    rows, above = _rows(path, lines, separator), options.skip_rows or 0
    for row in () if options.trust_quotes else rows[:1]:
        for column, cell in enumerate(row.cells):
            if len(row.cells) > 1 and swallows_rows(cell, column, len(row.cells), separator):
                raise stray_quote(f"{path}, line {above + row.start + 1}", cell)
    if options.skip_rows is None and options.header is not False and (titles := _title_rows(rows)):
        note(
            f"Skipped {counted(titles, 'line')} above the header of {path}, "
            f"starting with {quoted(rows[0].cells[0])}."
        )
        rows = rows[titles:]
    header = _has_header(path, rows, expected) if options.header is None else options.header
    if options.header is None and not header:
        note(f"{path} starts with data, so it has no header; --header says otherwise.")
    first = rows[0]
    comma = options.decimal == "comma" if options.decimal else _has_decimal_commas(rows[header:])
    return Layout(
        separator,
        first.cells if header else None,
        len(first.cells),
        above + (first.end if header else 0),
        comma,
    )
