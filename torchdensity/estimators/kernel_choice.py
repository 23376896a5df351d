"""From a kernel density's settings and rows to its kernels."""

import dataclasses
from typing import NamedTuple

from torch import Tensor

from torchdensity._model.density import warped_space, with_masses
from torchdensity._model.parts import Parts
from torchdensity._model.warp import Warp
from torchdensity._runtime.tensors import cast, widest_float
from torchdensity._selection import auto
from torchdensity._selection.request import Request
from torchdensity._selection.rules import Selection, Spread, warn_if_degenerate
from torchdensity._selection.selection import select_adaptive, select_bandwidth


class Learned(NamedTuple):
    """What can be carried over to other rows: the choice of "auto", or else a selection and a warp."""

    choice: auto.Choice | None
    selection: Selection
    warp: Warp | None


class Resolved(NamedTuple):
    selection: Selection
    scales: Tensor | None  # of each row
    parts: Parts | None  # None if the kernels are simply on the rows
    choice: auto.Choice | None = None


def is_auto(bandwidth: object) -> bool:
    return isinstance(bandwidth, str) and bandwidth == "auto"


def warped(request: Request, warp: Warp | None) -> Request:
    if warp is None:
        return request
    data = request.data
    points = warp.forward(cast(data, widest_float(data.device)))
    space = warped_space(request.space, warp, data)
    return dataclasses.replace(request, data=cast(points, data.dtype), space=space)


def _automatic(request: Request, choice: auto.Choice | None) -> Resolved:
    if choice is None:
        choice = auto.choose(request)
        warn_if_degenerate(choice.degenerate_axes)
    parts = with_masses(Parts(*auto.build(choice, request)), request.space)
    scales = request.scales
    if scales is None and parts.scales is not None and parts.owners is not None:
        scales = parts.scales.new_ones(len(request.data))
        scales.scatter_reduce_(0, parts.owners, parts.scales, "amin", include_self=False)
    selection = Selection(parts.bandwidth, choice.degenerate_axes, choice.guards)
    return Resolved(selection, scales, parts, choice)


def resolve(
    request: Request, learned: Learned | None = None, earlier: tuple[Spread, int] | None = None
) -> Resolved:
    """``earlier`` holds the moments of the first so many rows."""
    if request.adaptive and request.scales is not None:
        raise ValueError("sample_scale and adaptive=True both set the scales; choose one")
    if is_auto(request.bandwidth) if learned is None else learned.choice is not None:
        return _automatic(request, learned and learned.choice)
    if learned is None:
        warp = auto.choose_warp(request) if request.warp else None
    else:
        warp, value = learned.warp, learned.selection.bandwidth
        request = dataclasses.replace(request, bandwidth=value, bandwidth_type=None)
    inner, scales = warped(request, warp), request.scales
    if request.adaptive:
        selection, scales = select_adaptive(inner)
    elif learned is None:
        selection = select_bandwidth(inner, earlier if warp is None else None)
    if learned is None:
        warn_if_degenerate(selection.degenerate_axes)
    else:
        selection = learned.selection
    # A mirror would tilt a matrix, so there the walls cut.
    cut = request.space.bounded and selection.bandwidth.ndim == 2 and request.data.shape[1] > 1
    if warp is None and not cut:
        return Resolved(selection, scales, None)
    parts = Parts(warp, inner.data, request.masses, None, selection.bandwidth, scales, None, cut)
    return Resolved(
        dataclasses.replace(selection, spread=None), scales, with_masses(parts, request.space)
    )
