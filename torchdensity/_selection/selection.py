"""From an estimator's ``bandwidth`` argument to a tensor."""

import dataclasses
import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdensity._kernels.formulas import GAUSSIAN, Kernel
from torchdensity._model.bandwidth import BANDWIDTH_TYPES, Bandwidth, read_bandwidth
from torchdensity._model.making import make_mixture
from torchdensity._model.sphere import to_degrees
from torchdensity._runtime.arguments import check_choice
from torchdensity._runtime.progress import ConvergenceWarning
from torchdensity._runtime.tensors import as_array
from torchdensity._selection import univariate
from torchdensity._selection.guards import Guarded, find_rounding, guard
from torchdensity._selection.learning import Sample, learn_bandwidth
from torchdensity._selection.request import Request as Request
from torchdensity._selection.rules import (
    DegenerateDataWarning,
    Spread,
    measure_spread,
    rule_bandwidth,
    usable_covariance,
)

RULES = ("scott", "silverman", "sheather-jones", "lscv", "loo")
_WIDE_START = 1.5  # times Scott's rule
_LARGEST_LOG_SCALE = 10.0
_NEGLIGIBLE_WEIGHT = 1e-3


@dataclass
class Selection:
    bandwidth: Tensor  # (), (D,) or (D, D), in the widest float type
    degenerate_axes: list[int] = field(default_factory=list)
    guards: list[str] = field(default_factory=list)
    converged: bool = True
    objectives: list[float] = field(default_factory=list)
    steps: Tensor | None = None  # the bandwidth at each step of "loo"
    spread: Spread | None = None


def kernel_ratio(kernel: Kernel, dim: int, matrix: bool) -> float:
    """Multiplies a Gaussian bandwidth into the one at which ``kernel`` has the same variance."""
    deviation = kernel.deviation(dim)
    if not math.isfinite(deviation):
        raise ValueError("bandwidth: rules need a kernel of finite variance; give a number instead")
    return deviation ** (-2 if matrix else -1)


def check_usable(bandwidth: Tensor, dtype: torch.dtype) -> None:
    factor = Bandwidth.of(bandwidth).factor[0]
    if factor.ndim == 2 and not factor.isfinite().all():
        raise ValueError("bandwidth: a matrix must be finite, symmetric and positive definite")
    widths = factor.diagonal() if factor.ndim == 2 else factor
    largest = torch.finfo(dtype).max
    if not all(1 / largest < width < largest for width in as_array(widths).tolist()):
        raise ValueError(
            f"bandwidth must be positive and finite in {dtype}, got {bandwidth.tolist()}"
        )


def _given(request: Request) -> Selection:
    if isinstance(request.bandwidth, torch.nn.Parameter):
        raise TypeError(
            "bandwidth: a fitted model copies its bandwidth, so a Parameter would never train; "
            "use trainable=True or functional.kde_log_prob"
        )
    value, kind = read_bandwidth(request.bandwidth, request.bandwidth_type, request.data)
    if value.ndim != BANDWIDTH_TYPES.index(kind):
        raise ValueError(f"bandwidth of shape {tuple(value.shape)} is not of type {kind!r}")
    return Selection(value.detach().clone(memory_format=torch.contiguous_format))


def _rule_of_thumb(
    rule: str,
    kind: str,
    data: Tensor,
    weights: Tensor | None,
    earlier: tuple[Spread, int] | None = None,
) -> Selection:
    before, known = None, 0
    if earlier is not None and (earlier[0].scatter.ndim == 2) == (kind == "full"):
        before, known = earlier
    new_weights = None if weights is None else weights[known:]
    spread = measure_spread(data[known:], new_weights, kind == "full", before)
    covariance, degenerate = usable_covariance(spread, data.dtype)
    if spread.effective_size < 1.1:
        message = "one row has nearly all of sample_weight, so a rule's bandwidth means little"
        warnings.warn(message, DegenerateDataWarning, stacklevel=6)
    value = rule_bandwidth(rule, spread.effective_size, covariance, kind)
    return Selection(value, degenerate, spread=spread)


