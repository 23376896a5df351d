"""Pictures of fitted estimators. Each function draws on ``ax``, or a new figure, and returns the Axes."""

from typing import Any

try:
    from matplotlib.axes import Axes
except ImportError as error:
    raise ImportError("pictures need matplotlib: pip install matplotlib") from error

from torchdensity.plot.densities import cells, contours, curve, learning_curve, scatter
from torchdensity.plot.groups import decision_regions, mean_shift
from torchdensity.plot.view import View, require

__all__ = [
    "cells",
    "contours",
    "curve",
    "decision_regions",
    "learning_curve",
    "mean_shift",
    "model",
    "scatter",
]


def model(estimator: Any, ax: Axes | None = None) -> Axes:
    """The picture that suits a fitted estimator of one or two dimensions."""
    require(estimator, "fit", "an estimator")
    if hasattr(estimator, "predict_proba"):
        return decision_regions(estimator, ax)
    if hasattr(estimator, "trajectories"):
        return mean_shift(estimator, ax)
    view = View(estimator, (1, 2))
    if view.dim == 1:
        return curve(estimator, ax)
    return cells(estimator, ax) if view.binned else contours(estimator, ax)
