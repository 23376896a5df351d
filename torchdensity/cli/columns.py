"""Which columns are the features, and reading them as points."""

import re
import unicodedata
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchdensity._runtime.categorical import Categories, are_numbers
from torchdensity.cli import cells
from torchdensity.cli.cells import Array, BadCell
from torchdensity.cli.messages import folded, listed, note, quoted
from torchdensity.cli.table import Batch, Table

# How pandas and R save row numbers, which are no feature.
_ROW_INDEX = re.compile(r"|Unnamed: 0|__index_level_\d+__")
_IDENTIFIER = re.compile(
    r"(?i:(.*[\W_])?(id|idx|index|key|uid)|id[\W_].*|row[\W_]?(id|no|num|number|names?)?)"
    r"|.*[a-z](Id|ID)"
)
_ELEMENT = re.compile(r"(.*)\[\d+\]", re.DOTALL)


def _is_identifier(name: str, batch: Batch, column: int) -> bool:
    """Distinct whole numbers under a name that says so, or a count of the rows."""
    with suppress(BadCell):
        values = cells.numbers(batch.cells[column], batch.part.notation)
        values = values[~np.isnan(values)]
        if len(values) < 2 or (values % 1).any():
            return False
        if _IDENTIFIER.fullmatch(name):
            return len(np.unique(values)) > 0.9 * len(values)
        return len(values) >= (20 if values[0] in (0, 1) else 1000) and (np.diff(values) == 1).all()
    return False


def _mostly_numbers(table: Table, text: list[int]) -> list[int]:
    """The text columns in which half the filled cells are numbers; a stray word is then an error."""
    tallies = {column: np.zeros(2, np.int64) for column in text}
    for batch in table.batches(text) if text else ():
        for column in text:
            with batch.reading(column) as given:
                tallies[column] += cells.count_numbers(given, batch.part.notation)
    if (
        text
        and all(map(cells.is_text, table.types))
        and not any(filled for _, filled in tallies.values())
    ):
        raise ValueError(f"{table} has a header but no values under it")
    for column, (numbers, filled) in tallies.items():
        if 0 < 2 * numbers < filled:
            note(
                f"Column {quoted(table.names[column])} is taken for text: only {numbers:,} of its "
                f"{filled:,} values are numbers. Name it in --columns to find the others."
            )
    return [column for column, (numbers, filled) in tallies.items() if 2 * numbers >= filled > 0]


def numeric_columns(table: Table, taken: Collection[int], needed: int) -> list[int]:
    """The columns of numbers, less identifiers while ``needed`` remain; or else those of lists."""
    names = table.names
    for part in table.parts[1:]:
        if extra := set(map(folded, part.names)) - set(map(folded, names)):
            raise ValueError(
                f"{part.path} has the columns {listed(sorted(extra))}, which "
                f"{table.parts[0].path} lacks; name the features with --columns"
            )
    free = [c for c, name in enumerate(names) if c not in taken and not _ROW_INDEX.fullmatch(name)]
    worded = set(_mostly_numbers(table, [c for c in free if cells.is_text(table.types[c])]))
    chosen = [c for c in free if c in worded or cells.is_number(table.types[c])]
    vectors = [c for c in free if cells.is_vector(table.types[c])]
    if table.named and chosen:
        first = next(table.batches(chosen))
        identifiers = [c for c in chosen if _is_identifier(names[c], first, c)]
        if identifiers and (vectors or len(chosen) - len(identifiers) >= needed):
            chosen = [c for c in chosen if c not in identifiers]
            shown = listed(names[c] for c in identifiers)
            note(f"Taking {shown} for row identifiers; --columns says otherwise.")
    if not (chosen := chosen or vectors) and needed:
        raise ValueError(
            f"{table} has no numbers under {listed(names[c] for c in free or range(len(names)))}. "
            "If that is not its header, pass --skip-rows or --separator"
        )
    if chosen:
        note(f"Using the numeric columns {listed(names[column] for column in chosen)}.")
    if unused := sorted(set(range(len(names))) - {*chosen, *taken}):
        note(f"Not using {listed(names[column] for column in unused)}.")
    return chosen


