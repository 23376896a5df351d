"""When a stream of rows has outgrown what "auto" chose for it."""

from typing import Any

import torch
from torch import Tensor

from torchdensity._selection.rules import is_constant

# Rows beyond the range that was chosen on may come to this share of its rows.
_STRANGE_SHARE = 1 / 16


def new_schedule(settings: str, data: Tensor, automatic: bool) -> dict[str, Any]:
    """For a choice made on the (N, D) ``data``."""
    count, dim = data.shape
    schedule: dict[str, Any] = {"settings": settings, "rows_left": count}
    if not automatic:
        return schedule
    low, high = data.amin(0).cpu().double(), data.amax(0).cpu().double()
    size = torch.maximum(low.abs(), high.abs()).clamp_min(1e-300)
    constant = is_constant(torch.ones_like(size), ((high - low) / size / 2).square(), data.dtype)
    return schedule | {
        "low": low.tolist(),
        "high": high.tolist(),
        "constant": constant.nonzero()[:, 0].tolist(),
        # As many rows again from the same source put about 2 D beyond the range.
        "strange_left": int(_STRANGE_SHARE * count) + 4 * dim + 8,
    }


def advanced(schedule: dict[str, Any], new: Tensor) -> dict[str, Any]:
    """After the ``new`` rows. None are left once the stream has moved, or a constant column varies."""
    schedule = schedule | {"rows_left": schedule["rows_left"] - len(new)}
    if "strange_left" in schedule:
        beyond = (new < new.new_tensor(schedule["low"])) | (new > new.new_tensor(schedule["high"]))
        schedule["strange_left"] -= (strange := int(beyond.any(1).sum()))
        if strange and (schedule["strange_left"] <= 0 or beyond[:, schedule["constant"]].any()):
            schedule["rows_left"] = 0
    return schedule
