"""Undoing rounding and atoms, by spreading each tied value over the cell that it stands for."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._selection.auto.gaussians import Box
from torchdensity._selection.guards import find_rounding, group_equal_rows, lattice_step

Array = np.ndarray

_MOST_VALUES = 256
# An atom is a value that this share of the rows take, and far more than the other values.
_ATOM_SHARE, _ATOM_EXCESS = 0.005, 4
_ATOM_WIDTH = 0.05  # of the column's spread


class Cells(NamedTuple):
    steps: Tensor  # (D,): the cell of every value of a column; 0 if it is not rounded
    values: Tensor  # (D, V) ascending, padded with infinity: those with a cell of their own
    widths: Tensor  # (D, V)

    @property
    def present(self) -> bool:
        return bool(self.steps.any()) or self.values.numel() > 0

    def widths_at(self, rows: Tensor) -> Tensor:
        if not self.values.numel():
            return self.steps.expand_as(rows)
        columns = rows.T.contiguous()
        slack = 1e-6 * columns.abs()
        at = torch.searchsorted(self.values, columns - slack).clamp_max_(self.values.shape[1] - 1)
        listed = (self.values.gather(1, at) - columns).abs() <= slack
        return torch.where(listed, self.widths.gather(1, at), self.steps[:, None]).T

    def spread(self, rows: Tensor, box: Box, random: np.random.Generator) -> Tensor:
        """Each of the (N, D) values moved to a random place in the part of its cell inside the box."""
        if not self.present:
            return rows
        half = self.widths_at(rows) / 2
        low, high = (rows - half).maximum(box.low), (rows + half).minimum(box.high)
        return low.lerp(high, torch.from_numpy(random.random(rows.shape)))


def _own_cells(column: Array, uneven: bool) -> tuple[Array, Array, Array]:
    """The atoms and the values of an uneven lattice, their widths, and a mask of the atoms."""
    values, counts = np.unique(column, return_counts=True)
    if len(values) < 2:
        return values[:0], values[:0], counts[:0] > 0
    usual = np.sort(counts)[-4] if len(values) >= 8 else len(column)
    atoms = counts > max(_ATOM_SHARE * len(column), _ATOM_EXCESS * usual)
    spread = float(np.subtract(*np.quantile(values, [0.75, 0.25]))) / 1.349
    widths = _ATOM_WIDTH * spread * atoms
    if uneven:
        gaps = np.pad(np.diff(values), 1, mode="edge")
        around = np.minimum((gaps[1:] + gaps[:-1]) / 2, 2 * np.minimum(gaps[1:], gaps[:-1]))
        widths = np.maximum(widths, around * (counts > 1))
    chosen = np.sort(np.argsort(-counts, kind="stable")[:_MOST_VALUES])
    chosen = chosen[widths[chosen] > 0]
    return values[chosen], widths[chosen], atoms[chosen]


def find_cells(rows: Tensor) -> tuple[Cells, bool, list[str]]:
    """Also whether rounding could have made the equal rows, and the names of what was found."""
    x = rows.numpy()
    members, groups = group_equal_rows(x) or (np.arange(len(x)),) * 2
    typical, tied = find_rounding(x[members], np.bincount(groups))
    steps = [lattice_step(c) if step else 0.0 for c, step in zip(x.T, typical, strict=True)]
    own = [
        _own_cells(c[:0] if step else c, bool(rough))
        for c, step, rough in zip(x.T, steps, typical, strict=True)
    ]
    values = np.full((x.shape[1], max(len(listed) for listed, _, _ in own)), np.inf)
    widths = np.zeros_like(values)
    for axis, (listed, sizes, _) in enumerate(own):
        values[axis, : len(listed)], widths[axis, : len(listed)] = listed, sizes
    atoms = np.concatenate([mask for _, _, mask in own])
    found = ["rounding"] * bool(any(steps) or not atoms.all()) + ["atoms"] * bool(atoms.any())
    return Cells(rows.new_tensor(steps), *map(torch.from_numpy, (values, widths))), tied, found
