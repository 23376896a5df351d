"""The ``plot`` command."""

from pathlib import Path

from matplotlib.figure import Figure

from torchdensity import plot
from torchdensity.cli.messages import note
from torchdensity.cli.models import choose_device
from torchdensity.estimators.density import DensityEstimator
from torchdensity.plot.chains import MOST_COLUMNS
from torchdensity.serialization import load, replacing

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def draw(model: Path, out: Path, title: str | None, dpi: int, device: str | None) -> None:
    if out.suffix.lower() not in _FORMATS:
        raise ValueError(f"--out {out} must end in one of {', '.join(_FORMATS)}")
    with replacing(out) as draft:
        estimator = load(model, choose_device(device))
        dim = estimator.n_features_in_ - (getattr(estimator, "_degrees", None) is False)
        if dim > 2 and isinstance(estimator, DensityEstimator):
            side = min(dim, MOST_COLUMNS) * 1.4 + 2
            figure = plot.corner(estimator, Figure((side, side)))
            figure.text(
                0.98, 0.98, title or "", ha="right", va="top", size="large", parse_math=False
            )
        else:
            figure = Figure(layout="constrained")
            plot.model(estimator, figure.add_subplot()).set_title(title or "", parse_math=False)
        figure.savefig(draft, dpi=dpi)
    note(f"Wrote {out}.")