def _positive_rows(request: Request) -> Request:
    if request.weights is None:
        return request
    rows, scales = request.weights > 0, request.scales
    weights = request.weights[rows] / request.weights.max()
    scales = None if scales is None else scales[rows]
    return dataclasses.replace(request, data=request.data[rows], weights=weights, scales=scales)


def _per_axis(request: Request, kind: str) -> Selection:
    data, dim = request.data, request.data.shape[1]
    if dim > 1 and request.bandwidth == "lscv":
        raise ValueError(f"bandwidth: 'lscv' is for one dimension, but X has {dim}; use 'loo'")
    if dim > 1 and kind != "diagonal":
        raise ValueError(
            f"bandwidth: 'sheather-jones' works axis by axis, so it cannot be {kind!r}"
        )
    chosen = _rule_of_thumb("scott", "diagonal", data, request.weights)
    x = as_array(data)
    weights = None if request.weights is None else as_array(request.weights.cpu().double())
    if request.bandwidth == "lscv":
        guarded = guard(x, weights)
        width = univariate.least_squares(x[guarded.rows, 0], *guarded.counted, guarded.steps[0] / 2)
        chosen.bandwidth[0], chosen.guards = width, guarded.acted
    else:
        for axis in set(range(dim)) - set(chosen.degenerate_axes):
            chosen.bandwidth[axis] = univariate.sheather_jones(x[:, axis], weights)
    value = chosen.bandwidth
    chosen.bandwidth = {"scalar": value[0], "diagonal": value, "full": value.square().diag()}[kind]
    return chosen


def _on_sphere(guarded: Guarded, vectors: Tensor) -> Guarded:
    """Directions are rounded, if at all, in latitude and longitude."""
    if vectors.shape[1] != 3:
        return guarded._replace(steps=0 * guarded.steps)
    degrees = as_array(to_degrees(vectors.cpu().double())).round(9)
    steps, tied = find_rounding(degrees, guarded.counts)
    arcs = np.radians(steps) * [1, np.cos(np.radians(degrees[:, 0])).mean()]
    return guarded._replace(steps=arcs, tied=tied)


def _cross_validated(request: Request, kind: str) -> Selection:
    """A Gaussian-equivalent bandwidth, even when another kernel's own likelihood is climbed."""
    data, kernel = request.data, request.kernel
    guarded = guard(as_array(data), None if request.weights is None else as_array(request.weights))
    scales, weights = request.scales, None
    if len(guarded.rows) < len(data):
        rows = torch.from_numpy(guarded.rows).to(data.device)
        data, scales = data[rows], None if scales is None else scales[rows]
    if (counted := guarded.counted[0]) is not None:
        weights = torch.from_numpy(counted).to(data)
    chosen = _rule_of_thumb("scott", kind, data, weights)
    assert chosen.spread is not None
    scatter = chosen.spread.scatter
    axes = ((scatter.diagonal() if kind == "full" else scatter) > 0).nonzero().flatten()
    if request.space.spherical:
        axes, guarded = torch.arange(len(scatter), device=data.device), _on_sphere(guarded, data)
    else:
        guarded = guarded._replace(steps=guarded.steps[axes.cpu().numpy()])
    # The likelihood is unbounded along a constant axis, and across a flat direction.
    singular = kind == "full" and len(chosen.degenerate_axes) > data.shape[1] - len(axes)
    at: tuple[Any, ...] = (
        () if kind == "scalar" else (axes,) if kind == "diagonal" else (axes[:, None], axes)
    )
    start = chosen.bandwidth[at]
    start = start.diagonal().sqrt() if singular else start

    # A compact kernel's own likelihood is -inf below the widest gap in the data.
    climbed = kernel if kernel.built_in and not kernel.compact else GAUSSIAN
    ratio = kernel_ratio(climbed, len(axes), start.ndim == 2)
    varying = data if len(axes) == data.shape[1] else data[:, axes]
    wide = start * ratio * _WIDE_START ** (2 if start.ndim == 2 else 1)
    space = request.space.select(axes.tolist())
    # Past the length of its axis a kernel is flat, and the likelihood has nowhere left to go.
    lengths = [30.0 if space.spherical else axis.length for axis in space.each_axis(len(axes))]
    sample = Sample(varying, scales, guarded, climbed, space, lengths)
    learned = learn_bandwidth(sample, wide, request.random_state, request.progress)
    if not learned.converged:
        message = "the 'loo' bandwidth had not settled at the step limit; see history_"
        warnings.warn(message, ConvergenceWarning, stacklevel=6)

    path = learned.bandwidths / ratio
    chosen.steps = chosen.bandwidth.expand(len(path), *chosen.bandwidth.shape).clone()
    chosen.steps[(slice(None), *at)] = torch.diag_embed(path.square()) if singular else path
    chosen.bandwidth, chosen.spread = chosen.steps[-1], None
    chosen.objectives, chosen.converged = learned.objectives, learned.converged
    acted = ["strays"] * learned.strays + guarded.acted + ["rounding"] * learned.floored
    chosen.guards = list(dict.fromkeys(acted))
    return chosen


