"""From a column's cells to numbers, vectors or labels, with errors that name the row."""

import re
import unicodedata
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchdensity.cli.messages import quoted

Array = np.ndarray
Cells: TypeAlias = pa.ChunkedArray

MISSING_LABELS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null")
MISSING_NUMBERS = (*MISSING_LABELS, "none")
NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
# What a person would call a number. Such a column is read or refused, never taken for text.
NUMBER_LIKE = (
    "^[-+\u2212('$€£ ]*"
    "(\\d+|\\d{1,3}([,.' \u00a0\u202f\u2019]\\d{3})+)?([.,]?\\d+|\\d[.,])([eE][-+]?\\d+)?"
    "[-%$€£) \u00a0]*$|^[-+]?\\d{1,3}([,.' \u00a0\u202f\u2019]\\d{3})+([.,]\\d+)?$"
)
_TIME_LIKE = r"\d+([-/.])\w+\1\d+|\d+:\d\d|\d+ days?\b|P[\dT]"
_TIME_CURE = "turn dates and durations into numbers of a unit that you choose, such as days"


class Notation(NamedTuple):
    """How a file writes its numbers."""

    decimal_comma: bool = False
    missing: str | None = None


class BadCell(Exception):
    """What is wrong with a cell, in words that follow its row and column."""

    def __init__(self, index: int, fault: str) -> None:
        self.index, self.fault = index, fault


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def is_vector(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    listed = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return listed and is_number(kind.value_type)


def decoded(cells: Cells) -> Cells:
    """Categories as their values, and tensors as lists."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if isinstance(cells.type, pa.FixedShapeTensorType):
        cells = cells.cast(cells.type.storage_type)
    return cells.cast(pa.string()) if pa.types.is_string_view(cells.type) else cells


def _trimmed(cells: Cells, words: tuple[str, ...], notation: Notation) -> Cells:
    """Without padding, and null where missing."""
    cells = pc.utf8_trim_whitespace(cells)
    missing = pa.array([*words, (notation.missing or "").strip().lower()])
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), missing), None, cells)


def count_numbers(cells: Cells, notation: Notation) -> tuple[int, int]:
    """How many text cells look like numbers, and how many hold anything."""
    cells = decoded(cells)
    with suppress(pa.ArrowInvalid):
        filled = int((~np.isnan(cells.cast(pa.float64()).to_numpy())).sum())
        return filled, filled
    cells = _trimmed(cells, MISSING_NUMBERS, notation)
    numbers = pc.sum(pc.match_substring_regex(cells, NUMBER_LIKE)).as_py() or 0
    return numbers, len(cells) - cells.null_count


def are_words(cells: Cells, notation: Notation) -> bool:
    """Whether they are text in which nothing starts like a number, a quantity or a date."""
    if not is_text((cells := decoded(cells)).type):
        return False
    starts = pc.match_substring_regex(_trimmed(cells, MISSING_NUMBERS, notation), r"^\W*\d")
    return pc.any(starts).as_py() is False


def _cure(text: str, index: int, notation: Notation) -> str:
    if pc.match_substring_regex(text, NUMBER_LIKE).as_py():
        mark, other = (".", "point") if notation.decimal_comma else (",", "comma")
        plain = "save the numbers with no thousands separators, signs of currency or units"
        hint = f"if {mark!r} is the decimal mark, pass --decimal {other}; else "
        return hint + plain if mark in text else plain
    if re.match(_TIME_LIKE, text):
        return _TIME_CURE
    cure = "correct it, pass it as --missing, or name the column in --categorical"
    return cure + ("; if it is part of a heading, pass --skip-rows" if index < 3 else "")


def _parsed(cells: Cells, notation: Notation) -> Cells:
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
        cell = written[index].as_py()
        fault = f": {quoted(cell)} is not a number; {_cure(cell, index, notation)}"
        raise BadCell(index, fault) from None


def numbers(cells: Cells, notation: Notation) -> Array:
    """Floats, with NaN for a missing value. float32 stays float32."""
    cells = decoded(cells)
    if is_text(cells.type):
        cells = _parsed(cells, notation)
    elif is_number(cells.type) or cells.type in (pa.bool_(), pa.null()):
        single = cells.type in (pa.float16(), pa.float32())
        cells = cells.cast(pa.float32() if single else pa.float64(), safe=False)
    else:
        cure = _TIME_CURE if pa.types.is_temporal(cells.type) else "choose other --columns"
        raise BadCell(0, f" holds {cells.type}, not numbers; {cure}")
    values: Array = cells.to_numpy(zero_copy_only=False)
    if notation.missing is not None:
        with suppress(ValueError):
            values = np.where(values == float(notation.missing), np.nan, values)
    if (infinite := np.isinf(values)).any():
        raise BadCell(int(infinite.argmax()), " is infinite; correct it, or pass it as --missing")
    return values


def vectors(cells: Cells, width: int, notation: Notation) -> Array:
    """A column of lists as (M, width). A null list is a row of NaN."""
    cells = decoded(cells)
    lengths = pc.list_value_length(cells)
    if (index := pc.index(pc.not_equal(lengths, width), True).as_py()) >= 0:
        fault = f" has {lengths[index]} values, but the first list has {width}; all must be as long"
        raise BadCell(index, fault)
    present = np.flatnonzero(cells.is_valid())
    try:
        values = numbers(pc.list_flatten(cells), notation).reshape(-1, width)
    except BadCell as error:
        raise BadCell(present[error.index // width], error.fault) from None
    if len(values) == len(cells):
        return values
    spread = np.full((len(cells), width), np.nan, values.dtype)
    spread[present] = values
    return spread


def labels(cells: Cells, notation: Notation) -> Cells:
    """As text, null where missing, and with one encoding for each accent."""
    cells = decoded(cells)
    if pa.types.is_nested(cells.type):
        raise BadCell(0, f" holds {cells.type}, not labels")
    if cells.type == pa.bool_():
        return cells
    cells = _trimmed(cells.cast(pa.string()), MISSING_LABELS, notation)
    words = pc.unique(cells).drop_null()
    composed = pa.array([unicodedata.normalize("NFC", w) for w in words.to_pylist()], pa.string())
    return cells if composed == words else pc.take(composed, pc.index_in(cells, words))


def whole_as_integers(labels: Cells) -> Cells:
    """Only a whole column can say whether its labels are all plain whole numbers."""
    whole = r"^(0|-?[1-9]\d{0,17})$"
    if is_text(labels.type) and pc.all(pc.match_substring_regex(labels, whole)).as_py():
        return labels.cast(pa.int64())
    return labels
