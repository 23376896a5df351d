"""Tables from pandas, polars, Arrow and the like, whose columns match by label."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from torchdensity._runtime.arrays import NotNumbersError, as_numbers, plain_array

if TYPE_CHECKING:
    import narwhals as nw

Labels = Sequence[Hashable]
_NEVER_TABLES = (Tensor, np.ndarray, np.generic, list, tuple, range, float, int, str, type(None))


class Table:
    """A data frame with its columns' labels, which may be of any type."""

    def __init__(self, frame: "nw.DataFrame[Any]", name: str) -> None:
        self.frame, self.name = frame, name
        self.labels: list[Any] = frame.columns

    @property
    def shape(self) -> tuple[int, int]:
        return self.frame.shape

    def column_name(self, axis: int) -> str:
        return f"column {self.labels[axis]!r} of {self.name}"

    def column(self, axis: int) -> np.ndarray:
        """Of the type that it has in the table."""
        name = self.column_name(axis)
        values = plain_array(self.frame.get_column(self.labels[axis]).to_native(), name)
        if values.ndim != 1:
            raise NotNumbersError(f"{name} holds lists; give each element a column of its own")
        return values

    def is_declared_categorical(self, axis: int) -> bool:
        import narwhals as nw

        return self.frame.get_column(self.labels[axis]).dtype in (
            nw.Categorical,
            nw.Enum,
            nw.Boolean,
        )

    def declared_categories(self, axis: int) -> np.ndarray:
        """Those that the column's type lists, whether or not they occur."""
        import narwhals as nw

        column, library = self.frame.get_column(self.labels[axis]), self.frame.implementation
        # A polars Categorical lists whatever text the process has seen; its Enum is a declaration.
        if column.dtype not in ((nw.Enum,) if library.is_polars() else (nw.Categorical, nw.Enum)):
            return np.empty(0, object)
        # narwhals would turn them all into text.
        native = column.to_native()
        if library.is_pyarrow():
            return np.asarray(native.combine_chunks().dictionary)
        return np.asarray(getattr(native.dtype, "categories", ()))

    def is_numeric(self) -> bool:
        return all(kind.is_float() or kind.is_integer() for kind in self.frame.schema.values())

    def numbers(self) -> np.ndarray:
        """(N, D), with NaN for whatever is missing."""
        # Converting a whole table finds one type for all columns, and would turn dates into counts.
        if self.is_numeric():
            whole = np.asarray(self.frame.to_native())
            if whole.dtype.kind in "fiu":
                return whole
        axes = range(len(self.labels))
        return np.stack([as_numbers(self.column(d), self.column_name(d)) for d in axes], 1)

    def matched(self, wanted: Labels | None) -> "Table":
        """With the columns of those labels, in that order."""
        order = None if wanted is None else positions(self.labels, wanted, self.name)
        return self if order is None else Table(self.frame[:, order], self.name)


def as_table(values: Any, name: str) -> Table | None:
    """None if ``values`` is something else."""
    if isinstance(values, _NEVER_TABLES):
        return None
    if isinstance(values, Table):
        return values
    import narwhals as nw  # Not at the top: arrays and tensors need not wait for it.

    try:
        frame = nw.from_native(values, pass_through=True)
        if frame is values and hasattr(type(values), "column_names"):
            frame = nw.from_arrow(values, backend="pyarrow")  # An Arrow record batch.
    except nw.exceptions.DuplicateError as error:
        raise ValueError(f"{name} repeats a column name; rename the columns. {error}") from None
    if isinstance(frame, nw.LazyFrame):
        raise NotNumbersError(f"{name} is a lazy table; collect it first")
    return Table(frame, name) if isinstance(frame, nw.DataFrame) else None


def _only_numbered(labels: Labels) -> bool:
    """Whether they are 0, 1, 2..., which pandas gives to columns that nobody named."""
    return all(type(label) is int and label == place for place, label in enumerate(labels))


def positions(labels: Labels, wanted: Labels, name: str) -> list[int] | None:
    """Where each wanted label is among ``labels``; None if the columns are to stay as they are."""
    if labels == wanted:
        return None
    place = {label: axis for axis, label in enumerate(labels)}
    missing = [label for label in wanted if label not in place]
    numbered = _only_numbered(labels), _only_numbered(wanted)
    if all(numbered) or (any(numbered) and len(missing) == len(wanted)):
        return None
    if missing:
        raise ValueError(f"{name} lacks the columns {missing[:20]} that the data has")
    if len(place) < len(labels):
        raise ValueError(f"{name} repeats a label; rename its entries")
    return [place[label] for label in wanted]


def _is_labelled_row(values: Any, wanted: Labels) -> bool:
    if not hasattr(type(values), "iloc") or values.ndim != 1:
        return False
    # For data of one column, a Series is usually that column.
    only = wanted[0]
    return len(wanted) > 1 or (
        isinstance(only, str) and only != values.name and only in values.index
    )


def by_label(values: Any, wanted: Labels | None, name: str) -> Any:
    """A table, a pandas Series as one row, or a list of such rows, in the order of ``wanted``.

    Whatever has no labels comes back as it is.
    """
    if (
        isinstance(values, list | tuple)
        and wanted
        and values
        and _is_labelled_row(values[0], wanted)
    ):
        return [by_label(row, wanted, name) for row in values]
    if (table := as_table(values, name)) is not None:
        return table.matched(wanted)
    if wanted and _is_labelled_row(values, wanted):
        order = positions(values.index.tolist(), wanted, name)
        return values if order is None else values.iloc[order]
    return values


def labels_of(data: Any) -> list[Any] | None:
    """A table's labels; None for anything else."""
    table = as_table(data, "data")
    return None if table is None else table.labels


def per_column(setting: Any, labels: Labels | None, name: str) -> Any:
    """A setting in the order of the data's ``labels``, if it is a pandas Series or a covariance table."""
    if labels is None or not hasattr(type(setting), "iloc"):
        return setting
    # One whose labels are all foreign, such as a Series of quantiles, is a plain list.
    axes = [axis.tolist() for axis in setting.axes]
    if not any(label in axis for axis in axes for label in labels) or _only_numbered(axes[0]):
        return setting
    orders = [positions(axis, labels, name) for axis in axes]
    return setting.iloc[tuple(slice(None) if order is None else order for order in orders)]
