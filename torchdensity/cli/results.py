"""What ``score`` and ``cluster`` write beside their answers, and what they report afterwards."""

from pathlib import Path

import pyarrow as pa

from torchdensity.cli.messages import counted, note, quoted
from torchdensity.cli.sources import Source


def result_schema(source: Source, kept: list[int], answers: list[pa.Field]) -> pa.Schema:
    """Kept columns come first. One that is named like an answer gets the prefix input_."""
    fields, used = [], {field.name.lower() for field in answers}
    spelled = {source.names[column].lower() for column in kept}
    for column in kept:
        name = source.names[column]
        if name.lower() in used:
            while name.lower() in used | spelled:
                name = f"input_{name}"
            note(f"The kept column {quoted(source.names[column])} is written as {quoted(name)}.")
        fields.append(pa.field(name, source.types[column]))
    return pa.schema([*fields, *answers])


def report(source: Source, out: Path, rows: int, incomplete: int) -> None:
    if incomplete:
        note(f"{counted(incomplete, 'row')} with a missing value got an empty result.")
    if source.empty_rows:
        note(
            f"Of those, {source.empty_rows:,} had nothing in any cell; they are kept so that "
            "rows line up. Pass --drop-empty-rows to leave them out."
        )
    note(f"Wrote {counted(rows, 'row')} to {out}.")