def select_bandwidth(request: Request, earlier: tuple[Spread, int] | None = None) -> Selection:
    """Resolve a number or a rule; ``earlier`` holds the moments of the first so many rows."""
    rule, data = request.bandwidth, request.data
    if not isinstance(rule, str):
        chosen = _given(request)
        check_usable(chosen.bandwidth, data.dtype)
        return chosen
    check_choice(rule, RULES, "bandwidth, as a rule,")
    check_choice(request.bandwidth_type, (None, *BANDWIDTH_TYPES), "bandwidth_type")
    kind = request.bandwidth_type or "diagonal"
    ratio = kernel_ratio(request.kernel, data.shape[1], kind == "full")
    if request.space.periodic:
        data, earlier = request.space.around_circular_mean(data, request.weights), None
        request = dataclasses.replace(request, data=data)
    if rule in ("scott", "silverman"):
        chosen = _rule_of_thumb(rule, kind, data, request.weights, earlier)
    else:
        chosen = (_cross_validated if rule == "loo" else _per_axis)(_positive_rows(request), kind)
    if request.space.spherical:
        chosen.degenerate_axes = []
    if request.space.periodic:
        chosen.spread = None  # Its cut moves as rows arrive.
    # Rounded, so that the bandwidth_ a user reads is exactly the one in use.
    chosen.bandwidth = (chosen.bandwidth * ratio).to(data.dtype).to(chosen.bandwidth.dtype)
    if chosen.steps is not None:
        chosen.steps = (chosen.steps * ratio).to(data.dtype)
    check_usable(chosen.bandwidth, data.dtype)
    return chosen


def select_adaptive(request: Request) -> tuple[Selection, Tensor]:
    """Abramson's law: scales go as the pilot density to the -1/2, with a geometric mean of 1."""
    chosen = select_bandwidth(request)
    data = request.data[None]
    weights = torch.ones_like(data[..., 0]) if request.weights is None else request.weights[None]
    mixture = make_mixture(
        data,
        Bandwidth.of(chosen.bandwidth),
        request.kernel.name,
        weights,
        request.space,
        checked=True,
    )
    pilot, shares = mixture.log_prob(data)[0], weights[0] / weights.sum()
    # A row of no account would get a kernel of any width; it counts as a lone row of usual weight.
    usual = shares @ shares
    lone = -mixture.log_normaliser_for(-usual.log())[0, 0].to(pilot.dtype)
    pilot = torch.where(shares < _NEGLIGIBLE_WEIGHT * usual, pilot.maximum(lone), pilot)
    log_scales = (((pilot * shares).sum() - pilot) / 2).clamp(
        -_LARGEST_LOG_SCALE, _LARGEST_LOG_SCALE
    )
    scales = log_scales.exp().to(data.dtype)
    if isinstance(request.bandwidth, str) and request.bandwidth == "loo":
        chosen = select_bandwidth(dataclasses.replace(request, scales=scales))
    return chosen, scales
