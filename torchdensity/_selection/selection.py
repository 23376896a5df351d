"""From an estimator's ``bandwidth`` argument to a tensor."""

import dataclasses

import torch
from torch import Tensor

from torchdensity._model.bandwidth import BANDWIDTH_TYPES, Bandwidth, read_bandwidth
from torchdensity._model.making import make_mixture
from torchdensity._runtime.arguments import check_choice
from torchdensity._runtime.tensors import all_finite, as_array
from torchdensity._selection import univariate
from torchdensity._selection.guards import column_step, guard
from torchdensity._selection.learning import cross_validated
from torchdensity._selection.request import Request as Request
from torchdensity._selection.rules import Selection, Spread, measure_spread, rule_of_thumb
from torchdensity._selection.rules import kernel_ratio as kernel_ratio

RULES = ("scott", "silverman", "sheather-jones", "lscv", "loo")
_LARGEST_LOG_SCALE = 10.0
_NEGLIGIBLE_WEIGHT = 1e-3


def check_usable(bandwidth: Tensor, dtype: torch.dtype) -> None:
    factor = Bandwidth.of(bandwidth).factor[0]
    if factor.ndim == 2 and not all_finite(factor):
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
    rule: str, kind: str, request: Request, earlier: tuple[Spread, int] | None = None
) -> Selection:
    before, known = None, 0
    if earlier is not None and (earlier[0].scatter.ndim == 2) == (kind == "full"):
        before, known = earlier
    weights, counts = (c if c is None else c[known:] for c in (request.weights, request.counts))
    spread = measure_spread(request.data[known:], weights, kind == "full", before, counts)
    return rule_of_thumb(rule, kind, spread, request.data.dtype)


def _per_axis(request: Request, kind: str) -> Selection:
    data, dim = request.data, request.data.shape[1]
    if request.groups is not None and request.bandwidth == "lscv":
        raise ValueError("bandwidth: 'lscv' cannot hold groups out together; use 'loo' or 'auto'")
    if dim > 1 and request.bandwidth == "lscv":
        raise ValueError(f"bandwidth: 'lscv' is for one dimension, but X has {dim}; use 'loo'")
    if dim > 1 and kind != "diagonal":
        raise ValueError(
            f"bandwidth: 'sheather-jones' works axis by axis, so it cannot be {kind!r}"
        )
    chosen, x = _rule_of_thumb("scott", "diagonal", request), as_array(data)
    weights, counts = (
        c if c is None else as_array(c.cpu().double()) for c in (request.weights, request.counts)
    )
    if request.bandwidth == "lscv":
        guarded = guard(x, weights, counts)
        width = univariate.least_squares(x[guarded.rows, 0], *guarded.counted, guarded.steps[0] / 2)
        chosen.bandwidth[0], chosen.guards = width, guarded.acted
    else:
        for axis in set(range(dim)) - set(chosen.degenerate_axes):
            width = univariate.sheather_jones(x[:, axis], weights, counts)
            # The rule takes ties for spikes, and would resolve the lattice itself.
            floor = column_step(x[:, axis], counts) / 2
            chosen.bandwidth[axis] = max(width, floor)
            chosen.guards = ["rounding"] if floor > width else chosen.guards
    value = chosen.bandwidth
    chosen.bandwidth = {"scalar": value[0], "diagonal": value, "full": value.square().diag()}[kind]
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
        data, earlier = request.space.around_circular_mean(data, request.masses), None
        request = dataclasses.replace(request, data=data)
    if rule in ("scott", "silverman"):
        chosen = _rule_of_thumb(rule, kind, request, earlier)
    else:
        chosen = (cross_validated if rule == "loo" else _per_axis)(request.positive(), kind)
    if request.space.spherical:
        chosen.degenerate_axes = []
    if request.space.periodic:
        chosen.spread = None  # Its cut moves as rows arrive.
    chosen.bandwidth = chosen.bandwidth * ratio
    # Rounded, so that the bandwidth_ a user reads is exactly the one in use. A matrix holds squares,
    # which the data's type may have neither the range nor the digits for.
    if kind != "full":
        chosen.bandwidth = chosen.bandwidth.to(data.dtype).to(chosen.bandwidth.dtype)
    if chosen.steps is not None:
        chosen.steps = (chosen.steps * ratio).to(data.dtype)
    check_usable(chosen.bandwidth, data.dtype)
    return chosen


def select_adaptive(request: Request) -> tuple[Selection, Tensor]:
    """Abramson's law: scales go as the pilot density to the -1/2, with a geometric mean of 1."""
    chosen = select_bandwidth(request)
    data = request.data[None]
    masses = request.masses
    weights = torch.ones_like(data[..., 0]) if masses is None else masses[None]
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
    each = shares if request.counts is None else shares / request.counts.clamp_min(1).to(shares)
    usual = shares @ each
    lone = -mixture.log_normaliser_for(-usual.log())[0, 0].to(pilot.dtype)
    pilot = torch.where(each < _NEGLIGIBLE_WEIGHT * usual, pilot.maximum(lone), pilot)
    log_scales = (((pilot * shares).sum() - pilot) / 2).clamp(
        -_LARGEST_LOG_SCALE, _LARGEST_LOG_SCALE
    )
    scales = log_scales.exp().to(data.dtype)
    if isinstance(request.bandwidth, str) and request.bandwidth == "loo":
        chosen = select_bandwidth(dataclasses.replace(request, scales=scales))
    return chosen, scales
