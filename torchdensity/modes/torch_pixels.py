"""Every pixel's climb on any device, as points with a colour and a position."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._model.bandwidth import Bandwidth
from torchdensity.modes.landscape import Landscape
from torchdensity.modes.sharing import reach


def climb_pixels(
    colours: Tensor, spread: float, share: bool, limit: int, done: Callable[[int], object]
) -> Tensor:
    """The colour at which each pixel's climb ends; both are (H, W, C), in bandwidths.

    ``spread`` is the position bandwidth, and ``done`` hears how many more pixels have finished.
    """
    height, width, channels = colours.shape
    axes = (torch.arange(n, device=colours.device, dtype=colours.dtype) for n in (height, width))
    points = torch.cat([colours.flatten(0, 1), torch.cartesian_prod(*axes) / spread], 1)
    landscape = Landscape(points, Bandwidth.of(points.new_ones(())), GAUSSIAN, limit=limit)
    stops, stop_of = reach(landscape, points, share, done)
    return stops.ends[stop_of, :channels].reshape(colours.shape)
