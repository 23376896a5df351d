"""Grouping points by lattice cell: for seeds, and to spare a crowd from climbing one by one."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._model.mixture import Mixture
from torchdensity.modes.merging import closest


class Cells(NamedTuple):
    members: Tensor  # one row in each occupied cell
    of_row: Tensor
    counts: Tensor


def group_by_key(keys: Tensor) -> Cells:
    """Keys are (N,), or rows (N, D)."""
    _, of_row, counts = keys.unique(
        dim=0 if keys.ndim > 1 else None, return_inverse=True, return_counts=True
    )
    members = torch.empty_like(counts).scatter_(
        0, of_row, torch.arange(len(keys), device=keys.device)
    )
    return Cells(members, of_row, counts)


def group_by_cell(cells: Tensor) -> Cells:
    """For rows of whole numbers. One integer key for each is far quicker to sort, where it fits."""
    low, high = cells.aminmax(dim=0)
    sizes = (high - low + 1).tolist()
    if math.prod(sizes) > 2**52:
        return group_by_key(cells)
    keys = torch.zeros_like(cells[:, 0], dtype=torch.long)
    for column, least, size in zip(cells.unbind(1), low, sizes, strict=True):
        keys = keys * int(size) + (column - least).long()
    return group_by_key(keys)


def whitened(mixture: Mixture, points: Tensor) -> Tensor:
    metric = mixture.metric[0]
    return (
        points.to(metric.dtype) @ metric.T if metric.ndim == 2 else points.to(metric.dtype) / metric
    )


def bin_seeds(mixture: Mixture, least: int) -> Tensor:
    """The nodes of a lattice one bandwidth apart that at least ``least`` rows are nearest to."""
    data = mixture.centres[0]
    data = data if mixture.weights is None else data[mixture.weights[0] > 0]
    scaled = whitened(mixture, data)
    members, _, counts = group_by_cell(scaled.round())
    if len(members) == len(data) and least == 1:
        return data
    members = members[counts >= least]
    nodes = scaled[members].round()
    seeds = mixture.bandwidth.unwhiten(nodes[None])[0].to(data.dtype)
    if data.shape[1] > 3:
        # From four dimensions up, a node can lie outside the window of every row in its bin.
        seeds = torch.where(closest(nodes, scaled)[0][:, None] >= 1, data[members], seeds)
    return mixture.fold(seeds)
