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
from torchdensity._selection.ascent import Array, Ascent
from torchdensity._selection.likelihood import GuardedLikelihood, Sample, guarded_sample
from torchdensity._selection.request import Request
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
    bandwidths: Tensor  # one for each step, the last being the result
    objectives: list[float]
    converged: bool
    floored: bool
    strays: bool
    kept_ties: bool = False


def _climb(
    likelihood: GuardedLikelihood, start: Tensor, random_state: int | None, progress: bool
) -> Learned:
    _, count, dim = likelihood.data.shape
    first = Bandwidth.of(start)
    reference = first.factor[0]

    def limits(deviations: Tensor, for_scalar: Callable[[Tensor], Tensor], free: float) -> Array:
        widths = deviations / likelihood.kernel.deviation(dim)
        if start.ndim == 2:
            logs = torch.full_like(reference, free).diagonal_scatter(
                (widths / reference.diagonal()).log()
            )
        else:
            logs = ((widths if start.ndim else for_scalar(widths)) / reference).log()
        return logs.flatten().cpu().double().numpy()

    lower = limits(likelihood.steps / 2, torch.min, -math.inf)
    upper = limits(reference.new_tensor(likelihood.widest), torch.max, math.inf)
    noise = max(20 * torch.finfo(likelihood.data.dtype).eps, 1e-11)
    ascent = Ascent(np.zeros(len(lower)), lower, noise, upper)
    bandwidths, objectives = [], []

    def evaluate(rows: Tensor | None, position: Array) -> tuple[float, Array]:
        with torch.enable_grad():
            parameters = torch.from_numpy(position).to(reference).requires_grad_()
            value = likelihood(first.stretched(parameters.reshape(reference.shape)), rows)
            (gradient,) = torch.autograd.grad(value, parameters)
        return value.item(), gradient.cpu().double().numpy()

    def record(value: float) -> None:
        position = torch.from_numpy(ascent.position).to(reference).reshape(reference.shape)
        factor = likelihood.whole(first.stretched(position).factor[0])
        bandwidths.append(first._replace(factor=factor[None]).value)
        objectives.append(value)
        bar.set_postfix(log_likelihood=value, refresh=False)
        bar.update()

    sizes = [size for size in _BATCHES[:-1] if 4 * size <= count] + [min(count, _BATCHES[-1])]
    random = np.random.default_rng(random_state)
    with progress_bar(progress, "bandwidth", "steps") as bar:
        for size in sizes:
            rows = None
            if size < count:
                rows = torch.from_numpy(random.choice(count, size, replace=False)).to(start.device)
            tolerance = _TOLERANCE if size == sizes[-1] else _WARM_UP_TOLERANCE
            objective = functools.partial(evaluate, rows)
            for spare_rounds in range(_STRAY_ROUNDS, -1, -1):
                converged = ascent.climb(objective, tolerance, _MAX_EVALUATIONS, record)
                if not (spare_rounds and likelihood.drop_strays()):
                    break
                ascent = Ascent(ascent.position, lower, noise, upper)
    floored = bool((ascent.position <= ascent.lower).any())
    return Learned(torch.stack(bandwidths), objectives, converged, floored, likelihood.strays > 0)


def learn_bandwidth(
    sample: Sample, start: Tensor, random_state: int | None, progress: bool
) -> Learned:
    """Climb from the wide bandwidth ``start``, whose shape says what is learned.

    The first climb holds equal rows out together,
    which no amount of copying can collapse. On a lattice, ties carry information, so a second climb
    keeps them; its result stands unless it fell further than rounding can explain.
    """
    together = GuardedLikelihood(sample, keep_ties=False)
    first = _climb(together, start, random_state, progress)
    if (
        sample.guarded.counts.max() == 1
        or not sample.guarded.steps.all()
        or sample.groups is not None
    ):
        return first
    tied = GuardedLikelihood(sample, keep_ties=True)
    second = _climb(tied, first.bandwidths[-1], random_state, progress)
    before, after = (Bandwidth.of(learned.bandwidths[-1]).factor[0] for learned in (first, second))
    fall = (before / after).diagonal() if start.ndim == 2 else before / after
    if not first.floored and fall.max().log() > _TIE_FALL + 1.5 * together.cell_share(before):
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

    path = learned.bandwidths / ratio
    chosen.steps = chosen.bandwidth.expand(len(path), *chosen.bandwidth.shape).clone()
    each_step: tuple[slice | Tensor, ...] = (slice(None), *at)
    chosen.steps[each_step] = torch.diag_embed(path.square()) if singular else path
    chosen.bandwidth, chosen.spread = chosen.steps[-1], None
    chosen.objectives, chosen.converged = learned.objectives, learned.converged
    acted = ["strays"] * learned.strays + guarded.acted + ["rounding"] * learned.floored
    chosen.guards = list(dict.fromkeys(acted))
    return chosen
