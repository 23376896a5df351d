"""The ``plot`` command."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from torchdensity import plot
from torchdensity.cli.messages import note
from torchdensity.cli.models import choose_device, feature_names
from torchdensity.estimators.density import DensityEstimator
from torchdensity.plot.chains import MOST_COLUMNS
from torchdensity.plot.view import is_spherical
from torchdensity.serialization import load, replacing

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def draw(
    model: Path, out: Path, columns: list[str], title: str | None, dpi: int, device: str | None
) -> None:
    if out.suffix.lower() not in _FORMATS:
        raise ValueError(f"--out {out} must end in one of {', '.join(_FORMATS)}")
    with replacing(out) as draft:
        estimator: Any = load(model, choose_device(device))
        dim = estimator.n_features_in_ - (is_spherical(estimator) and not estimator._degrees)
        if columns or (dim > 2 and isinstance(estimator, DensityEstimator)):
            if len(columns or range(dim)) > MOST_COLUMNS:
                raise ValueError(
                    f"a corner plot shows at most {MOST_COLUMNS} features; pass --columns"
                )
            numbered = feature_names(estimator) is None
            chosen = [int(name) - 1 if numbered and name.isdigit() else name for name in columns]
            side = len(columns or range(dim)) * 1.4 + 2
            figure = plot.corner(estimator, Figure((side, side)), columns=chosen or None)
            figure.text(
                0.98, 0.98, title or "", ha="right", va="top", size="large", parse_math=False
            )
        else:
            figure = Figure(layout="constrained")
            plot.model(estimator, figure.add_subplot()).set_title(title or "", parse_math=False)
        figure.savefig(draft, dpi=dpi)
    note(f"Wrote {out}.")
