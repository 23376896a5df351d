"""What ``score`` and ``cluster`` write beside their answers, and what they report afterwards."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from torchdensity.cli.cells import Array
from torchdensity.cli.messages import counted, note, quoted
from torchdensity.cli.table import Table


def result_schema(table: Table, kept: list[int], answers: pa.Schema) -> pa.Schema:
    """Kept columns come first. One that is named like an answer gets the prefix input_."""
    fields, used = [], {field.name.lower() for field in answers}
    spelled = {table.names[column].lower() for column in kept}
    for column in kept:
        name = table.names[column]
        if name.lower() in used:
            while name.lower() in used | spelled:
                name = f"input_{name}"
            note(f"The kept column {quoted(table.names[column])} is written as {quoted(name)}.")
        fields.append(pa.field(name, table.common_type(column)))
    return pa.schema([*fields, *answers])


def among_nulls(results: pa.Table, complete: Array) -> pa.Table:
    """The results of the complete rows, with an empty one for each of the others."""
    if complete.all():
        return results
    return results.take(pa.array(np.cumsum(complete) - 1, mask=~complete))


def report(table: Table, out: Path, rows: int, incomplete: int) -> None:
    if incomplete:
        note(f"{counted(incomplete, 'row')} with a missing value got an empty result.")
    if table.empty_rows:
        note(
            f"Of those, {table.empty_rows:,} had nothing in any cell; they are kept so that "
            "rows line up. Pass --drop-empty-rows to leave them out."
        )
    note(f"Wrote {counted(rows, 'row')} to {out}.")
