"""The ``score`` command: read a batch, score it, write it."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from torchdensity._runtime.progress import progress_bar
from torchdensity.cli import ranks
from torchdensity.cli.columns import find_columns, model_columns, read_points
from torchdensity.cli.models import Scorer, choose_device
from torchdensity.cli.results import report, result_schema
from torchdensity.cli.sinks import result_table
from torchdensity.cli.sources import open_table
from torchdensity.serialization import load


def score(model: Path, p_value: bool, device: str | None, timeout: int, **options: Any) -> None:
    chosen = choose_device(device)
    scorer = Scorer(load(model, chosen), p_value)
    if not ranks.launched():
        _stream(scorer, scorer, **options)
        return
    with ranks.team(scorer, chosen, timeout) as team:
        if team.leads:
            _stream(scorer, team.share, **options)
        else:
            team.serve()


def _stream(
    scorer: Scorer,
    answer: Callable[[Tensor], Tensor],
    table: Path,
    out: Path,
    columns: list[str],
    keep: list[str],
    batch_rows: int | None,
    dtype: str | None,
    **reading: Any,
) -> None:
    source = open_table(table, **reading)
    kept = find_columns(source, keep, "in --keep")
    features = model_columns(source, scorer.model, columns, kept)
    no_answers = scorer.columns(np.empty((0, len(scorer.names))), np.empty(0, bool))
    schema = result_schema(source, kept, list(pa.table(no_answers, scorer.names).schema))
    rows = incomplete = 0
    with (
        result_table(out, schema) as write,
        progress_bar(sys.stderr.isatty(), "score", "rows", source.row_count) as bar,
    ):
        for first_row, batch in source.batches(features + kept, batch_rows):
            points, complete = read_points(source, batch, first_row, features, dtype)
            points = points if complete.all() else points[complete]
            results = answer(torch.from_numpy(points)).numpy()
            write([*(batch[column] for column in kept), *scorer.columns(results, complete)])
            rows, incomplete = rows + len(complete), incomplete + len(complete) - len(points)
            bar.update(len(complete))
    report(source, out, rows, incomplete)
