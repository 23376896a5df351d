"""JSON that keeps the types of labels and arguments. Reading it runs no code from the text."""

import datetime
import decimal
import fractions
import importlib
import json
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

import numpy as np

FUNCTION = {"function": True}  # Stands for a function, which is not saved.
_TYPE = "$type"


def _pandas(name: str) -> Callable[..., Any]:
    return lambda *fields: getattr(importlib.import_module("pandas"), name)(*fields)


def _zone(moment: Any) -> str | None:
    return getattr(moment.tzinfo, "key", None)


def _datetime(text: str, zone: str | None) -> datetime.datetime:
    moment = datetime.datetime.fromisoformat(text)
    return moment if zone is None else moment.astimezone(zoneinfo.ZoneInfo(zone))


def _timestamp(text: str, zone: str | None, unit: str) -> Any:
    moment = _pandas("Timestamp")(text).as_unit(unit)
    return moment if zone is None else moment.tz_convert(zone)


# By the type's name: from a value to its fields, and back.
_TYPES: dict[str, tuple[Callable[[Any], Any], Callable[..., Any]]] = {
    "tuple": (list, lambda *items: items),
    "set": (list, lambda *items: set(items)),
    "frozenset": (list, lambda *items: frozenset(items)),
    "dict": (lambda v: [list(pair) for pair in v.items()], lambda *pairs: dict(pairs)),
    "bytes": (lambda v: [v.hex()], bytes.fromhex),
    "complex": (lambda v: [v.real, v.imag], complex),
    "Decimal": (lambda v: [str(v)], decimal.Decimal),
    "Fraction": (lambda v: [v.numerator, v.denominator], fractions.Fraction),
    "UUID": (lambda v: [v.hex], uuid.UUID),
    "date": (lambda v: [v.isoformat()], datetime.date.fromisoformat),
    "time": (lambda v: [v.isoformat()], datetime.time.fromisoformat),
    "datetime": (lambda v: [v.isoformat(), _zone(v)], _datetime),
    "timedelta": (lambda v: [v.days, v.seconds, v.microseconds], datetime.timedelta),
    "datetime64": (lambda v: [str(v)], np.datetime64),
    "timedelta64": (lambda v: [int(v.view("i8")), np.datetime_data(v.dtype)], np.timedelta64),
    "Timestamp": (lambda v: [v.isoformat(), _zone(v), v.unit], _timestamp),
    "Timedelta": (lambda v: [v.to_timedelta64()], _pandas("Timedelta")),
    "Period": (lambda v: [v.start_time, v.freqstr], _pandas("Period")),
    "Interval": (lambda v: [v.left, v.right, v.closed], _pandas("Interval")),
}


def _encoded(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | range):
        return [_encoded(item) for item in value]
    if isinstance(value, dict) and _TYPE not in value and all(type(key) is str for key in value):
        return {key: _encoded(item) for key, item in value.items()}
    for kind in type(value).__mro__:
        if kind.__name__ in _TYPES:
            return {_TYPE: kind.__name__, "fields": _encoded(_TYPES[kind.__name__][0](value))}
    if isinstance(value, np.longdouble):
        return float(value)
    if hasattr(value, "tolist"):
        return _encoded(value.tolist())
    if hasattr(value, "to_numpy"):
        return _encoded(value.to_numpy())
    if callable(value):
        return FUNCTION
    raise TypeError(
        f"cannot save {value!r}: a model file holds no {type(value).__name__}; "
        "use numbers or text in its place, or pickle the model"
    )


def _decoded(entry: dict[str, Any]) -> Any:
    return _TYPES[entry[_TYPE]][1](*entry["fields"]) if _TYPE in entry else entry


def dumps(value: Any) -> str:
    """Arrays become lists, and functions ``FUNCTION``."""
    return json.dumps(_encoded(value))


loads: Callable[[str], Any] = json.JSONDecoder(object_hook=_decoded).decode
