"""Exact, differentiable, fast nonparametric density estimation for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from torchdensity._runtime.on_load import define_operators_for_loading

__version__ = "0.2.0"

if TYPE_CHECKING:
    from torchdensity import distributed as distributed
    from torchdensity import functional as functional
    from torchdensity import plot as plot
    from torchdensity._engine.dispatch import record_passes as record_passes
    from torchdensity._engine.dispatch import use_backend as use_backend
    from torchdensity._runtime.progress import ConvergenceWarning as ConvergenceWarning
    from torchdensity._selection.rules import DegenerateDataWarning as DegenerateDataWarning
    from torchdensity.estimators.base import NotFittedError as NotFittedError
    from torchdensity.estimators.conditional_density import (
        ConditionalKernelDensity as ConditionalKernelDensity,
    )
    from torchdensity.estimators.histogram import HistogramDensity as HistogramDensity
    from torchdensity.estimators.histogram import OutsideRangeWarning as OutsideRangeWarning
    from torchdensity.estimators.kernel_classifier import (
        KernelDensityClassifier as KernelDensityClassifier,
    )
    from torchdensity.estimators.kernel_density import KernelDensity as KernelDensity
    from torchdensity.estimators.kernel_regressor import KernelRegressor as KernelRegressor
    from torchdensity.estimators.mean_shift import MeanShift as MeanShift
    from torchdensity.estimators.neighbors_classifier import (
        KNeighborsClassifier as KNeighborsClassifier,
    )
    from torchdensity.estimators.neighbors_density import KNeighborsDensity as KNeighborsDensity
    from torchdensity.estimators.outliers import OutlierDetector as OutlierDetector
    from torchdensity.estimators.spherical import SphericalKernelDensity as SphericalKernelDensity
    from torchdensity.serialization import ModelFileError as ModelFileError
    from torchdensity.serialization import load as load
    from torchdensity.serialization import save as save

# Names load on first use, so that the command line can answer --help without importing torch.
_SUBMODULES = ("distributed", "functional", "plot")
_HOMES = {
    "OutlierDetector": "estimators.outliers",
    "KernelRegressor": "estimators.kernel_regressor",
    "ConditionalKernelDensity": "estimators.conditional_density",
    "ConvergenceWarning": "_runtime.progress",
    "DegenerateDataWarning": "_selection.rules",
    "HistogramDensity": "estimators.histogram",
    "KNeighborsClassifier": "estimators.neighbors_classifier",
    "KNeighborsDensity": "estimators.neighbors_density",
    "KernelDensity": "estimators.kernel_density",
    "KernelDensityClassifier": "estimators.kernel_classifier",
    "MeanShift": "estimators.mean_shift",
    "ModelFileError": "serialization",
    "NotFittedError": "estimators.base",
    "OutsideRangeWarning": "estimators.histogram",
    "SphericalKernelDensity": "estimators.spherical",
    "load": "serialization",
    "record_passes": "_engine.dispatch",
    "save": "serialization",
    "use_backend": "_engine.dispatch",
}
__all__ = ["functional"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES})


define_operators_for_loading()
