"""The rows that ``fit`` and ``cluster`` hold in memory, as the arguments of an estimator's ``fit``."""

import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchdensity._runtime.progress import progress_bar
from torchdensity._runtime.tensors import check_size
from torchdensity.cli import cells
from torchdensity.cli.cells import Array, BadCell, Cells
from torchdensity.cli.columns import feature_names, numeric_columns, read_points
from torchdensity.cli.messages import folded, listed, note
from torchdensity.cli.options import ROLES, Names
from torchdensity.cli.table import Batch, Table


class Training(NamedTuple):
    points: Array
    names: list[str] | None
    arguments: dict[str, Array]  # the rest of ``fit``'s, one value a row
    complete: Array  # which of the table's rows these are


def _find_features(table: Table, names: Names, roles: dict[str, list[int]]) -> list[int]:
    excluded = table.find(names.exclude, "in --exclude")
    features = table.find(names.columns, "in --columns")
    for role, columns in roles.items():
        if role != "weight" and (both := [table.names[c] for c in columns if c in features]):
            raise ValueError(f"column {listed(both)} is in both --{role} and --columns; choose one")
    if features and not (features := [c for c in features if c not in excluded]):
        raise ValueError("--exclude leaves none of --columns")
    taken = {*excluded, *table.find(names.keep, "in --keep")}.union(*roles.values())
    features = features or numeric_columns(table, taken)
    # A model finds its features by name, so each name must be the only one of its kind.
    table.find([table.names[column] for column in features], "as a feature")
    check_size(table.row_count or 0, sum(map(table.width, features)), str(table))
    return features


def _amounts(batch: Batch, role: str, columns: list[int]) -> Array:
    values = read_points(batch, columns, None)[0]
    with batch.reading(columns[0]):
        if values.shape[1] > 1:
            raise BadCell(0, f" holds lists; --{role} needs one number a row")
        if (values < 0).any():
            raise BadCell(int((values < 0).argmax()), f": --{role} cannot be negative")
    return values[:, 0]


def joined_labels(pieces: Sequence[Cells]) -> Cells:
    kind = pa.bool_() if all(piece.type == pa.bool_() for piece in pieces) else pa.string()
    labels = pa.chunked_array([c for piece in pieces for c in piece.cast(kind).chunks], kind)
    labels = cells.whole_as_integers(labels)
    spellings: dict[str, str] = {}
    for label in pc.unique(labels).drop_null().to_pylist() if cells.is_text(labels.type) else ():
        if (other := spellings.setdefault(re.sub(r"\.0*$", "", folded(label)), label)) != label:
            note(f"Warning: {listed([other, label])} are counted as different labels.")
    return labels


def _refuse_measurements(labels: Cells, name: str) -> None:
    distinct = pc.unique(labels).drop_null()
    if (
        cells.is_text(labels.type)
        and 2 * len(distinct) > max(4, len(labels))
        and pc.all(pc.match_substring_regex(distinct, f"^{cells.NUMBER}$")).as_py()
        and (distinct.cast(pa.float64()).to_numpy() % 1).any()
    ):
        raise ValueError(
            f"--label {name} holds continuous values, not classes; to predict them, use --target"
        )


def _refuse_total(table: Table, points: Array) -> None:
    if table.parts[-1].ends_with_total and len(table.parts) == 1 and len(points) > 2:
        sums = np.nansum(points[:-1], 0)
        if (np.isclose(points[-1], sums, rtol=1e-3, atol=0) & (sums != 0)).any():
            place = table.parts[0].place(len(points))
            raise ValueError(f"{place} is the total of the rows above it; remove it")


def read_training(table: Table, names: Names, dtype: str | None) -> Training:
    """The rows that have no missing value."""
    roles = {role: table.find(names.of(role), f"in --{role}") for role in ROLES if names.of(role)}
    features = _find_features(table, names, roles)
    blocks, masks = [], []
    pieces: dict[str, list[Array | Cells]] = {role: [] for role in roles}
    with progress_bar(sys.stderr.isatty(), "read", "rows", table.row_count) as bar:
        for batch in table.batches(set(features).union(*roles.values())):
            points, complete = read_points(batch, features, dtype)
            for role, columns in roles.items():
                labels = ROLES[role].holds_labels
                pieces[role].append(
                    batch.labels(columns[0]) if labels else _amounts(batch, role, columns)
                )
            blocks.append(points)
            masks.append(complete)
            bar.update(len(points))
    points, complete = np.concatenate(blocks), np.concatenate(masks)
    blocks.clear()
    _refuse_total(table, points)
    whole = {}
    for role, held in pieces.items():
        if ROLES[role].holds_labels:
            whole[role] = joined_labels(held)
        else:
            whole[role] = pa.chunked_array([pa.array(np.concatenate(held), from_pandas=True)])
        complete &= whole[role].is_valid().to_numpy()
    if "label" in whole:
        _refuse_measurements(whole["label"], names.label[0])
    titles = feature_names(table, features)
    if not complete.any():
        empty = [name for name, gaps in zip(titles, np.isnan(points).T, strict=True) if gaps.all()]
        empty += [names.of(role)[0] for role, held in whole.items() if held.null_count == len(held)]
        cause = f"; there is none in {listed(empty)}" if empty and len(points) else ""
        raise ValueError(f"{table} has no row with a value in every column used{cause}")
    return Training(
        points if complete.all() else points[complete],
        titles if table.named else None,
        {ROLES[role].argument: held.filter(complete).to_numpy() for role, held in whole.items()},
        complete,
    )
