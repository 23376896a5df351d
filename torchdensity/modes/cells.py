"""Seeds on a lattice, in place of one at every row."""

import math

import torch
from torch import Tensor

from torchdensity.modes.landscape import Landscape
from torchdensity.modes.merging import closest


def _occupied(cells: Tensor) -> tuple[Tensor, Tensor]:
    """For rows of whole numbers, one row in each distinct cell, and how many are in it."""
    low, high = cells.aminmax(dim=0)
    sizes, keys = (high - low + 1).tolist(), cells
    if math.prod(sizes) <= 2**52:
        # One integer for each row is far quicker to sort.
        keys = torch.zeros_like(cells[:, 0], dtype=torch.long)
        for column, least, size in zip(cells.unbind(1), low, sizes, strict=True):
            keys = keys * int(size) + (column - least).long()
    _, of_row, counts = keys.unique(
        dim=0 if keys.ndim > 1 else None, return_inverse=True, return_counts=True
    )
    rows = torch.arange(len(keys), device=keys.device)
    return torch.empty_like(counts).scatter_(0, of_row, rows), counts


def bin_seeds(landscape: Landscape, least: int) -> Tensor:
    """The nodes of a lattice one bandwidth apart that at least ``least`` rows are nearest to."""
    data, weights = landscape.data, landscape.weights
    data = landscape.fold(data if weights is None else data[weights > 0])
    scaled = landscape.bandwidth.whiten(data[None])[0]
    members, counts = _occupied(scaled.round())
    if len(members) == len(data) and least == 1:
        return data
    members = members[counts >= least]
    if landscape.space.spherical:
        return data[members]
    nodes = scaled[members].round()
    seeds = landscape.bandwidth.unwhiten(nodes[None])[0].to(data.dtype)
    if data.shape[1] > 3:
        # From four dimensions up, a node can lie outside the window of every row in its bin.
        seeds = torch.where(closest(nodes, scaled)[0][:, None] >= 1, data[members], seeds)
    return landscape.fold(seeds)
