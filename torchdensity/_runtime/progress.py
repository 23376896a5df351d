"""Progress bars and warnings."""

import inspect
import warnings
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm


class ConvergenceWarning(UserWarning):
    """An iteration reached its limit before it settled."""


def progress_bar(shown: bool, label: str, unit: str, total: int | None = None) -> "tqdm[NoReturn]":
    from tqdm import tqdm

    return tqdm(desc=label, unit=f" {unit}", total=total, disable=not shown, leave=False)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Attributed to the user's own line, however deep in the package it arises."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
