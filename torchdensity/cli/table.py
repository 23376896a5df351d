"""A table: the rows of one or more files, one file after another."""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from torchdensity.cli import cells
from torchdensity.cli.cells import Array, BadCell, Cells
from torchdensity.cli.messages import counted, folded, listed, note, quoted
from torchdensity.cli.options import PART_NAME
from torchdensity.cli.sources import BATCH_CELLS, ArraySource, ParquetSource, Source
from torchdensity.cli.text_layout import TextOptions
from torchdensity.cli.text_source import TextSource

_UNREAD_FORMATS = ".xlsx .xls .ods .json .jsonl .npz .pt .pkl .zip .safetensors .feather .arrow"


class Batch(NamedTuple):
    """Consecutive rows of one file, with their cells by the table's positions."""

    table: "Table"
    part: Source
    first_row: int
    cells: dict[int, Cells]

    @property
    def row_count(self) -> int:
        return len(next(iter(self.cells.values())))

    @contextmanager
    def reading(self, column: int) -> Iterator[Cells]:
        """A column's cells. A ``BadCell`` among them becomes an error with its file and row."""
        name = quoted(self.table.names[column])
        try:
            yield self.cells[column]
        except BadCell as error:
            place = self.part.place(self.first_row + error.index)
            raise ValueError(f"{place}, column {name}{error.fault}") from None
        except pa.ArrowException as error:
            raise ValueError(f"{self.part.path}, column {name}: {error}") from None

    def numbers(self, column: int) -> Array:
        """(M, 1), or wider for a column of lists, with NaN for a missing value."""
        with self.reading(column) as given:
            if not cells.is_vector(self.table.types[column]):
                return cells.numbers(given, self.part.notation)[:, None]
            return cells.vectors(given, self.table.width(column), self.part.notation)

    def labels(self, column: int) -> Cells:
        with self.reading(column) as given:
            return cells.labels(given, self.part.notation)


