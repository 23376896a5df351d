"""The bandwidth that maximises the leave-one-out log-likelihood."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._model.bandwidth import Bandwidth
from torchdensity._runtime.progress import ConvergenceWarning, progress_bar, warn
from torchdensity._runtime.tensors import cast, moved, uploaded, widest_float
from torchdensity._selection.ascent import Array, Ascent
from torchdensity._selection.guards import OUTER_SHARE
from torchdensity._selection.likelihood import GuardedLikelihood, Sample, guarded_sample
from torchdensity._selection.request import Request
from torchdensity._selection.rounding import widths_of
from torchdensity._selection.rules import (
    Selection,
    kernel_ratio,
    measure_spread,
    rule_of_thumb,
)

# Held-out batches grow through these sizes; each is scored against every row.
_BATCHES = (4096, 32_768, 131_072)
_MAX_EVALUATIONS = 200
_TOLERANCE, _WARM_UP_TOLERANCE = 1e-3, 2e-2
_TIE_FALL = 0.12
_STRAY_ROUNDS = 5
_WIDE_START = 1.5  # times Scott's rule


class Learned(NamedTuple):
    bandwidths: Tensor  # one for each step, the last being the result; on the host
    objectives: list[float]
    converged: bool
    floored: bool
    strays: bool
    kept_ties: bool = False


class _Objective:
    """The likelihood and its gradient, for any stretch of the ``first`` bandwidth.

    The bandwidth's own arithmetic stays on the host, so a device gets one copy each way.
    """

    def __init__(self, likelihood: GuardedLikelihood, first: Bandwidth) -> None:
        self.likelihood, self.first, self.strays = likelihood, first, 0

    def bandwidth(self, position: Tensor) -> Bandwidth:
        return self.first.stretched(position.reshape(self.first.factor.shape[1:]))

    @torch.enable_grad()
    def __call__(self, rows: Tensor | None, position: Array) -> tuple[float, Array]:
        likelihood, parameters = self.likelihood, torch.from_numpy(position).requires_grad_()
        bandwidth, device = self.bandwidth(parameters), likelihood.data.device
        factor = bandwidth.factor
        if not likelihood.data.is_cpu:
            factor = uploaded(cast(factor.detach(), widest_float(device)), device).requires_grad_()
        self._held = likelihood.hold_out(bandwidth._replace(factor=factor), rows)
        value = likelihood.mean(self._held)
        if not likelihood.data.is_cpu:
            (slope,) = torch.autograd.grad(value, factor)
            both = torch.cat([value.detach()[None], slope.flatten()]).cpu().double()
            value = both[0] + both[1:] @ (bandwidth.factor - bandwidth.factor.detach()).flatten()
        value = likelihood.rounding.corrected(value, bandwidth.factor[0])
        return value.item(), torch.autograd.grad(value, parameters)[0].numpy()

    def drop_strays(self) -> bool:
        """Stop holding out the rows that the last call found far from all others, if they are few."""
        likelihood = self.likelihood
        most = math.ceil(OUTER_SHARE * len(likelihood.shares)) - self.strays
        if not len(found := self._held.rows[likelihood.strays(self._held, most)]):
            return False
        likelihood.shares[found], self.strays = 0.0, self.strays + len(found)
        return True


def _climb(
    likelihood: GuardedLikelihood, start: Tensor, random_state: int | None, progress: bool
) -> Learned:
    """From a float64 ``start`` on the host, where the results are too."""
    (_, count, dim), first = likelihood.data.shape, Bandwidth.of(start)
    reference, objective = first.factor[0], _Objective(likelihood, first)

    def limits(widths: Tensor, for_scalar: Callable[[Tensor], Tensor], free: float) -> Array:
        if start.ndim == 2:
            logs = torch.full_like(reference, free).diagonal_scatter(
                (widths / reference.diagonal()).log()
            )
        else:
            logs = ((widths if start.ndim else for_scalar(widths)) / reference).log()
        return logs.flatten().numpy()

    lower = limits(likelihood.rounding.floor, torch.min, -math.inf)
    widest = reference.new_tensor(likelihood.widest) / likelihood.kernel.deviation(dim)
    upper = limits(widest, torch.max, math.inf)
    noise = max(20 * torch.finfo(likelihood.data.dtype).eps, 1e-11)
    ascent = Ascent(np.zeros(len(lower)), lower, noise, upper)
    bandwidths, objectives = [], []

    def record(value: float) -> None:
        factor = objective.bandwidth(torch.from_numpy(ascent.position)).factor[0]
        bandwidths.append(first._replace(factor=likelihood.rounding.whole(factor)[None]).value)
        objectives.append(value)
        bar.set_postfix(log_likelihood=value, refresh=False)
        bar.update()

    sizes = [size for size in _BATCHES[:-1] if 4 * size <= count] + [min(count, _BATCHES[-1])]
    random = np.random.default_rng(random_state)
    with progress_bar(progress, "bandwidth", "steps") as bar:
        for size in sizes:
            rows = None
            if size < count:
                rows = uploaded(random.choice(count, size, replace=False), likelihood.data.device)
            tolerance = _TOLERANCE if size == sizes[-1] else _WARM_UP_TOLERANCE
            of_batch = functools.partial(objective, rows)
            for spare_rounds in range(_STRAY_ROUNDS, -1, -1):
                converged = ascent.climb(of_batch, tolerance, _MAX_EVALUATIONS, record)
                if not (spare_rounds and objective.drop_strays()):
                    break
                ascent = Ascent(ascent.position, lower, noise, upper)
    floored = bool((ascent.position <= ascent.lower).any())
    return Learned(torch.stack(bandwidths), objectives, converged, floored, objective.strays > 0)


def learn_bandwidth(
    sample: Sample, start: Tensor, random_state: int | None, progress: bool
) -> Learned:
    """Climb from the wide bandwidth ``start``, whose shape says what is learned.

    The first climb holds equal rows out together,
    which no amount of copying can collapse. On a lattice, ties carry information, so a second climb
    keeps them; its result stands unless it fell further than rounding can explain.
    """
    start = start.cpu().double()
    together = GuardedLikelihood(sample, False, start.device)
    first = _climb(together, start, random_state, progress)
    if (
        sample.guarded.counts.max() == 1
        or not sample.guarded.steps.all()
        or sample.groups is not None
    ):
        return first
    tied = GuardedLikelihood(sample, True, start.device)
    second = _climb(tied, first.bandwidths[-1], random_state, progress)
    before, after = (Bandwidth.of(learned.bandwidths[-1]).factor[0] for learned in (first, second))
    fall = widths_of(before / after)
    if not first.floored and fall.max().log() > _TIE_FALL + 1.5 * together.rounding.cell_share(
        before
    ):
        return first
    steps = torch.cat([first.bandwidths, second.bandwidths])
    return second._replace(
        bandwidths=steps, objectives=first.objectives + second.objectives, kept_ties=True
    )


def cross_validated(request: Request, kind: str) -> Selection:
    """A Gaussian-equivalent bandwidth, even when another kernel's own likelihood is climbed."""
    sample, axes = guarded_sample(request)
    data, guarded = request.data, sample.guarded
    weights = None if guarded.counted[0] is None else torch.from_numpy(guarded.counted[0]).to(data)
    data = data[torch.from_numpy(guarded.rows).to(data.device)] if guarded.acted else data
    chosen = rule_of_thumb("scott", kind, measure_spread(data, weights, kind == "full"), data.dtype)
    # The likelihood is unbounded along a constant axis, and across a flat direction.
    singular = kind == "full" and len(chosen.degenerate_axes) > data.shape[1] - len(axes)
    at: tuple[Tensor, ...] = (
        () if kind == "scalar" else (axes,) if kind == "diagonal" else (axes[:, None], axes)
    )
    start = chosen.bandwidth[at]
    start = start.diagonal().sqrt() if singular else start

    ratio = kernel_ratio(sample.kernel, len(axes), start.ndim == 2)
    wide = start * ratio * _WIDE_START ** (2 if start.ndim == 2 else 1)
    learned = learn_bandwidth(sample, wide, request.random_state, request.progress)
    if not learned.converged:
        message = "the 'loo' bandwidth had not settled at the step limit; see history_"
        warn(message, ConvergenceWarning)

    path = moved(learned.bandwidths / ratio, start.device, start.dtype)
    chosen.steps = chosen.bandwidth.expand(len(path), *chosen.bandwidth.shape).clone()
    each_step: tuple[slice | Tensor, ...] = (slice(None), *at)
    chosen.steps[each_step] = torch.diag_embed(path.square()) if singular else path
    chosen.bandwidth, chosen.spread = chosen.steps[-1], None
    chosen.objectives, chosen.converged = learned.objectives, learned.converged
    acted = ["strays"] * learned.strays + guarded.acted + ["rounding"] * learned.floored
    chosen.guards = list(dict.fromkeys(acted))
    return chosen
