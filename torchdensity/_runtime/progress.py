"""Progress bars, and the warning for an iteration that ran out of steps."""

from typing import Any

from tqdm import tqdm


class ConvergenceWarning(UserWarning):
    """An iteration reached its limit before it settled."""


def progress_bar(shown: bool, label: str, unit: str, total: int | None = None) -> "tqdm[Any]":
    return tqdm(desc=label, unit=f" {unit}", total=total, disable=not shown, leave=False)
