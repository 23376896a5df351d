"""The ``score`` command: read a batch, score it, write it."""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from torchdensity._runtime.progress import progress_bar
from torchdensity.cli import ranks
from torchdensity.cli.answers import Request, Scorer
from torchdensity.cli.cells import Array
from torchdensity.cli.columns import by_column, model_columns, read_points
from torchdensity.cli.messages import folded
from torchdensity.cli.models import choose_device, feature_names
from torchdensity.cli.options import Names
from torchdensity.cli.results import among_nulls, report, result_schema
from torchdensity.cli.sinks import result_table
from torchdensity.cli.table import Reading
from torchdensity.serialization import load


def score(
    model: Path,
    reading: Reading,
    out: Path,
    names: Names,
    request: Request,
    batch_rows: int | None,
    device: str | None,
    timeout: int,
) -> None:
    chosen = choose_device(device)
    scorer = Scorer(load(model, chosen), request, len(names.target))
    if not ranks.launched():
        _stream(scorer, scorer, reading, out, names, batch_rows)
        return
    with ranks.team(scorer, chosen, timeout) as team:
        if team.leads:
            _stream(scorer, team.share, reading, out, names, batch_rows)
        else:
            team.serve()


def _stream(
    scorer: Scorer,
    answer: Callable[[Array], pa.Table],
    reading: Reading,
    out: Path,
    names: Names,
    batch_rows: int | None,
) -> None:
    known = feature_names(scorer.model)
    table = reading.open([*(names.columns or known or ()), *names.keep, *names.target])
    kept, excluded = table.find(names.keep, "in --keep"), table.find(names.exclude, "in --exclude")
    targets = table.find(names.target, "in --target")
    fitted = scorer.model.target_names_in_ if targets else None
    if fitted and sorted(map(folded, names.target)) == sorted(folded(str(n)) for n in fitted):
        targets = table.find([str(name) for name in fitted], "by the model")
    features = model_columns(
        table, known, scorer.model.n_features_in_, names.columns, kept, excluded + targets
    )
    categories = by_column(table, features, scorer.model._categories)
    batch_rows = batch_rows or min(table.batch_rows(features + kept), scorer.most_rows)
    rows = incomplete = 0
    with (
        result_table(out, result_schema(table, kept, scorer.schema)) as write,
        progress_bar(sys.stderr.isatty(), "score", "rows", table.row_count) as bar,
    ):
        for batch in table.batches(features + targets + kept, batch_rows):
            points, complete = read_points(batch, features, reading.dtype, categories)
            if targets:
                points = np.hstack([points, read_points(batch, targets, reading.dtype)[0]])
            results = answer(points if complete.all() else points[complete])
            write([*(batch.cells[c] for c in kept), *among_nulls(results, complete).columns])
            rows, incomplete = rows + len(complete), incomplete + len(complete) - len(results)
            bar.update(len(complete))
    report(table, out, rows, incomplete)
