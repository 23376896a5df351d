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
from torchdensity.cli.messages import folded, listed, note, quoted
from torchdensity.cli.options import ROLES, Names
from torchdensity.cli.table import Batch, Table

# Beyond this many features, naming them through a table would copy an embedding bank twice over.
_MOST_TABLE_COLUMNS = 100


class Training(NamedTuple):
    features: Array | pa.Table
    names: list[str] | None
    categorical: list[int]  # among the features
    arguments: dict[str, Array | pa.Table]  # the rest of ``fit``'s
    complete: Array  # which of the table's rows these are


def _find_features(
    table: Table, names: Names, roles: dict[str, list[int]], takes_words: bool
) -> tuple[list[int], list[int]]:
    """All the features, and the categorical ones. Text is a feature only if it is named."""
    excluded = table.find(names.exclude, "in --exclude")
    named, declared = (
        [c for c in table.find(names.of(option), f"in --{option}") if c not in excluded]
        for option in ("columns", "categorical")
    )
    for role, columns in roles.items():
        if role != "weight" and (
            both := [table.names[c] for c in columns if c in named + declared]
        ):
            raise ValueError(f"column {listed(both)} is both a feature and in --{role}; choose one")
    if names.columns and not named:
        raise ValueError("--exclude leaves none of --columns")
    taken = {*excluded, *declared, *table.find(names.keep, "in --keep")}.union(*roles.values())
    if named:
        features = list(dict.fromkeys(named + declared))
    else:
        features = sorted(declared + numeric_columns(table, taken, needed=0 if declared else 1))
    # A model finds its features by name, so each name must be the only one of its kind.
    table.find([table.names[column] for column in features], "as a feature")
    check_size(table.row_count or 0, sum(map(table.width, features)), str(table))
    words = []
    if takes_words and (undeclared := [c for c in named if c not in declared]):
        first = next(table.batches(undeclared))
        words = [c for c in undeclared if cells.are_words(first.cells[c], first.part.notation)]
        for column in words:
            distinct = pc.count_distinct(first.labels(column)).as_py()
            if first.row_count >= 20 and distinct > 0.9 * first.row_count:
                raise ValueError(
                    f"column {quoted(table.names[column])} is text that differs in nearly every row, "
                    "like a name; leave it out, or name it in --categorical"
                )
    if words:
        note(f"Fitting {listed(table.names[column] for column in words)} as categories.")
    return features, declared + words


def _amounts(batch: Batch, role: str, column: int) -> Cells:
    values = batch.numbers(column)
    with batch.reading(column):
        if values.shape[1] > 1:
            raise BadCell(0, f" holds lists; --{role} needs one number a row")
        if role != "target" and (values < 0).any():
            raise BadCell(int((values < 0).argmax()), f": --{role} cannot be negative")
    return pa.chunked_array([pa.array(values[:, 0], from_pandas=True)])


def _joined(pieces: Sequence[Cells], kind: pa.DataType) -> Cells:
    kind = pieces[0].type if all(piece.type == pieces[0].type for piece in pieces) else kind
    return pa.chunked_array([chunk for piece in pieces for chunk in piece.cast(kind).chunks], kind)


def _joined_labels(pieces: Sequence[Cells]) -> Cells:
    labels = cells.whole_as_integers(_joined(pieces, pa.string()))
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


def _gathered(
    table: Table,
    measured: list[int],
    labelled: list[int],
    amounts: dict[int, str],
    dtype: str | None,
) -> tuple[Array, Array, dict[int, Cells]]:
    """The ``measured`` columns as points, which of them are complete, and the other columns whole."""
    blocks, masks = [], []
    pieces: dict[int, list[Cells]] = {column: [] for column in (*labelled, *amounts)}
    with progress_bar(sys.stderr.isatty(), "read", "rows", table.row_count) as bar:
        for batch in table.batches([*measured, *pieces]):
            points, complete = read_points(batch, measured, dtype)
            blocks.append(points)
            masks.append(complete)
            for c, held in pieces.items():
                held.append(_amounts(batch, amounts[c], c) if c in amounts else batch.labels(c))
            bar.update(len(points))
    whole = {
        column: _joined(held, pa.float64()) if column in amounts else _joined_labels(held)
        for column, held in pieces.items()
    }
    return np.concatenate(blocks), np.concatenate(masks), whole


def read_training(table: Table, names: Names, dtype: str | None, takes_words: bool) -> Training:
    """The rows that have no missing value."""
    roles = {role: table.find(names.of(role), f"in --{role}") for role in ROLES if names.of(role)}
    features, categorical = _find_features(table, names, roles, takes_words)
    measured = [column for column in features if column not in categorical]
    amounts = {c: role for role in roles if not ROLES[role].holds_labels for c in roles[role]}
    labelled = categorical + [c for role in roles if ROLES[role].holds_labels for c in roles[role]]
    points, complete, whole = _gathered(table, measured, labelled, amounts, dtype)
    _refuse_total(table, points)
    for column in roles.get("label", ()):
        _refuse_measurements(whole[column], table.names[column])
    for held in whole.values():
        complete &= held.is_valid().to_numpy()
    measures = feature_names(table, measured)
    if not complete.any():
        empty = [
            name for name, gaps in zip(measures, np.isnan(points).T, strict=True) if gaps.all()
        ]
        empty += [table.names[c] for c, held in whole.items() if held.null_count == len(held)]
        cause = f"; there is none in {listed(empty)}" if empty and len(points) else ""
        raise ValueError(f"{table} has no row with a value in every column used{cause}")
    points = points if complete.all() else points[complete]
    named = {table.names[column]: held.filter(complete) for column, held in whole.items()}
    arguments = {}
    for role, columns in roles.items():
        part = pa.table({table.names[column]: whole[column].filter(complete) for column in columns})
        if role == "target":
            part = part.cast(
                pa.schema((name, dtype or points.dtype.name) for name in part.column_names)
            )
        arguments[ROLES[role].argument] = part if role == "target" else part[0].to_numpy()
    titles = feature_names(table, features)
    if categorical or (table.named and len(titles) <= _MOST_TABLE_COLUMNS):
        points = pa.table(named | dict(zip(measures, points.T, strict=True))).select(titles)
    axes = [titles.index(table.names[column]) for column in categorical]
    return Training(points, titles if table.named else None, axes, arguments, complete)
