"""Exact, differentiable, fast nonparametric density estimation for PyTorch."""

from torchdensity import functional
from torchdensity.bandwidth.rules import DegenerateDataWarning
from torchdensity.estimators.base import NotFittedError
from torchdensity.estimators.kernel_density import KernelDensity
from torchdensity.pairwise.dispatch import record_passes, use_backend
from torchdensity.progress import ConvergenceWarning

__version__ = "0.1.0"

__all__ = [
    "ConvergenceWarning",
    "DegenerateDataWarning",
    "KernelDensity",
    "NotFittedError",
    "functional",
    "record_passes",
    "use_backend",
]
