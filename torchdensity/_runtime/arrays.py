"""From lists, masked arrays and single columns to plain NumPy arrays, with no change of meaning."""

import datetime
import decimal
import itertools
import numbers
from typing import Any

import numpy as np
from torch import Tensor

_DEEPEST_LIST = 32
_TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
_NUMBERS = (numbers.Real, decimal.Decimal, np.bool_)
_TIME_CURE = (
    "convert them to numbers in a unit of your choice, such as days since a fixed date: "
    "(t - start) / timedelta(days=1)"
)


class NotNumbersError(TypeError, ValueError):
    """Values that are not real numbers. NumPy calls that a TypeError, and scikit-learn a ValueError."""


def shape_of(values: Any) -> tuple[int, ...]:
    """The shape that ``values`` would have as an array, found without making one."""
    lengths: list[int] = []
    while isinstance(values, list | tuple | range) and len(lengths) < _DEEPEST_LIST:
        lengths.append(len(values))
        values = values[0] if values else None
    shape = getattr(values, "shape", ())
    return (*lengths, *shape) if isinstance(shape, tuple) else tuple(lengths)


def is_missing(value: Any) -> bool:
    if value is None or value is np.ma.masked or type(value).__name__ == "NAType":
        return True
    differs = value != value
    return isinstance(differs, bool | np.bool_) and bool(differs)


def is_number_type(kind: type) -> bool:
    # NumPy counts a duration as an integer.
    return not issubclass(kind, _TIMES) and issubclass(kind, _NUMBERS)


def _unit_of(values: Any) -> Any:
    """Of a quantity from pint, unyt or Astropy, or of a column of them."""
    # A pandas Series answers for its index's labels as if they were attributes.
    holder = values.dtype if hasattr(type(values), "iloc") else values
    unit = getattr(holder, "units", getattr(holder, "unit", None))
    return None if isinstance(unit, str) else unit


def _refuse_units(values: Any, name: str) -> None:
    if (unit := _unit_of(values)) is not None:
        raise NotNumbersError(
            f"{name} holds quantities in {unit}; pass their magnitudes, in one unit throughout"
        )


def _is_plain(values: list[Any] | tuple[Any, ...]) -> bool:
    for _ in range(_DEEPEST_LIST):
        kinds = set(map(type, values))
        if not kinds or not kinds <= {list, tuple}:
            return all(
                k in (float, int, str, np.ndarray, Tensor) or is_number_type(k) for k in kinds
            )
        values = list(itertools.chain.from_iterable(values))
    return True  # NumPy refuses it.


def unwrapped(values: Any, name: str) -> Any:
    """With masked values made missing, and quantities refused: NumPy would drop masks and units."""
    if isinstance(values, list | tuple):
        return values if _is_plain(values) else [unwrapped(value, name) for value in values]
    _refuse_units(values, name)
    if not isinstance(values, np.ma.MaskedArray):
        return values
    if not np.ma.is_masked(values):
        return values.data
    if values.dtype.kind in "mM":
        return np.where(values.mask, values.dtype.type("NaT"), values.data)
    gap: Any = np.nan if values.dtype.kind in "fiub" else None
    return np.where(values.mask, gap, values.data)


def plain_array(values: Any, name: str, dtype: Any = None) -> np.ndarray:
    """An array of whatever type the values have. It may share their memory."""
    if hasattr(type(values), "toarray"):
        raise NotNumbersError(f"{name} is sparse; convert it with .toarray()")
    values = unwrapped(values, name)
    try:
        return np.asarray(values, dtype)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of equal length: {error}") from None


def as_numbers(array: np.ndarray, name: str) -> np.ndarray:
    """An array of booleans, integers or floats, with NaN for whatever is missing."""
    kind = array.dtype.kind
    if kind in "fiub":
        return array
    if kind == "c":
        raise complex_error(name)
    if kind in "mM":
        raise NotNumbersError(f"{name} holds dates or durations ({array.dtype}); {_TIME_CURE}")
    if kind != "O":
        raise NotNumbersError(f"{name} must hold real numbers, got dtype {array.dtype}")
    if all(map(is_number_type, set(map(type, array.flat)))):
        return array.astype(np.float64)
    result = np.empty(array.shape)
    for index, value in np.ndenumerate(array):
        result[index] = _as_number(value, name, index)
    return result


def _as_number(value: Any, name: str, index: tuple[int, ...]) -> float:
    if isinstance(value, float | int):
        return value
    if is_missing(value):
        return np.nan
    where = f"{value!r:.80} at {list(index)}"
    if isinstance(value, _TIMES) or type(value).__name__ == "Period":
        raise NotNumbersError(f"{name} holds dates, times or durations ({where}); {_TIME_CURE}")
    if isinstance(value, complex | np.complexfloating):
        raise complex_error(name)
    _refuse_units(value, name)
    try:
        return float(value)
    except (TypeError, ValueError) as error:
        raise NotNumbersError(
            f"{name} must hold only numbers, but has {where}; convert or drop it ({error!s:.160})"
        ) from None


def complex_error(name: str) -> NotNumbersError:
    return NotNumbersError(
        f"Complex data not supported: {name} is complex; "
        "pass the real and imaginary parts as two columns"
    )
