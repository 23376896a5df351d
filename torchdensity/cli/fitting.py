"""The ``fit`` and ``cluster`` commands."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from torchdensity.cli.cells import Array
from torchdensity.cli.messages import counted, note
from torchdensity.cli.models import build, offers
from torchdensity.cli.options import ROLES, Names
from torchdensity.cli.results import among_nulls, report, result_schema
from torchdensity.cli.sinks import result_table
from torchdensity.cli.table import Reading, Table
from torchdensity.cli.training import read_training
from torchdensity.serialization import check_destination, save

# Beyond this many features, naming them through a table would copy an embedding bank twice over.
_MOST_TABLE_COLUMNS = 100


def _check_roles(model: Any, estimator: str, names: Names) -> None:
    classifies = offers(model, "predict_proba")
    if classifies and not names.label:
        raise ValueError(f"the estimator {estimator} needs --label, the column of classes")
    if names.label and not classifies:
        raise ValueError(f"--label needs knn-classifier or kde-classifier, not {estimator}")
    for role, (argument, *_) in ROLES.items():
        if names.of(role) and argument not in inspect.signature(model.fit).parameters:
            raise ValueError(f"the estimator {estimator} takes no --{role}")


def _fit(model: Any, table: Table, names: Names, dtype: str | None) -> Array:
    """Fit the rows that have no missing value, and say which those are."""
    points, titles, arguments, complete = read_training(table, names, dtype)
    if titles is not None and len(titles) <= _MOST_TABLE_COLUMNS:
        model.fit(pa.table(list(points.T), titles), **arguments)
    else:
        model.fit(points, **arguments)._feature_names = titles
    return complete


def fit(
    reading: Reading,
    out: Path,
    estimator: str | None,
    names: Names,
    arguments: Mapping[str, Any],
    device: str | None,
) -> None:
    if out.suffix.lower() in (".csv", ".tsv", ".parquet", ".npy"):
        raise ValueError(f"--out {out} is named like a table; fit writes a .safetensors model")
    estimator = estimator or ("kde-classifier" if names.label else "kde")
    model = build(estimator, arguments, device)
    _check_roles(model, estimator, names)
    check_destination(out)
    complete = _fit(model, reading.open(names.every()), names, reading.dtype)
    save(model, out)
    if left_out := int((~complete).sum()):
        note(f"Left out {counted(left_out, 'row')} with a missing value.")
    _describe(model)
    note(f"Fitted {type(model).__name__} to {counted(int(complete.sum()), 'row')}; wrote {out}.")


def cluster(
    reading: Reading, out: Path, names: Names, arguments: Mapping[str, Any], device: str | None
) -> None:
    model: Any = build("mean-shift", arguments, device)
    table, schema = reading.open(names.every()), pa.schema({"cluster": pa.int64()})
    kept = table.find(names.keep, "in --keep")
    with result_table(out, result_schema(table, kept, schema)) as write:
        complete = _fit(model, table, names, reading.dtype)
        labels = among_nulls(pa.table([model.labels_.tolist()], schema=schema), complete).column(0)
        if not kept:
            write([labels])
        for batch in table.batches(kept) if kept else ():
            count = len(batch.cells[kept[0]])
            write([*(batch.cells[column] for column in kept), labels[:count]])
            labels = labels[count:]
    _describe(model)
    report(table, out, len(complete), int((~complete).sum()))


def _describe(model: Any) -> None:
    if offers(model, "summary"):
        note(str(model.summary()))
    elif hasattr(bandwidth := getattr(model, "bandwidth_", None), "tolist"):
        values = np.array(bandwidth.tolist())
        text = np.array2string(
            values, separator=", ", threshold=12, formatter={"all": "{:.4g}".format}
        )
        note(f"Bandwidth: {' '.join(text.split())}.")
    if hasattr(model, "cluster_centers_"):
        note(f"Found {counted(len(model.cluster_centers_), 'cluster')}.")
