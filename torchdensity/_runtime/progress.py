"""Progress bars and warnings."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast


class ConvergenceWarning(UserWarning):
    """An iteration reached its limit before it settled."""


class Bar:
    """The part of tqdm's bar that is used, doing nothing."""

    def update(self, n: float = 1) -> object:
        return None

    def set_postfix(self, refresh: bool, **values: float) -> None:
        return None


@contextmanager
def progress_bar(shown: bool, label: str, unit: str, total: int | None = None) -> Iterator[Bar]:
    if not shown:
        yield Bar()
        return
    from tqdm import tqdm

    with tqdm(desc=label, unit=f" {unit}", total=total, leave=False) as bar:
        yield cast(Bar, bar)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Attributed to the user's own line, however deep in the package it arises."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