class Table:
    """The first file gives the columns' names and positions; the others are matched by name."""

    def __init__(self, parts: list[Source], title: str) -> None:
        self.parts, self._title = parts, title
        self.names, self.named, self.types = parts[0].names, parts[0].named, parts[0].types
        counts = [part.row_count for part in parts if part.row_count is not None]
        self.row_count = sum(counts) if len(counts) == len(parts) else None
        self._widths: dict[int, int] = {}

    def __str__(self) -> str:
        return self._title

    @property
    def empty_rows(self) -> int:
        return sum(part.empty_rows for part in self.parts)

    def find(self, wanted: Sequence[str], role: str) -> list[int]:
        return _find_columns(self.parts[0], wanted, role)

    def positions_in(self, part: Source, columns: list[int]) -> list[int]:
        first = self.parts[0]
        if (part.names, part.named) == (first.names, first.named):
            return columns
        if not (part.named and first.named):
            raise ValueError(
                f"{part.path} does not match {first.path}: its columns are "
                f"{listed(part.names)}, not {listed(first.names)}"
            )
        return _find_columns(part, [self.names[column] for column in columns], f"in {first.path}")

    def common_type(self, column: int) -> pa.DataType:
        """The type that holds a column's cells from every file."""
        common = pa.schema([("cells", self.types[column])])
        for part in self.parts[1:]:
            kind = part.types[self.positions_in(part, [column])[0]]
            try:
                schemas = [common, pa.schema([("cells", kind)])]
                common = pa.unify_schemas(schemas, promote_options="permissive")
            except pa.ArrowException:
                raise ValueError(
                    f"{part.path}: column {quoted(self.names[column])} holds {kind}, but in "
                    f"{self.parts[0].path} it holds {self.types[column]}"
                ) from None
        return common.types[0]

    def width(self, column: int) -> int:
        """How many numbers a cell holds. The first list sets the length of the others."""
        if cells.is_vector(self.types[column]) and column not in self._widths:
            self._widths[column] = self._first_length(column)
        return self._widths.get(column, 1)

    def _first_length(self, column: int) -> int:
        for batch in self.batches([column], 256):
            with batch.reading(column) as lists:
                lengths = pc.list_value_length(cells.decoded(lists))
                if (index := pc.index(lengths.is_valid(), True).as_py()) >= 0:
                    if not lengths[index].as_py():
                        raise BadCell(index, " is an empty list; a missing vector must be null")
                    return lengths[index].as_py()
        raise ValueError(f"{self} has no list under {quoted(self.names[column])}")

    def batch_rows(self, columns: Iterable[int]) -> int:
        return max(1, BATCH_CELLS // max(2, sum(map(self.width, set(columns)))))

    def batches(self, columns: Iterable[int], rows: int | None = None) -> Iterator[Batch]:
        """Every file is checked for the columns before the first batch is read."""
        columns = sorted(set(columns))
        rows = rows or self.batch_rows(columns)
        for part, positions in [(part, self.positions_in(part, columns)) for part in self.parts]:
            for first_row, held in part.batches(positions, rows):
                yield Batch(self, part, first_row, dict(zip(columns, held, strict=True)))


def _find_columns(source: Source, wanted: Sequence[str], role: str) -> list[int]:
    """Positions by name, whatever the case and padding; an exact spelling settles a tie."""
    positions = defaultdict(list)
    for position, name in enumerate(source.names):
        positions[folded(name)].append(position)
    found: dict[int, str] = {}
    for name in wanted:
        matches = positions.get(folded(name), [])
        matches = [match for match in matches if source.names[match] == name] or matches
        if not matches:
            raise ValueError(_absent(source, name, role))
        if len(matches) > 1:
            raise ValueError(
                f"{source.path} has {len(matches)} columns named {quoted(name)}; rename all but one"
            )
        if matches[0] in found:
            raise ValueError(f"column {quoted(source.names[matches[0]])} is named twice {role}")
        found[matches[0]] = name
    return list(found)


def _absent(source: Source, name: str, role: str) -> str:
    text = f"{source.path} has no column {quoted(name)}, named {role}; "
    if not source.named:
        return text + f"it has no header, so its columns are called 1 to {len(source.names)}"
    text += f"it has {listed(source.names)}"
    if close := difflib.get_close_matches(name, source.names, 1, cutoff=0.8):
        return text + f". Did you mean {quoted(close[0])}?"
    hint = ". If that is not its header, pass --skip-rows or --separator"
    return text + hint if isinstance(source, TextSource) else text


def _counting_order(path: Path) -> list[str | int]:
    """Puts part-2 before part-10."""
    return [int(run) if i % 2 else run for i, run in enumerate(re.split(r"(\d+)", str(path)))]


def _files_in(folder: Path) -> list[Path]:
    """Names that start with a dot or an underscore are writers' bookkeeping."""
    files = [
        path
        for path in sorted(folder.rglob("*"), key=_counting_order)
        if not path.is_dir() and not any(name[0] in "._" for name in path.relative_to(folder).parts)
    ]
    if others := [path.name for path in files if not PART_NAME.search(path.name)]:
        note(f"Not reading {listed(others)} in {folder}.")
    if len(others) == len(files):
        raise ValueError(f"{folder} holds no .parquet, .npy, .csv or .tsv file")
    return [path for path in files if PART_NAME.search(path.name)]


def _open_file(
    path: Path, missing: str | None, options: TextOptions, expected: Collection[str]
) -> Source:
    suffix = path.suffix.lower()
    if suffix in _UNREAD_FORMATS.split():
        raise ValueError(f"{path} is a {suffix} file; a table must be CSV, TSV, Parquet or .npy")
    if not path.is_file():
        raise ValueError(f"{path} is a pipe, a device or a broken link; save it to a file first")
    if suffix not in (".parquet", ".pq", ".npy"):
        return TextSource(path, missing, options, expected)
    for name, value, default in zip(options._fields, options, TextOptions(), strict=True):
        if value != default:
            raise ValueError(f"--{name.replace('_', '-')} is for text files, not for {path}")
    return ArraySource(path, missing) if suffix == ".npy" else ParquetSource(path, missing)


class Reading(NamedTuple):
    """The options that say what to read, and how."""

    paths: Sequence[Path]
    dtype: str | None
    missing: str | None
    text: TextOptions

    def open(self, expected: Collection[str]) -> Table:
        """The ``expected`` names of columns help to tell a header from data."""
        files = [f for path in self.paths for f in (_files_in(path) if path.is_dir() else [path])]
        seen: dict[Path, int] = {}
        for index, file in enumerate(files):
            if seen.setdefault(file.resolve(), index) != index:
                raise ValueError(f"{file} is given twice, so its rows would count twice")
        if len(files) > 1:
            note(f"Reading {counted(len(files), 'file')}, from {files[0]} to {files[-1]}.")
        parts = [_open_file(file, self.missing, self.text, expected) for file in files]
        return Table(parts, str(self.paths[0]) + (" and the rest" if self.paths[1:] else ""))
