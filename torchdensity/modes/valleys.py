"""Joining neighbouring clusters that no real valley separates.

Two clusters touch where one's rows have the other's among their nearest neighbours. Those that touch
most are judged first, by the density of their rows along the line between their means. Looking along
one line counts every row, so it tells a valley from noise far better than the density in all
dimensions could.
"""

import heapq
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from torchdensity.modes.crowd import Crowd

_ROWS_OF_A_CLUSTER, _ROWS_JUDGED = 256, 2048
# A cluster with this share of its neighbours in another is part of it.
_ENTWINED = 0.12
_STANDARD_ERRORS = 1.85
# As shares of the distance between the means.
_STATIONS, _SMOOTHING = np.linspace(0, 1, 11), 0.15
# Only the near side of a larger cluster is judged, or its bulk would drown the smaller.
_MOST_UNEVEN = 3
_POOLED = 0.2  # of the mean variance, added to each column's


class _Cluster:
    """A sample of its rows, whose masses add up to its own."""

    def __init__(self, places: np.ndarray, masses: np.ndarray) -> None:
        self.mass, stride = float(masses.sum()), -(-len(masses) // _ROWS_JUDGED)
        self.places, self.masses = places[::stride], masses[::stride]
        self.masses = self.masses * (self.mass / self.masses.sum())

    def __add__(self, other: "_Cluster") -> "_Cluster":
        places = np.concatenate([self.places, other.places])
        return _Cluster(places, np.concatenate([self.masses, other.masses]))


def _depth(small: _Cluster, large: _Cluster) -> float:
    """Of the valley between them, below its lower side, in standard errors."""
    start = np.average(small.places, 0, small.masses)
    offsets = large.places - start
    near = np.einsum("ij,ij->i", offsets, offsets).argsort()
    near = near[: np.searchsorted(large.masses[near].cumsum(), _MOST_UNEVEN * small.mass) + 1]
    line = np.average(offsets[near], 0, large.masses[near])
    rows = np.concatenate([small.places - start, offsets[near]])
    masses = np.concatenate([small.masses, large.masses[near]])
    # A second look stresses the columns in which the two are tight.
    spread = masses @ np.concatenate([small.places - start, offsets[near] - line]) ** 2
    views = line, line / (spread + _POOLED * spread.mean() + 1e-30)
    return max(_dip(rows @ view / max(line @ view, 1e-300), masses) for view in views)


def _dip(along: np.ndarray, masses: np.ndarray) -> float:
    """For rows along a line, on which the two means are at 0 and 1."""
    terms = np.exp(-(((along - _STATIONS[:, None]) / _SMOOTHING) ** 2) / 2) * masses
    heights, deepest = terms.sum(1), 0.0
    for low in range(1, len(heights) - 1):
        sides = heights[:low].argmax(), low + 1 + heights[low + 1 :].argmax()
        gaps = terms[min(sides, key=heights.__getitem__)] - terms[low]
        deepest = max(deepest, gaps.sum() / np.sqrt(gaps @ gaps + 1e-300))
    return deepest


def _survey(
    crowd: Crowd, labels: Tensor
) -> tuple[dict[int, _Cluster], dict[int, dict[int, float]]]:
    """Each cluster's sample, and the mass of its neighbours that are in each other cluster."""
    own = labels.numpy(force=True)
    order, counts = own.argsort(kind="stable"), np.bincount(own + 1)
    groups = np.split(order, counts.cumsum()[:-1])[1:]
    samples = {k: rows[:_ROWS_OF_A_CLUSTER] for k, rows in enumerate(groups) if len(rows)}
    if len(samples) < 2:
        return {}, {}
    places = crowd.places[
        torch.from_numpy(np.concatenate(list(samples.values()))).to(labels.device)
    ]
    theirs = labels[crowd.around(places)[1]].numpy(force=True)
    all_places, all_masses = places.numpy(force=True), crowd.masses.numpy(force=True)
    clusters, first = {}, 0
    contact: dict[int, dict[int, float]] = {k: defaultdict(float) for k in samples}
    for k, rows in samples.items():
        masses = all_masses[rows] * (all_masses[groups[k]].sum() / all_masses[rows].sum())
        part, first = slice(first, first + len(rows)), first + len(rows)
        clusters[k] = _Cluster(all_places[part].astype(np.float64), masses)
        row, place = ((theirs[part] != k) & (theirs[part] >= 0)).nonzero()
        others, which = np.unique(theirs[part][row, place], return_inverse=True)
        shares = np.bincount(which, masses[row]) / (2 * theirs.shape[1])
        for other, share in zip(others.tolist(), shares.tolist(), strict=True):
            contact[k][other] += share
            contact[other][k] += share
    return clusters, contact


def shallow_pairs(crowd: Crowd, labels: Tensor) -> Tensor:
    """(2, L) pairs of clusters that are one, given the label of each of the crowd's rows."""
    clusters, contact = _survey(crowd, labels)

    def entry(a: int, b: int) -> tuple[float, int, int]:
        return -contact[a][b] / min(clusters[a].mass, clusters[b].mass), a, b

    queue = sorted(entry(a, b) for a in contact for b in contact[a] if a < b)
    pairs, member, fresh = [], {k: k for k in clusters}, max(clusters, default=0)
    while queue:
        share, a, b = heapq.heappop(queue)
        if a not in clusters or b not in clusters:
            continue
        small, large = sorted((clusters[a], clusters[b]), key=lambda cluster: cluster.mass)
        if -share <= _ENTWINED and _depth(small, large) >= _STANDARD_ERRORS:
            continue
        pairs.append((member[a], member[b]))
        fresh += 1
        clusters[fresh], member[fresh] = clusters.pop(a) + clusters.pop(b), member[a]
        contact[fresh] = defaultdict(float)
        for other, mass in (*contact.pop(a).items(), *contact.pop(b).items()):
            if other in clusters:
                contact[fresh][other] += mass
                contact[other][fresh] += mass
        for other in contact[fresh]:
            heapq.heappush(queue, entry(other, fresh))
    return labels.new_tensor(pairs).reshape(-1, 2).T
