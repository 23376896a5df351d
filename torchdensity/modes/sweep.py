"""Following the modes as the bandwidth grows, and choosing the bandwidth that shows the clusters."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from torchdensity.modes.search import Landscape, Reached

_RATIO = 2 ** (1 / 8)
_PLATEAU_STEPS = 4
_NOISE_STEPS = 8
_MAX_STEPS = 120
_COVERED = 0.98


def follow_modes(
    landscapes: Iterable[Landscape], seeds: Tensor, masses: Tensor
) -> Iterator[tuple[Tensor, Tensor, Reached]]:
    """The modes on each landscape, seeded by the last one's, with the mass that each has gathered."""
    for landscape in landscapes:
        reached = landscape.land(seeds)
        modes = landscape.merge(reached)
        if len(modes.centres):
            labels = landscape.label(modes, seeds, reached, cluster_all=True)
            masses = masses.new_zeros(len(modes.centres)).index_add_(0, labels, masses)
            seeds = modes.centres.to(seeds.dtype)
        yield modes.centres.to(seeds.dtype), masses, reached


def clustering_factor(
    landscape_at: Callable[[float], Landscape], seeds: Tensor, masses: Tensor
) -> float:
    """How much to widen the leave-one-out bandwidth: into the first plateau of the mode count.

    Modes are counted by how many hold 98% of the mass, so stragglers neither break nor make a plateau.
    Later plateaus, often longer, are clusters of clusters.
    """
    counts: list[int] = []
    totals: list[int] = []
    start = 0
    landscapes = (landscape_at(_RATIO**step) for step in range(_MAX_STEPS))
    for step, (modes, held, _) in enumerate(follow_modes(landscapes, seeds, masses / masses.sum())):
        counts.append(int((held.sort(descending=True).values.cumsum(0) < _COVERED).sum()) + 1)
        totals.append(len(modes))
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
            return float(_RATIO**step)
    # Clear of the plateau's first step, and late enough for the stragglers to have joined.
    fewest = min(totals[step] for step in plateau)
    joined = next(step for step in plateau if totals[step] == fewest)
    return float(_RATIO ** max(joined, plateau[min(len(plateau) // 2, _PLATEAU_STEPS)]))
