"""Following the modes as the bandwidth grows, and choosing the bandwidth that shows the clusters."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from torchdensity.modes.landscape import Landscape
from torchdensity.modes.merging import Modes, distinct_modes
from torchdensity.modes.search import Reached, label
from torchdensity.modes.sharing import reach

RATIO = 2 ** (1 / 8)
_PLATEAU_STEPS = 4
_NOISE_STEPS = 8
_MAX_STEPS = 120
_COVERED = 0.98


def widened(landscape: Landscape, factor: float) -> Landscape:
    bandwidth = landscape.bandwidth
    return landscape.with_bandwidth(bandwidth._replace(factor=bandwidth.factor * factor))


def ladder(landscape: Landscape) -> Iterator[Landscape]:
    """This landscape, then each one RATIO times as wide as the last."""
    for _ in range(_MAX_STEPS):
        yield landscape
        landscape = widened(landscape, RATIO)


def follow_modes(
    landscapes: Iterable[Landscape], seeds: Tensor, share: bool = True
) -> Iterator[tuple[Modes, Tensor, Reached]]:
    """The modes on each landscape, seeded by the last one's, and which each first seed has come to."""
    labels = torch.arange(len(seeds), device=seeds.device)
    for landscape in landscapes:
        reached = reach(landscape, seeds, share)
        modes = distinct_modes(landscape, reached.stops)
        if len(modes.centres):
            labels = label(landscape, modes, seeds, reached)[labels]
            seeds = modes.centres.to(seeds.dtype)
        yield modes, labels, reached


def plateau_factor(landscape: Landscape, masses: Tensor) -> float:
    """How much to widen the leave-one-out bandwidth: into the first plateau of the mode count.

    Modes are counted by how many hold 98% of the mass, so stragglers neither break nor make a plateau.
    Later plateaus, often longer, are clusters of clusters.
    """
    counts: list[int] = []
    totals: list[int] = []
    start, seeds, shares = 0, landscape.data, masses / masses.sum()
    for step, (modes, labels, _) in enumerate(follow_modes(ladder(landscape), seeds)):
        held = torch.zeros_like(shares).index_add_(0, labels, shares)
        counts.append(int((held.sort(descending=True).values.cumsum(0) < _COVERED).sum()) + 1)
        totals.append(len(modes.centres))
        if counts[-1] > max(1, len(seeds) / 2.5):
            start = step + 1
        elif counts[-1] != counts[start]:
            # Among few points, chance modes last longer.
            if step - start >= _PLATEAU_STEPS * (1 if len(seeds) >= 35 * counts[start] else 2):
                counts.pop()
                break
            start = step
        elif step - start >= 3 * _PLATEAU_STEPS:
            break
    plateau = range(min(start, len(counts) - 1), len(counts))
    # Clusters joined by a thin bridge merge soon after they emerge. So a brief plateau counts too, if
    # it is past the widths where noise makes modes and is not much finer than the lasting one.
    for step in range(_NOISE_STEPS, plateau[0]):
        if (
            counts[step] in counts[step - 1 : step + 2 : 2]
            and counts[step] < 1.5 * counts[plateau[0]]
        ):
            return float(RATIO**step)
    # Clear of the plateau's first step, and late enough for the stragglers to have joined.
    fewest = min(totals[step] for step in plateau)
    joined = next(step for step in plateau if totals[step] == fewest)
    return float(RATIO ** max(joined, plateau[min(len(plateau) // 2, _PLATEAU_STEPS)]))
