"""The rows as the method sees them: one for each sighting, in an order of their own, in folds."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._model.space import Space
from torchdensity._selection.auto.cells import Cells
from torchdensity._selection.auto.gaussians import Box
from torchdensity._selection.copies import near_copies
from torchdensity._selection.guards import group_equal_rows
from torchdensity._selection.request import Request

# Counts beyond this total become weights.
_MOST_SIGHTINGS = 2**17


class Rows(NamedTuple):
    values: Tensor  # (N, D) float64 on the CPU
    weights: Tensor  # (N,) positive
    owners: Tensor  # (N,): the row of the request that each came from
    scales: Tensor | None

    def at(self, index: Tensor) -> "Rows":
        scales = None if self.scales is None else self.scales[index]
        values = self.values.index_select(0, index)
        return Rows(values, self.weights[index], self.owners[index], scales)

    @property
    def size(self) -> float:
        """Kish's: the number of equal weights that would be as informative."""
        return float(self.weights.sum() ** 2 / (self.weights @ self.weights))

    def sample(self, most: int, random: np.random.Generator) -> "Rows":
        """At most so many, ordered; heavy rows are all kept, and light ones stand for several."""
        if len(self.values) <= most:
            return self.ordered()
        chances = (self.weights * (most / self.weights.sum())).clamp_max(1)
        kept = (torch.from_numpy(random.random(len(chances))) < chances).nonzero()[:, 0]
        return self.at(kept)._replace(weights=self.weights[kept] / chances[kept]).ordered()

    def ordered(self) -> "Rows":
        """Sorted along one direction, which depends neither on their order nor on their units."""
        x = self.values.numpy()
        ranges = np.array([np.ptp(column) for column in x.T])
        slopes = np.sqrt(np.arange(x.shape[1]) + np.pi) ** -3 / np.where(ranges > 0, ranges, 1)
        return self.at(torch.from_numpy(np.argsort(x @ slopes)))


@contextlib.contextmanager
def host_arithmetic() -> Iterator[None]:
    """New tensors are on the CPU and products are exact, whatever the caller has set."""
    elsewhere = torch.get_default_device().type != "cpu"
    device = torch.device("cpu") if elsewhere else contextlib.nullcontext()
    with torch.no_grad(), torch.autocast("cpu", enabled=False), device:
        yield


def on_host(values: Tensor) -> Tensor:
    return values.detach().cpu().double()


def box_of(space: Space, dim: int) -> Box:
    ends = [axis[:2] for axis in space.each_axis(dim)]
    return Box(*torch.tensor(ends, dtype=torch.float64, device="cpu").T)


def total_size(request: Request) -> float:
    """The effective number of rows."""
    if request.weights is None:
        return len(request.data) if request.counts is None else float(on_host(request.counts).sum())
    weights = on_host(request.weights)
    weights = weights / weights.max()
    masses = weights if request.counts is None else weights * on_host(request.counts)
    return float(masses.sum() ** 2 / (masses @ weights))


def read_rows(request: Request) -> Rows:
    values, scales = on_host(request.data), request.scales
    weights = torch.ones_like(values[:, 0]) if request.weights is None else on_host(request.weights)
    owners = torch.arange(len(values), device="cpu")
    rows = Rows(
        values, weights / weights.max(), owners, None if scales is None else on_host(scales)
    )
    if request.counts is not None:
        counts = on_host(request.counts)
        copies = (counts * min(1.0, max(_MOST_SIGHTINGS, len(counts)) / float(counts.sum()))).ceil()
        rows = rows._replace(weights=rows.weights * counts / copies.clamp_min(1))
        rows = rows.at(owners.repeat_interleave(copies.long()))
    kept = rows.weights > 0
    return rows if kept.all() else rows.at(kept.nonzero()[:, 0])


def _connected(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Labels that are equal wherever either of the two labellings is."""
    labels = first
    while True:
        before = labels
        for links in (second, first):
            least = np.full(links.max() + 1, labels.max())
            np.minimum.at(least, links, labels)
            labels = least[links]
        if np.array_equal(labels, before):
            return labels


def find_families(
    rows: Rows, groups: Tensor | None, cells: Cells, tied: bool
) -> tuple[Tensor, list[str]]:
    """Numbers from 0, equal for rows that must be held out together, and the names of the causes.

    ``tied`` says that rounding could have made the equal rows, which then are separate sightings.
    """
    x, found = rows.values.numpy(), []
    labels = own = np.arange(len(x))
    members, equal = group_equal_rows(x) or (own, own)
    if len(members) < len(x):
        counts, order = np.bincount(equal), np.argsort(equal, kind="stable")
        # Whatever all counts share is copying, even on a lattice.
        shared = np.gcd.reduce(counts) if len(counts) >= 8 else 1
        apart = np.empty_like(own)
        apart[order] = order[own - own % shared]
        atoms = ((cells.widths_at(rows.values) > 0) & (cells.steps == 0)).all(1).numpy()
        labels = np.where(tied | atoms, apart, members[equal])
        found += ["repeats"] * bool((labels != own).any())
    if not tied and (first := near_copies(x[members])) is not None:
        labels, found = members[first][equal], [*found, "near copies"]
    if groups is not None:
        given = np.unique(groups.cpu()[rows.owners].numpy(), return_inverse=True)[1]
        if not given.any():
            raise ValueError("groups must name at least two groups, so that one can be held out")
        both = _connected(given, labels)
        labels = both if len(np.unique(both)) >= min(5, given.max() + 1) else given
    # Numbered by first appearance, so that neither bits nor names decide the folds.
    _, firsts, labels = np.unique(labels, return_index=True, return_inverse=True)
    return torch.from_numpy(firsts.argsort().argsort()[labels]), found


def deal(families: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """Each row's fold. Dealing in order would make folds resemble each other more than fresh rows do."""
    return torch.from_numpy(random.permutation(int(families.max()) + 1) % count)[families]
