"""From a column's cells to numbers or labels, with errors that name the row."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchdensity.cli.messages import quoted

Array = np.ndarray

MISSING_LABELS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null")
MISSING_NUMBERS = (*MISSING_LABELS, "none")
NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
# What a person would call a number. Such a column is read or refused, never taken for text.
NUMBER_LIKE = (
    "^[-+\u2212('$€£ ]*"
    "(\\d+|\\d{1,3}([,.' \u00a0\u202f\u2019]\\d{3})+)?([.,]?\\d+|\\d[.,])([eE][-+]?\\d+)?"
    "[-%$€£) \u00a0]*$|^[-+]?\\d{1,3}([,.' \u00a0\u202f\u2019]\\d{3})+([.,]\\d+)?$"
)


class Notation(NamedTuple):
    """How a file writes its numbers."""

    decimal_comma: bool = False
    missing: str | None = None


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def decoded(cells: Any) -> Any:
    """Categories as their values."""
    if pa.types.is_string_view(cells.type):
        return cells.cast(pa.string())
    return cells.cast(cells.type.value_type) if pa.types.is_dictionary(cells.type) else cells


def _trimmed(cells: Any, words: tuple[str, ...], notation: Notation) -> Any:
    """Without padding, and null where missing."""
    cells = pc.utf8_trim_whitespace(cells)
    missing = pa.array([*words, (notation.missing or "").strip().lower()])
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), missing), None, cells)


def count_numbers(cells: Any, notation: Notation) -> tuple[int, int]:
    """How many text cells look like numbers, and how many hold anything."""
    with suppress(pa.ArrowInvalid):
        filled = int((~np.isnan(cells.cast(pa.float64()).to_numpy())).sum())
        return filled, filled
    cells = _trimmed(cells, MISSING_NUMBERS, notation)
    numbers = pc.sum(pc.match_substring_regex(cells, NUMBER_LIKE)).as_py() or 0
    return numbers, len(cells) - cells.null_count


def _cure(text: str, row: int, notation: Notation) -> str:
    if pc.match_substring_regex(text, NUMBER_LIKE).as_py():
        mark, other = (".", "point") if notation.decimal_comma else (",", "comma")
        plain = "save the numbers with no thousands separators, signs of currency or units"
        return (
            f"if {mark!r} is the decimal mark, pass --decimal {other}; else {plain}"
            if (mark in text)
            else plain
        )
    cure = "correct it, or pass it as --missing"
    return cure + ("; if it is part of a heading, pass --skip-rows" if row <= 3 else "")


def _parsed(cells: Any, name: str, first_row: int, notation: Notation) -> Any:
    if notation == Notation():
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.float64())
    written = _trimmed(cells, MISSING_NUMBERS, notation)
    text = pc.replace_substring(written, "\u2212", "-")
    if notation.decimal_comma:
        # A point may then be a thousands separator, so it must not parse.
        text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
    try:
        return text.cast(pa.float64())
    except pa.ArrowInvalid:
        valid = pc.match_substring_regex(text, f"^({NUMBER}|[-+]?inf(inity)?)$", ignore_case=True)
        index = pc.index(valid, False).as_py()
        cell, row = written[index].as_py(), first_row + index
        raise ValueError(
            f"row {row:,}, column {quoted(name)}: {quoted(cell)} is not a number; "
            + _cure(cell, row, notation)
        ) from None


def numbers(cells: Any, name: str, first_row: int, notation: Notation) -> Array:
    """Floats, with NaN for a missing value. float32 stays float32."""
    cells, kind = decoded(cells), cells.type
    if is_text(cells.type):
        cells = _parsed(cells, name, first_row, notation)
    elif is_number(cells.type) or cells.type in (pa.bool_(), pa.null()):
        single = cells.type in (pa.float16(), pa.float32())
        cells = cells.cast(pa.float32() if single else pa.float64(), safe=False)
    else:
        raise ValueError(f"column {quoted(name)} holds {kind}, not numbers")
    values: Array = cells.to_numpy(zero_copy_only=False)
    if notation.missing is not None:
        with suppress(ValueError):
            values = np.where(values == float(notation.missing), np.nan, values)
    if (infinite := np.isinf(values)).any():
        raise ValueError(
            f"row {first_row + int(infinite.argmax()):,}, column {quoted(name)} is infinite; "
            "correct it, or pass it as --missing"
        )
    return values


def labels(cells: Any, name: str, notation: Notation) -> Any:
    """A whole column of classes, null where missing. Plain whole numbers become integers."""
    cells = decoded(cells)
    if pa.types.is_nested(cells.type):
        raise ValueError(f"column {quoted(name)} holds {cells.type}, not labels")
    if cells.type == pa.bool_():
        return cells
    cells = _trimmed(cells.cast(pa.string()), MISSING_LABELS, notation)
    if pc.all(pc.match_substring_regex(cells, r"^(0|-?[1-9]\d{0,17})$")).as_py():
        return cells.cast(pa.int64())
    return cells
