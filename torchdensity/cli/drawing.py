"""The ``plot`` command."""

from pathlib import Path

from matplotlib.figure import Figure

from torchdensity import plot
from torchdensity.cli.messages import note
from torchdensity.cli.models import choose_device
from torchdensity.serialization import load, replacing

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def draw(model: Path, out: Path, title: str | None, dpi: int, device: str | None) -> None:
    if out.suffix.lower() not in _FORMATS:
        raise ValueError(f"--out {out} must end in one of {', '.join(_FORMATS)}")
    with replacing(out) as draft:
        figure = Figure(layout="constrained")
        axes = figure.add_subplot()
        plot.model(load(model, choose_device(device)), ax=axes)
        if title is not None:
            axes.set_title(title, parse_math=False)
        figure.savefig(draft, dpi=dpi)
    note(f"Wrote {out}.")
