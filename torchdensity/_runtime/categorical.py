"""Reading columns of categories into the same float tensor as the other columns.

A category that is a number or a boolean stands for itself there. Any other is stood for by its
position in its column's list of categories. So reading a tensor changes nothing, and fitted rows
and samples can be given back as queries.
"""

import math
import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdensity._runtime.arrays import NotNumbersError, as_numbers, is_number_type, plain_array
from torchdensity._runtime.labels import distinct, missing_values
from torchdensity._runtime.tables import Table, as_table

# For each column, its categories; or None if it holds measurements.
Categories = list[list[Any] | None]

# With fewer rows than this, even true categories may all differ.
_ROWS_TO_JUDGE = 20
_NEARLY_ALL = 0.9


class Cells:
    """Columns of any type, from a table, an array, a tensor or nested lists."""

    def __init__(self, values: Any, name: str, flat: bool | None = None) -> None:
        """``flat`` says whether all the values belong to one column; by default, if they are (N,)."""
        self.name, self.table = name, as_table(values, name)
        if self.table is not None:
            self.shape: tuple[int, ...] = self.table.shape
            self.count = self.shape[1]
            return
        if isinstance(values, Tensor):
            values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(
                force=True
            )
        array = plain_array(values, name)
        if array.dtype.kind == "U" and isinstance(values, list | tuple):
            array = plain_array(values, name, object)
        self.shape = array.shape
        self.count = (
            1 if array.ndim == 0 or (array.ndim == 1 if flat is None else flat) else self.shape[-1]
        )
        self.array = array.reshape(array.size // max(self.count, 1), self.count)
        # A table's Series has a type of its own, which the array has lost.
        self.declared = str(getattr(values, "dtype", "")).lower().startswith(("categor", "enum"))

    def column(self, axis: int) -> np.ndarray:
        column = self.array[:, axis] if self.table is None else self.table.column(axis)
        return column.astype(object) if column.dtype.kind in "UST" else column

    def column_name(self, axis: int) -> str:
        return (
            f"column {axis} of {self.name}" if self.table is None else self.table.column_name(axis)
        )

    def is_declared_categorical(self, axis: int) -> bool:
        return self.declared if self.table is None else self.table.is_declared_categorical(axis)

    def joined(self, columns: list[np.ndarray]) -> np.ndarray:
        return (np.stack(columns, 1) if columns else np.empty(0)).reshape(self.shape)


def named_axes(named: Any, table: Table | None, count: int) -> set[int]:
    """From labels, positions, or a boolean for each column."""
    listed = named.tolist() if hasattr(named, "tolist") else named
    listed = [listed] if isinstance(listed, str | numbers.Number) else list(listed)
    if listed and all(isinstance(entry, bool) for entry in listed) and len(listed) == count:
        return {axis for axis, chosen in enumerate(listed) if chosen}
    labels, axes = [] if table is None else table.labels, set()
    for entry in listed:
        if entry in labels and not isinstance(entry, bool):
            axes.add(labels.index(entry))
        elif (
            type(entry) is not bool
            and isinstance(entry, int | np.integer)
            and -count <= entry < count
        ):
            axes.add(int(entry) % count)
        else:
            known = labels[:20] or f"0 to {count - 1}"
            raise ValueError(f"categorical names {entry!r}, but the columns are {known}")
    return axes


def _reads_as_number(text: Any) -> bool:
    try:
        float(text)
    except (TypeError, ValueError):
        return False
    return True


def _kinds(column: np.ndarray) -> set[type]:
    """The types of the values that are present."""
    if column.dtype.kind != "O":
        return {column.dtype.type}
    return set(map(type, column[~missing_values(column)]))


def _is_categorical_text(column: np.ndarray, name: str, numbers_stay: bool) -> bool:
    """Text may also be numbers with a stray word among them, or names that tell rows apart."""
    present = column[~missing_values(column)].tolist()
    words = set(present)
    numeric = {word for word in words if _reads_as_number(word)}
    if numbers_stay and numeric == words:
        return False
    if numeric and 2 * sum(map(numeric.__contains__, present)) > len(present):
        stray = next((f" (but not {word!r})" for word in present if word not in numeric), "")
        raise NotNumbersError(
            f"{name} is text that is mostly numbers{stray}; convert it to numbers, "
            "or name it in categorical"
        )
    if len(present) >= _ROWS_TO_JUDGE and len(words) > _NEARLY_ALL * len(present):
        raise NotNumbersError(
            f"{name} is text that differs in nearly every row, like a name or an identifier; "
            "drop it, or name it in categorical"
        )
    return True


def _looks_categorical(cells: Cells, axis: int, column: np.ndarray, numbers_stay: bool) -> bool:
    kinds = _kinds(column)
    booleans = column.dtype.kind == "O" and bool(kinds) and kinds <= {bool, np.bool_}
    if booleans or cells.is_declared_categorical(axis):
        return not (
            numbers_stay and all(map(_reads_as_number, set(column[~missing_values(column)])))
        )
    text = any(issubclass(kind, str) for kind in kinds)
    return text and _is_categorical_text(column, cells.column_name(axis), numbers_stay)


def are_numbers(categories: list[Any]) -> bool:
    return is_number_type(type(categories[0]))


def _stand_ins(column: np.ndarray, known: list[Any], name: str) -> tuple[np.ndarray, list[Any]]:
    """The column as numbers, and the categories in it that are not yet ``known``."""
    kinds = _kinds(column)
    numeric = all(map(is_number_type, kinds))
    if are_numbers(known) if known else numeric:
        values = as_numbers(column, name)
        found = np.unique(values[values == values])
        if values.dtype.kind in "iu" and len(np.unique(found.astype(np.float64))) < len(found):
            raise ValueError(f"{name} has categories too large to tell apart; pass them as text")
        listed = [bool(v) for v in found] if kinds <= {bool, np.bool_} else found.tolist()
        exact_in_single = (found.astype(np.float32) == found).all()
        old = set(known)
        return values.astype("f4" if exact_in_single else "f8"), [v for v in listed if v not in old]
    present = ~missing_values(column)
    if numeric and present.any():
        raise NotNumbersError(f"{name} holds numbers, but its categories are like {known[0]!r}")
    found, codes = distinct(column[present], name)
    place = {category: code for code, category in enumerate(known)}
    new = [category for category in found if category not in place]
    place |= {category: code for code, category in enumerate(new, len(known))}
    values = np.full(len(column), np.nan, np.float32 if len(place) < 2**24 else np.float64)
    values[present] = np.array([place[category] for category in found])[codes]
    return values, new


def find_categories(
    values: Any, name: str, named: Any, numbers_stay: bool
) -> tuple[Any, Categories | None]:
    """The values as numbers, and the categories of the columns ``named``.

    With None for ``named``, those are the text, boolean and categorical columns; but if
    ``numbers_stay``, not those that can be read as numbers.
    """
    if named is None and _is_numeric(values):
        return values, None
    cells = Cells(values, name)
    axes = None if named is None else named_axes(named, cells.table, cells.count)
    if axes == set():
        return values, None
    columns, categories = [], []
    for axis in range(cells.count):
        column, label = cells.column(axis), cells.column_name(axis)
        if _looks_categorical(cells, axis, column, numbers_stay) if axes is None else axis in axes:
            declared = column[:0] if cells.table is None else cells.table.declared_categories(axis)
            _, known = _stand_ins(declared, [], label)
            column, found = _stand_ins(column, known, label)
            found = known + found
        else:
            column, found = as_numbers(column, label), []
        columns.append(column)
        categories.append(found or None)
    numeric = values if isinstance(values, Tensor) else _widened(cells, columns, categories)
    return numeric, categories if any(categories) else None


def _is_numeric(values: Any) -> bool:
    if isinstance(values, Table):
        return values.is_numeric()
    return isinstance(values, Tensor) or (
        isinstance(values, np.ndarray) and values.dtype.kind in "fiub"
    )


def _widened(cells: Cells, columns: list[np.ndarray], categories: Categories) -> np.ndarray:
    """The measurements decide the float type, as they would alone; with none it is float64."""
    joined = cells.joined(columns)
    measured = [c.dtype for c, known in zip(columns, categories, strict=True) if known is None]
    single = measured and np.result_type(*measured).kind == "f"
    return joined if single else joined.astype(np.float64)


def read_categories(
    values: Any, name: str, categories: Categories, flat: bool
) -> tuple[Any, Categories]:
    """The values as numbers, and the categories with any new ones after the old."""
    coded = _is_numeric(values) and not isinstance(values, Table)
    cells = Cells(values, name, flat)
    if cells.count != len(categories):
        return np.broadcast_to(np.float32(0), cells.shape), categories  # The caller says why.
    columns, grown = [], []
    for axis, known in enumerate(categories):
        column, label = cells.column(axis), cells.column_name(axis)
        if known is not None and (are_numbers(known) or not coded):
            column, new = _stand_ins(column, known, label)
            known = known + new
        else:
            column = as_numbers(column, label)
            if known is not None and not np.isin(column[column == column], range(len(known))).all():
                raise ValueError(f"{label} must hold positions among its {len(known)} categories")
        columns.append(column)
        grown.append(known)
    return values if coded else _widened(cells, columns, categories), grown


def stand_ins(categories: list[Any], like: Tensor) -> Tensor:
    """(K,): the number that stands for each of a column's categories."""
    if are_numbers(categories):
        return like.new_tensor(categories)
    return torch.arange(len(categories), dtype=like.dtype, device=like.device)


def _are_short_fractions(categories: list[Any]) -> bool:
    fractions = isinstance(categories[0], float) and any(c % 1 for c in categories)
    return fractions and len(set(np.array(categories, np.float32).tolist())) == len(categories)


def is_held(categories: list[Any], dtype: torch.dtype) -> bool:
    """Whether the float type holds each category's stand-in exactly."""
    exact = stand_ins(categories, torch.empty(0, dtype=torch.float64, device="cpu"))
    return torch.equal(exact.to(dtype).double(), exact)


def as_codes(points: Tensor, categories: Categories) -> Tensor:
    """(..., D) with each category as its position: K for one not among the K, NaN if missing."""
    columns = list(points.unbind(-1))
    for axis, known in enumerate(categories):
        if known is not None:
            column = columns[axis].detach().contiguous()
            values = stand_ins(known, points)
            if _are_short_fractions(known):
                # 0.1 is one category, whether it came as float32 or float64.
                column, values = column.float(), values.float()
            ranked, order = values.sort()
            place = torch.searchsorted(ranked, column).clamp_max(len(known) - 1)
            codes = torch.where(ranked[place] == column, order[place], len(known))
            columns[axis] = codes.to(points.dtype).masked_fill(column.isnan(), math.nan)
    return torch.stack(columns, -1)


def from_codes(points: Tensor, categories: Categories) -> Tensor:
    """The inverse of :func:`as_codes`, for known categories."""
    columns = [
        column if known is None else stand_ins(known, points)[column.long()]
        for column, known in zip(points.unbind(-1), categories, strict=True)
    ]
    return torch.stack(columns, -1)
