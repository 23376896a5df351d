"""Pictures of fitted estimators. Each function draws on ``ax``, or a new figure, and returns the Axes."""

from collections.abc import Mapping
from typing import Any

try:
    from matplotlib.axes import Axes
except ImportError as error:
    raise ImportError("pictures need matplotlib: pip install matplotlib") from error

from torchdensity.plot.densities import cells, curve, learning_curve, scatter
from torchdensity.plot.groups import decision_regions, mean_shift
from torchdensity.plot.predictions import outliers, regression
from torchdensity.plot.regions import contours
from torchdensity.plot.style import name_lines
from torchdensity.plot.triangle import corner
from torchdensity.plot.view import View, require

__all__ = [
    "cells",
    "contours",
    "corner",
    "curve",
    "decision_regions",
    "learning_curve",
    "mean_shift",
    "model",
    "outliers",
    "regression",
    "scatter",
]


def _together(densities: Mapping[Any, Any], ax: Axes | None) -> Axes:
    for density in densities.values():
        require(density, "score_samples", "a density")
    if len(dims := {View(density, (1, 2)).dim for density in densities.values()}) != 1:
        raise ValueError("the mapping must hold densities that all have one dimension, or all two")
    for name, density in densities.items():
        if dims == {1}:
            ax = curve(density, ax, data=None, label=str(name))
            name_lines(ax)
        else:
            ax = contours(density, ax, masses=(0.5, 0.9), data=False, filled=False, label=str(name))
    assert ax is not None
    return ax


def model(estimator: Any, ax: Axes | None = None) -> Axes:
    """The picture that suits a fitted estimator of one or two dimensions.

    A mapping from names to densities draws them together, with a legend.
    """
    if isinstance(estimator, Mapping):
        return _together(estimator, ax)
    require(estimator, "fit", "an estimator")
    if hasattr(estimator, "predict_proba"):
        return decision_regions(estimator, ax)
    if hasattr(estimator, "trajectories"):
        return mean_shift(estimator, ax)
    if hasattr(estimator, "target_names_in_"):
        return regression(estimator, ax)
    if estimator._estimator_kind == "outlier_detector":
        return outliers(estimator, ax)
    view = View(estimator, (1, 2))
    if view.dim == 1:
        return curve(estimator, ax)
    return cells(estimator, ax) if view.binned else contours(estimator, ax)
