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


def _check_roles(model: Any, estimator: str, names: Names) -> None:
    accepted = inspect.signature(model.fit).parameters
    classifies = offers(model, "predict_proba")
    predicts = offers(model, "target_names_in_")
    for role, wanted, others in (
        ("label", classifies, "knn-classifier or kde-classifier"),
        ("target", predicts, "regressor or conditional"),
    ):
        if wanted and not names.of(role):
            raise ValueError(f"the estimator {estimator} needs --{role}, the column to predict")
        if names.of(role) and not wanted:
            raise ValueError(f"--{role} needs {others}, not {estimator}")
    for role, (argument, *_) in ROLES.items():
        if names.of(role) and argument not in accepted:
            raise ValueError(f"the estimator {estimator} takes no --{role}")
    if names.categorical and "categorical" not in model.get_params():
        raise ValueError(f"the estimator {estimator} takes no --categorical")


def _fit(model: Any, table: Table, names: Names, dtype: str | None) -> Array:
    """Fit the rows that have no missing value, and say which those are."""
    training = read_training(table, names, dtype, "categorical" in model.get_params())
    if training.categorical:
        model.set_params(categorical=training.categorical)
    model.fit(training.features, **training.arguments)._feature_names = training.names
    return training.complete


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
    estimator = estimator or (
        "kde-classifier" if names.label else "regressor" if names.target else "kde"
    )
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
            count = batch.row_count
            write([*(batch.cells[column] for column in kept), labels[:count]])
            labels = labels[count:]
    _describe(model)
    report(table, out, len(complete), int((~complete).sum()))


def _describe(model: Any) -> None:
    if offers(model, "summary"):
        note(str(model.summary()))
    elif hasattr(getattr(model, "bandwidth_", None), "tolist"):
        values = np.array(model.bandwidth_.tolist())
        text = np.array2string(
            values, separator=", ", threshold=12, formatter={"all": "{:.4g}".format}
        )
        note(f"Bandwidth: {' '.join(text.split())}.")
    if offers(model, "offset_"):
        rows = len(model.scores_)
        if model.alpha <= 1 / (rows + 1):
            note(f"Warning: {rows:,} rows give no p-value under --alpha {model.alpha}; raise it.")
        else:
            note(
                f"Of the fitted rows, {int((model.scores_ < model.offset_).sum()):,} are outliers."
            )
    if hasattr(model, "cluster_centers_"):
        note(f"Found {counted(len(model.cluster_centers_), 'cluster')}.")
