"""Segmenting an image by mean shift."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.dispatch import choose_backend
from torchdensity._runtime.arguments import check_count
from torchdensity._runtime.progress import progress_bar
from torchdensity._runtime.tensors import all_finite, as_float_tensor
from torchdensity.modes.regions import absorb_small_regions, connected_regions

MAX_PIXELS = 2**26
MAX_VALUES = 2**28
_MAX_STEPS = 2000
# In bandwidths; float32 could not tell colours apart beyond it.
_WIDEST_RANGE = 1e6


def _read_image(image: Any, channel_axis: int | None) -> Tensor:
    """(H, W, C)."""
    image = image if hasattr(image, "shape") else np.asarray(image)
    shape = tuple(image.shape)
    if len(shape) not in (2, 3) or 0 in shape:
        raise ValueError(f"image must have shape (H, W) or (H, W, C), got {shape}")
    if channel_axis not in (None, 0, 2, -1):
        raise ValueError(f"channel_axis must be 0 or -1, got {channel_axis!r}")
    if channel_axis is None and len(shape) == 3 and shape[0] <= 4 < min(shape[1:]):
        raise ValueError(
            f"image has shape {shape}, which looks like (C, H, W); say channel_axis=0, or -1 if not"
        )
    first = channel_axis == 0 and len(shape) == 3
    pixels = math.prod(shape[1:] if first else shape[:2])
    if pixels > MAX_PIXELS or math.prod(shape) > MAX_VALUES:
        raise ValueError(
            f"image has shape {shape}; the limits are {MAX_PIXELS:,} pixels and "
            f"{MAX_VALUES:,} values, so shrink it or cut it into tiles"
        )
    values = as_float_tensor(image, "image").detach()
    return values.movedim(0, 2) if first else values.reshape(*shape[:2], -1)


def _read_widths(value: Any, name: str, count: int, like: Tensor) -> Tensor:
    widths = as_float_tensor(value, name, like.device).detach()
    if widths.shape not in ((), (count,)) or not ((widths > 0) & widths.isfinite()).all():
        each = f", or one for each of the {count} channels" if count > 1 else ""
        raise ValueError(f"{name} must be a positive number{each}; got {value!r}")
    return widths


def _read_mask(mask: Any, values: Tensor) -> Tensor:
    kept = torch.as_tensor(mask if isinstance(mask, Tensor) else np.array(mask)).to(values.device)
    if kept.dtype != torch.bool or kept.shape != values.shape[:2]:
        raise ValueError(
            f"mask must hold booleans in shape {tuple(values.shape[:2])}, "
            f"got {kept.dtype} in {tuple(kept.shape)}"
        )
    return kept


def _in_bandwidths(values: Tensor, widths: Tensor, mask: Tensor | None) -> Tensor:
    """float32 colours. Masked pixels get one too far from the rest to pull on them."""
    origin = values.flatten(0, 1)[0 if mask is None else mask.flatten().byte().argmax()]
    colours = (values - origin).div_(widths).float()
    if mask is not None:
        colours.masked_fill_(~mask[..., None], 0.0)
    if not all_finite(colours):
        bad = ~values.isfinite().all(2) if mask is None else ~values.isfinite().all(2) & mask
        if bad.any():
            raise ValueError(
                f"image has NaN or infinity at pixel {bad.nonzero()[0].tolist()}; "
                "fill such pixels, or leave them out with mask"
            )
    if not (extent := float(colours.abs().max())) < _WIDEST_RANGE:
        raise ValueError(
            f"image: its values span over {_WIDEST_RANGE:g} times color_bandwidth; "
            "widen that, or leave out pixels that hold no data with mask"
        )
    return colours if mask is None else colours.masked_fill_(~mask[..., None], extent + 50)


@torch.no_grad()
def segment(
    image: Any,
    color_bandwidth: Any,
    position_bandwidth: float,
    min_size: int = 20,
    *,
    channel_axis: int | None = None,
    mask: Any = None,
    share_paths: bool = True,
    progress: bool = False,
) -> Any:
    """Cut an image into connected regions of like colour; returns (H, W) labels from 0.

    Each pixel climbs the Gaussian kernel density of all pixels' colours and positions. Pixels that
    share a side are one region if the colours they reach are within a quarter of a bandwidth.

    Args:
        image: grey (H, W), or (H, W, C) with any channels; at most 2^26 pixels and 2^28 values.
            The labels are NumPy unless it is a tensor.
        color_bandwidth: in the image's own units, one number or one for each channel.
        position_bandwidth: in pixels.
        min_size: a region of fewer pixels joins the neighbour nearest to it in mean colour.
        channel_axis: 0 for a (C, H, W) image.
        mask: (H, W), True for real pixels. The others may hold anything, and are labelled -1.
        share_paths: if False, every pixel climbs all the way, which takes about 100 times as long.
        progress: show a progress bar.

    >>> segment([[0, 2, 90, 91], [1, 0, 92, 90]], 14, 9, min_size=1).tolist()
    [[0, 0, 1, 1], [0, 0, 1, 1]]
    """
    least, values = check_count(min_size, "min_size", least=0), _read_image(image, channel_axis)
    widths = _read_widths(color_bandwidth, "color_bandwidth", values.shape[2], values)
    spread = float(_read_widths(position_bandwidth, "position_bandwidth", 1, values))
    kept = None if mask is None else _read_mask(mask, values)
    colours, pixels = _in_bandwidths(values, widths, kept), math.prod(values.shape[:2])
    # Past these, position either separates all pixels or none.
    spread = min(max(spread, 1e-2), 1e9)
    loops = choose_backend("modes.{}_pixels", colours, 300 * pixels * pixels).loops
    with progress_bar(progress, "segment", "pixels", pixels) as bar:
        ends = loops.climb_pixels(colours, spread, bool(share_paths), _MAX_STEPS, bar.update)
    labels = absorb_small_regions(connected_regions(ends), colours, least, kept)
    if kept is not None:
        labels = torch.full_like(labels, -1).masked_scatter_(
            kept, labels[kept].unique(return_inverse=True)[1]
        )
    return labels if isinstance(image, Tensor) else labels.numpy(force=True)
