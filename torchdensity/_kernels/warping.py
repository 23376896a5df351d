"""The warp of one value, as a formula that back ends compile; ``_model/warp.py`` explains it."""

from typing import Any

import torch

xp: Any = torch


def bend(x: Any, shift: Any, scale: Any, power: Any, gain: Any, origin: Any) -> Any:
    """The warped value, and the log of the slope there."""
    offset, bent = x - shift, power != 1
    turned = xp.asinh(offset / scale) * power
    z = (xp.sinh(turned) / power - origin) * gain
    slope = xp.cosh(turned) * gain / xp.hypot(offset, scale)
    return xp.where(bent, z, x), xp.where(bent, xp.log(slope), 0.0)
