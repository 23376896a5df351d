"""Where the table starts in a text file, and how it is written."""

import codecs
import csv
import io
import itertools
import re
import statistics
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


def _first_lines(path: Path, options: TextOptions) -> list[str]:
    try:
        codecs.lookup(options.encoding)
        with io.TextIOWrapper(pa.input_stream(path.absolute()), options.encoding) as file:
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
    # The later lines, which are past any title; quoted text would only mislead.
    filled = re.sub(r'"[^"]*"|\'', "x", "".join(lines)).split("\n")
    filled = [line for line in filled if line.strip()]
    sample = "\n".join(filled[len(filled) // 2 :])[:_SNIFFED_CHARACTERS]
    try:
        return sniffer.sniff(sample, "\t;|,").delimiter
    except csv.Error:
        return "\t" if {".tsv", ".tab"} & {suffix.lower() for suffix in path.suffixes} else ","


def _rows(path: Path, lines: list[str], separator: str) -> list[_Row]:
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


def _has_numbers(row: _Row) -> bool:
    return any(re.match(NUMBER_LIKE, cell) for cell in row.cells)


def _all_numbers(row: _Row) -> bool:
    return all(re.match(NUMBER_LIKE, c) or c.lower() in MISSING_NUMBERS for c in row.cells)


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


def _has_header(path: Path, rows: list[_Row]) -> bool:
    first = rows[0]
    if len(first.cells) > 1 and [cell for cell in first.cells if cell] == [
        str(index) for index in range(sum(map(bool, first.cells)))
    ]:
        raise ValueError(
            f"{path} starts with 0, 1, ..., which may be column names or data; "
            "pass --header or --no-header"
        )
    if _all_numbers(first):
        return not _has_numbers(first)
    if any(re.fullmatch(r"[-+]?\d*[.,]\d+", cell) for cell in first.cells):
        raise ValueError(
            f"{path} starts with both words and numbers, {quoted(', '.join(first.cells))}; "
            "pass --header if these name the columns, --no-header if they are data, "
            "or --skip-rows if they are a title"
        )
    return True


def _has_decimal_commas(rows: list[_Row]) -> bool:
    """1,234 alone proves nothing: it may be a thousand."""
    cells = [cell for row in rows for cell in row.cells]
    return any(
        re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", cell)
        and not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell)
        for cell in cells
    ) and not any("." in cell and re.fullmatch(NUMBER, cell) for cell in cells)


def find_layout(path: Path, options: TextOptions) -> Layout:
    lines = _first_lines(path, options)
    separator = _separator(path, lines, options.separator)
    rows = _rows(path, lines, separator)
    if options.skip_rows is None and options.header is not False and (titles := _title_rows(rows)):
        note(
            f"Skipped {counted(titles, 'line')} above the header of {path}, "
            f"starting with {quoted(rows[0].cells[0])}."
        )
        rows = rows[titles:]
    header = _has_header(path, rows) if options.header is None else options.header
    if options.header is None and not header:
        note(f"{path} starts with numbers, so it has no header; --header says otherwise.")
    first = rows[0]
    comma = options.decimal == "comma" if options.decimal else _has_decimal_commas(rows[header:])
    return Layout(
        separator,
        first.cells if header else None,
        len(first.cells),
        (options.skip_rows or 0) + (first.end if header else first.start),
        comma,
    )
