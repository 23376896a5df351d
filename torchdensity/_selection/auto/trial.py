"""Cross-fitting: every held-out row is scored by a pilot and by kernels that never saw it."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from torchdensity._model.space import Space
from torchdensity._selection.auto.frame import Frame, walls_of
from torchdensity._selection.auto.maker import Maker
from torchdensity._selection.auto.pilot import Gaussians, Ladder, joined
from torchdensity._selection.auto.rows import Rows
from torchdensity._selection.auto.scoring import Judge, log_density
from torchdensity._selection.auto.smoothing import Smoothing

_RIDGES = (1.0, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4, 0.0)
_LEAST_SHARE = 0.1
# A larger mixture must gain so many standard errors, and so many nats in all; two that fail end it.
_USEFUL_ERRORS, _USEFUL_NATS, _PATIENCE = 0.5, 2.0, 2
_FEWEST_ROWS_EACH = 10
# Widths are tuned on kernels that hold about this many numbers, since each try makes them afresh.
_KERNEL_ELEMENTS, _FEWEST_KERNELS = 2_000_000, 3000


class Trial:
    """One frame's pilots and kernels, fitted without each fold of ``held_out`` rows in turn.

    Scores are log densities in the data's units, so that frames can be compared. The last pilot
    of each batch is fitted to all the rows.
    """

    def __init__(
        self, rows: Rows, held_out: list[Tensor], frame: Frame, space: Space, cut: bool, size: float
    ) -> None:
        self.frame, self.space, self.held_out, self.size = frame, frame.space(space), held_out, size
        self.rows = rows._replace(values=frame.points(rows.values, space))
        self.box = walls_of(self.space, len(frame.varying)) if cut else None
        self.log_jacobian = frame.log_jacobian(rows.values[torch.cat(held_out)])
        self.counts = (rows.weights * (size / rows.weights.sum())).repeat(len(held_out) + 1, 1)
        for counts, own in zip(self.counts, held_out, strict=False):
            counts[own] = 0
        self.ladder = Ladder(self.rows.values, self.counts, self.box)
        self.ridge = 1.0
        self.members: list[Gaussians] = []
        self.member_scores: list[Tensor] = []
        self.shares: list[float] = []
        self.scores = torch.full_like(self.log_jacobian, -math.inf)
        self._makers: list[Maker] = []
        self._known: dict[Smoothing, Tensor] = {}

    def single(self, ridge: float) -> Tensor:
        fitted = self.ladder.single(ridge)
        return self.ladder.log_density_of_single(fitted, self.held_out) + self.log_jacobian

    def floor(self) -> Tensor:
        """A density with very heavy tails, with the weight of one row."""
        points, dim = self.rows.values[torch.cat(self.held_out)], len(self.frame.varying)
        constant = (
            math.lgamma((dim + 1) / 2) - (dim + 1) / 2 * math.log(math.pi) - dim * math.log(2)
        )
        cauchy = constant - (dim + 1) / 2 * (points / 2).square().sum(1).log1p()
        return cauchy + self.log_jacobian - math.log(self.size)

    def climb(self, judge: Judge, largest: int) -> Iterator[None]:
        """Grow the pilot while that helps, pausing after each size; ``scores`` follows it."""
        singles = [self.single(ridge) for ridge in _RIDGES]
        best = max(range(len(_RIDGES)), key=lambda i: judge.mean(singles[i]))
        self.ridge = _RIDGES[best] if judge.wins(singles[best], singles[0]) else 1.0
        idle = 0
        for mixtures in self.ladder.climb(self.ridge):
            scores = self.ladder.log_density(mixtures, self.held_out) + self.log_jacobian
            self.members.append(mixtures)
            self.member_scores.append(scores)
            self.shares, blended = judge.blend(torch.stack(self.member_scores), _LEAST_SHARE)
            helped = len(self.members) == 1 or judge.wins(
                blended, self.scores, _USEFUL_ERRORS, _USEFUL_NATS
            )
            self.scores = blended
            idle = 0 if helped else idle + 1
            yield
            count = mixtures.weights.shape[1]
            if idle >= _PATIENCE or count >= min(largest, self.size / _FEWEST_ROWS_EACH):
                return

    def blend(self, judge: Judge) -> tuple[Gaussians, list[int]]:
        """Each fit's pilot, and the sizes of the mixtures in it: one Gaussian, unless more win."""
        if not judge.wins(self.scores, self.member_scores[0]):
            return self.members[0], [1]
        used = [member for member, share in zip(self.members, self.shares, strict=True) if share]
        sizes = [member.weights.shape[1] for member in used]
        return joined(used, [share for share in self.shares if share]), sizes

    def prepare(self, pilots: list[Gaussians], sizes: list[int]) -> None:
        """Give each fold its pilot, so that smoothings can be scored."""
        self.sizes, units = sizes, self.frame.spread[self.frame.varying]
        most = max(_FEWEST_KERNELS, _KERNEL_ELEMENTS // len(units) ** 2)
        self.thinning = min(1.0, most / len(self.rows.values))
        levels = torch.from_numpy(np.random.default_rng(0).random(len(self.rows.values)))
        for counts, pilot in zip(self.counts[:-1], pilots, strict=False):
            kept = ((counts > 0) & (levels < self.thinning)).nonzero()[:, 0]
            self._makers.append(Maker(self.rows.at(kept), pilot, sizes, units, self.box))

    def score(self, smoothing: Smoothing) -> Tensor:
        if smoothing not in self._known:
            scores = [
                log_density(maker.kernels(smoothing), self.rows.values[own], self.space, self.box)
                for maker, own in zip(self._makers, self.held_out, strict=True)
            ]
            self._known[smoothing] = torch.cat(scores) + self.log_jacobian
        return self._known[smoothing]
