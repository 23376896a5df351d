"""The ``fit`` and ``cluster`` commands, which hold their table's chosen columns in memory."""

import inspect
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchdensity._runtime.progress import progress_bar
from torchdensity._runtime.tensors import check_size
from torchdensity.cli import cells
from torchdensity.cli.cells import Array
from torchdensity.cli.columns import find_columns, numeric_columns, read_points
from torchdensity.cli.messages import counted, listed, note, quoted
from torchdensity.cli.models import build, is_classifier, take_arguments
from torchdensity.cli.results import report, result_schema
from torchdensity.cli.sinks import result_table
from torchdensity.cli.sources import Source, open_table
from torchdensity.serialization import check_destination, save


class _Roles(NamedTuple):
    """Positions of columns; there is at most one label and one weight."""

    features: list[int]
    label: list[int]
    weight: list[int]


class _NamedPoints:
    """An array that shows an estimator its column names, with no copy."""

    def __init__(self, points: Array, names: list[str]) -> None:
        self._points, self.column_names = points, names

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._points, dtype, copy=True) if copy else np.asarray(self._points, dtype)


def _find_roles(
    source: Source, columns: list[str], label: str | None, weight: str | None, kept: list[int]
) -> _Roles:
    labels = find_columns(source, [label] if label else [], "in --label")
    weights = find_columns(source, [weight] if weight else [], "in --weight")
    features = find_columns(source, columns, "in --columns")
    if labels and labels[0] in features:
        raise ValueError(f"column {label!r} is in both --label and --columns; choose one")
    features = features or numeric_columns(source, {*labels, *weights, *kept})
    # A model finds its features by name, so each name must be the only one of its kind.
    find_columns(source, [source.names[column] for column in features], "as a feature")
    check_size(source.row_count or 0, len(features), str(source.path))
    return _Roles(features, labels, weights)


def _read_labels(source: Source, column: int, pieces: list[Any]) -> Any:
    whole = pa.chunked_array([c for piece in pieces for c in piece.chunks], source.types[column])
    labels = cells.labels(whole, source.names[column], source.notation)
    if cells.is_text(labels.type):
        spellings: dict[str, str] = {}
        for label in pc.unique(labels).drop_null().to_pylist():
            if (other := spellings.setdefault(label.casefold(), label)) != label:
                note(f"Warning: {listed([other, label])} are counted as different classes.")
    return labels


def _fit(model: Any, source: Source, roles: _Roles, dtype: str | None) -> Array:
    """Fit the rows that have no missing value, and say which those are."""
    blocks, masks, weights, labels = [], [], [], []
    with progress_bar(sys.stderr.isatty(), "read", "rows", source.row_count) as bar:
        for first_row, batch in source.batches(roles.features + roles.label + roles.weight):
            points, complete = read_points(source, batch, first_row, roles.features, dtype)
            if roles.weight:
                values, weighted = read_points(source, batch, first_row, roles.weight, dtype)
                if (values < 0).any():
                    raise ValueError(
                        f"{source.path}: row {first_row + int((values < 0).argmax()):,}, column "
                        f"{quoted(source.names[roles.weight[0]])}: a weight cannot be negative"
                    )
                weights.append(values[:, 0])
                complete &= weighted
            labels += [batch[column] for column in roles.label]
            blocks.append(points)
            masks.append(complete)
            bar.update(len(points))
    points, complete = np.concatenate(blocks), np.concatenate(masks)
    blocks.clear()
    extras: dict[str, Any] = {}
    if roles.label:
        classes = _read_labels(source, roles.label[0], labels)
        complete &= classes.is_valid().to_numpy()
        extras["y"] = classes.filter(complete).to_numpy()
    if roles.weight:
        extras["sample_weight"] = np.concatenate(weights)[complete].astype(points.dtype)
    names = [source.names[column] for column in roles.features]
    if not complete.any():
        empty = [name for name, gaps in zip(names, np.isnan(points).T, strict=True) if gaps.all()]
        cause = f"; there is none in {listed(empty)}" if empty and len(points) else ""
        raise ValueError(f"{source.path} has no row with a value in every column used{cause}")
    points = points if complete.all() else points[complete]
    model.fit(_NamedPoints(points, names) if source.named else points, **extras)
    return complete


def _check_roles(model: Any, estimator: str, label: str | None, weight: str | None) -> None:
    if is_classifier(model) and not label:
        raise ValueError(f"the estimator {estimator} needs --label, the column of classes")
    if label and not is_classifier(model):
        raise ValueError(f"--label needs knn-classifier or kde-classifier, not {estimator}")
    if weight and "sample_weight" not in inspect.signature(model.fit).parameters:
        raise ValueError(f"the estimator {estimator} takes no --weight")


def fit(
    table: Path,
    out: Path,
    estimator: str | None,
    columns: list[str],
    label: str | None,
    weight: str | None,
    device: str | None,
    dtype: str | None,
    **options: Any,
) -> None:
    if out.suffix.lower() in (".csv", ".tsv", ".parquet", ".npy"):
        raise ValueError(f"--out {out} is named like a table; fit writes a .safetensors model")
    estimator = estimator or ("kde-classifier" if label else "kde")
    model = build(estimator, take_arguments(options), device)
    _check_roles(model, estimator, label, weight)
    check_destination(out)
    source = open_table(table, **options)
    complete = _fit(model, source, _find_roles(source, columns, label, weight, []), dtype)
    save(model, out)
    if left_out := int((~complete).sum()):
        note(f"Left out {counted(left_out, 'row')} with a missing value.")
    _describe(model)
    note(f"Fitted {type(model).__name__} to {counted(int(complete.sum()), 'row')}; wrote {out}.")


def cluster(
    table: Path,
    out: Path,
    columns: list[str],
    keep: list[str],
    weight: str | None,
    device: str | None,
    dtype: str | None,
    **options: Any,
) -> None:
    model = build("mean-shift", take_arguments(options), device)
    source = open_table(table, **options)
    kept = find_columns(source, keep, "in --keep")
    with result_table(out, result_schema(source, kept, [pa.field("cluster", pa.int64())])) as write:
        complete = _fit(model, source, _find_roles(source, columns, None, weight, kept), dtype)
        labels = np.zeros(len(complete), np.int64)
        labels[complete] = model.labels_.tolist()
        answers = pa.array(labels, mask=~complete)
        if not kept:
            write([answers])
        for first_row, batch in source.batches(kept) if kept else ():
            copied = [batch[column] for column in kept]
            write([*copied, answers.slice(first_row - 1, len(copied[0]))])
    _describe(model)
    report(source, out, len(complete), int((~complete).sum()))


def _describe(model: Any) -> None:
    bandwidth = getattr(model, "bandwidth_", None)
    if bandwidth is not None and hasattr(bandwidth, "tolist"):
        values = np.array(bandwidth.tolist())
        text = np.array2string(
            values, separator=", ", threshold=12, formatter={"all": "{:.4g}".format}
        )
        note(f"Bandwidth: {' '.join(text.split())}.")
    if hasattr(model, "cluster_centers_"):
        note(f"Found {counted(len(model.cluster_centers_), 'cluster')}.")
