"""Class labels and categories of any type, and their numbering."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdensity._runtime.arrays import is_missing, is_number_type, plain_array, unwrapped
from torchdensity._runtime.progress import warn
from torchdensity._runtime.tables import as_table


def object_array(values: list[Any]) -> np.ndarray:
    """(N,), even if the values are tuples."""
    return np.fromiter(values, object, len(values))


def label_array(y: Any, count: int, name: str = "y") -> np.ndarray:
    """(count,) labels of their own type, none of them missing."""
    if y is None:
        raise ValueError(
            f"a classifier requires {name} to be passed, but the target {name} is None"
        )
    if isinstance(y, Tensor):
        labels = (y.float() if y.dtype == torch.bfloat16 else y).numpy(force=True)
    elif (table := as_table(y, name)) is not None:
        labels = table.column(0)[:, None] if table.shape[1] == 1 else np.empty(table.shape, bool)
    else:
        labels = plain_array(y, name)
        if labels.dtype.kind in "US" and isinstance(y, list | tuple):
            # NumPy would turn 1 and "1" into one class, and NaN into "nan".
            given = np.array(unwrapped(y, name), object)
            labels = labels if all(isinstance(v, str | bytes) for v in given.flat) else given
    if labels.shape == (count, 1):
        labels = labels[:, 0]
        if exceptions := sys.modules.get("sklearn.exceptions"):
            message = "A column-vector y was passed when a 1d array was expected; it is read as one"
            warn(message, exceptions.DataConversionWarning)
    if labels.shape != (count,):
        raise ValueError(
            f"{name} must hold one label for each of the {count} rows, got shape {labels.shape}"
        )
    if (missing := missing_values(labels)).any():
        raise ValueError(
            f"{name} is missing (NaN or None) in row {missing.argmax()}; drop such rows"
        )
    return labels


def missing_values(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind not in "OT":
        return labels != labels
    listed = labels.tolist()
    if set(map(type, listed)) <= {str, int, bool}:
        return np.zeros(len(listed), bool)
    return np.fromiter(map(is_missing, listed), bool, len(listed))


def distinct(labels: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct labels, and each label's position among them."""
    if labels.dtype.kind not in "OT":
        classes = np.unique(labels)
        return classes, np.searchsorted(classes, labels)
    listed = labels.tolist()
    try:
        found = set(listed)
    except TypeError as error:
        raise TypeError(
            f"{name} must hold one label a row, such as a number or text: {error}"
        ) from None
    try:
        ordered = sorted(found)
    except TypeError:
        if len(set(map(type, found))) > 1:
            raise TypeError(f"{name} mixes labels that cannot be sorted; use one type") from None
        ordered = sorted(found, key=repr)
    place = {label: code for code, label in enumerate(ordered)}
    codes = np.fromiter(map(place.__getitem__, listed), np.int64, len(listed))
    return object_array(ordered).astype(labels.dtype), codes


def read_labels(y: Any, count: int, name: str = "y") -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each of the ``count`` rows' position among them."""
    classes, codes = distinct(label_array(y, count, name), name)
    if classes.dtype.kind in "fO":
        for label in classes.tolist():
            if is_number_type(type(label)) and (abs(label) == np.inf or label != int(label)):
                raise ValueError(
                    f"Unknown label type: {name} is continuous (it holds {label}), as a regression "
                    "target is. Use a regressor; or, if these are classes, pass them as text"
                )
    return classes, codes


def saved_classes(classes: np.ndarray) -> tuple[list[Any], Any]:
    """A list of the classes and a description of their array's type, for :func:`loaded_classes`."""
    dtype = classes.dtype
    if dtype.kind == "S":
        classes = np.char.decode(classes, "latin-1")
    elif dtype.kind in "mM":
        classes = classes.astype(str if dtype.kind == "M" else np.int64)
    return classes.tolist(), "T" if dtype.kind == "T" else np.lib.format.dtype_to_descr(dtype)


def loaded_classes(listed: list[Any], description: Any) -> np.ndarray:
    dtype = np.lib.format.descr_to_dtype(description)
    if dtype.kind == "O":
        return object_array(listed)
    return np.array([c.encode("latin-1") for c in listed] if dtype.kind == "S" else listed, dtype)