def feature_names(table: Table, columns: list[int]) -> list[str]:
    """A column of lists gives the features ``name[0]``, ``name[1]`` and so on."""
    return [
        f"{table.names[c]}[{index}]" if cells.is_vector(table.types[c]) else table.names[c]
        for c in columns
        for index in range(table.width(c))
    ]


def _column_names(table: Table, features: Sequence[str]) -> list[str]:
    """The reverse of ``feature_names``."""
    lists = {folded(n) for n, t in zip(table.names, table.types, strict=True) if cells.is_vector(t)}
    wanted = dict.fromkeys(
        match[1] if (match := _ELEMENT.fullmatch(name)) and folded(match[1]) in lists else name
        for name in features
    )
    return list(wanted)


def model_columns(
    table: Table,
    names: list[str] | None,
    count: int,
    given: Sequence[str],
    kept: Collection[int],
    excluded: Collection[int],
) -> list[int]:
    """The columns that stand for a model's ``count`` features, in its order."""
    everything = [column for column in range(len(table.names)) if column not in excluded]
    if given:
        columns = table.find(given, "in --columns")
    elif names is not None and table.named:
        columns = table.find(_column_names(table, names), "by the model (--columns names others)")
    elif not table.named and len(everything) <= count:
        columns = everything
    else:
        columns = numeric_columns(table, excluded, count)
        columns = [c for c in columns if c not in kept] if len(columns) > count else columns
    columns = [column for column in columns if column not in excluded]
    if (found := sum(map(table.width, columns))) != count:
        raise ValueError(
            f"the model has {count} features, not the {found} of "
            f"{listed(table.names[column] for column in columns)} in {table.parts[0].path}; "
            f"choose {count} with --columns"
        )
    if names is not None and not given and not table.named:
        note(f"{table} has no column names; reading its columns as {listed(names)}.")
    return columns


def by_column(
    table: Table, columns: list[int], categories: Categories | None
) -> dict[int, list[Hashable]]:
    """A model's categories, by the table's positions."""
    each_feature = [column for column in columns for _ in range(table.width(column))]
    return {c: known for c, known in zip(each_feature, categories or (), strict=False) if known}


def _stand_ins(batch: Batch, column: int, known: Sequence[Hashable]) -> Array:
    """(M, 1): the numbers by which a model knows a column's categories. It has none for a new one."""
    if are_numbers(list(known)) and not isinstance(known[0], bool):
        return batch.numbers(column)
    texts = batch.labels(column).cast(pa.string())
    if isinstance(known[0], bool):
        texts, known = pc.utf8_lower(texts), ["false", "true"]
    spelled = pa.array([unicodedata.normalize("NFC", str(each)).strip() for each in known])
    codes = pc.if_else(texts.is_valid(), pc.index_in(texts, spelled).fill_null(len(known)), None)
    return codes.cast(pa.float32()).to_numpy()[:, None]


def read_points(
    batch: Batch,
    columns: list[int],
    dtype: str | None,
    categories: Mapping[int, Sequence[Hashable]] | None = None,
) -> tuple[Array, Array]:
    """(M, D) points, and which rows have no missing value."""
    values = [
        _stand_ins(batch, c, categories[c]) if categories and c in categories else batch.numbers(c)
        for c in columns
    ] or [np.empty((batch.row_count, 0))]
    complete = np.ones(batch.row_count, bool)
    for block in values:
        complete &= ~np.isnan(block[:, 0] if block.shape[1] == 1 else block.max(1, initial=0))
    try:
        with np.errstate(over="raise"):
            return np.concatenate(values, axis=1, dtype=dtype), complete
    except FloatingPointError:
        raise ValueError(f"{batch.part.path} has a number too large for --dtype {dtype}") from None
