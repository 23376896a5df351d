"""Finding columns by name or by content, and reading them as points."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from torchdensity.cli import cells
from torchdensity.cli.cells import Array
from torchdensity.cli.messages import listed, note, quoted
from torchdensity.cli.sources import Source

# How pandas and R save row numbers, which are no feature.
_ROW_INDEX = re.compile(r"|Unnamed: 0|__index_level_\d+__")


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_columns(source: Source, wanted: list[str], role: str) -> list[int]:
    """Positions by name, whatever the case and padding; an exact spelling settles a tie."""
    positions = defaultdict(list)
    for position, name in enumerate(source.names):
        positions[_folded(name)].append(position)
    found: dict[int, str] = {}
    for name in wanted:
        matches = positions.get(_folded(name), [])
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
    text += f"it has {listed(source.names)}. "
    if close := difflib.get_close_matches(name, source.names, 1, cutoff=0.8):
        return text + f"Did you mean {quoted(close[0])}?"
    return text + "If that is not its header, pass --skip-rows or --separator"


def numeric_columns(source: Source, taken: Collection[int] = ()) -> list[int]:
    """The columns in which half the filled cells are numbers; a stray word is then an error."""
    free = [
        column
        for column, name in enumerate(source.names)
        if column not in taken and not _ROW_INDEX.fullmatch(name)
    ]
    text = [column for column in free if cells.is_text(source.types[column])]
    tallies = {column: np.zeros(2, np.int64) for column in text}
    for _, batch in source.batches(text) if text else ():
        for column in text:
            tallies[column] += cells.count_numbers(batch[column], source.notation)
    worded = {c for c, (numbers, filled) in tallies.items() if 2 * numbers >= filled > 0}
    chosen = [c for c in free if c in worded or cells.is_number(source.types[c])]
    if not chosen and text and not any(filled for _, filled in tallies.values()):
        raise ValueError(f"{source.path} has a header but no values under it")
    if not chosen:
        raise ValueError(
            f"{source.path} has no numbers under {listed(source.names)}. "
            "If that is not its header, pass --skip-rows or --separator"
        )
    note(f"Using the numeric columns {listed(source.names[column] for column in chosen)}.")
    if unused := sorted(set(range(len(source.names))) - {*chosen, *taken}):
        note(f"Not using {listed(source.names[column] for column in unused)}.")
    for column, (numbers, filled) in tallies.items():
        if numbers and column not in worded:
            note(
                f"Column {quoted(source.names[column])} is taken for text: only {numbers:,} of its "
                f"{filled:,} values are numbers. Name it in --columns to find the others."
            )
    return chosen


def model_columns(source: Source, model: Any, given: list[str], kept: list[int]) -> list[int]:
    """The columns that stand for a model's features, in its order."""
    names, count = getattr(model, "feature_names_in_", None), model.n_features_in_
    if given:
        columns = find_columns(source, given, "in --columns")
    elif names is not None and source.named:
        columns = find_columns(source, list(names), "by the model (--columns names others)")
    elif source.named:
        columns = numeric_columns(source)
        columns = [c for c in columns if c not in kept] if len(columns) > count else columns
    else:
        columns = list(range(len(source.names)))
        if names is not None and len(columns) == count:
            note(f"{source.path} has no column names; reading its columns as {listed(names)}.")
    if len(columns) != count:
        raise ValueError(
            f"the model has {count} features, not the {len(columns)} of "
            f"{listed(source.names[column] for column in columns)}; choose {count} with --columns"
        )
    return columns


def read_points(
    source: Source, batch: dict[int, Any], first_row: int, columns: list[int], dtype: str | None
) -> tuple[Array, Array]:
    """(M, D) points, and which rows have no missing value."""
    try:
        values = [
            cells.numbers(batch[column], source.names[column], first_row, source.notation)
            for column in columns
        ]
    except (ValueError, pa.ArrowException) as error:
        raise ValueError(f"{source.path}: {error}") from None
    complete = np.ones(len(values[0]), bool)
    for column in values:
        complete &= ~np.isnan(column)
    try:
        with np.errstate(over="raise"):
            return np.stack(values, axis=1, dtype=dtype), complete
    except FloatingPointError:
        raise ValueError(f"{source.path} has a number too large for --dtype {dtype}") from None
