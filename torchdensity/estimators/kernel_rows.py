"""A kernel density's training rows, with what the user said about each."""

import hashlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdensity._runtime.labels import distinct, label_array
from torchdensity._runtime.tensors import check_scales, check_weights, own_copy
from torchdensity.estimators.density import one_per_row, sample_weights
from torchdensity.estimators.growth import Appender


class Rows(NamedTuple):
    data: Tensor  # (N, D)
    weights: Tensor | None = None  # (N,) each, with None for all ones
    scales: Tensor | None = None
    counts: Tensor | None = None
    groups: Tensor | None = None  # equal labels have equal keys; 0 is a row on its own

    def copied(self, keep: int | None) -> "Rows":
        """The newest ``keep`` rows, in memory of their own."""
        columns = (c if c is None or keep is None else c[-keep:] for c in self)
        data, *rest = (c if c is None else own_copy(c) for c in columns)
        assert data is not None
        return Rows(data, *rest)

    def extended(self, new: "Rows", appender: Appender, keep: int | None) -> "Rows":
        sizes = len(self.data), len(new.data)
        rest = (
            appender.extend_optional(name, old, added, *sizes, keep, fill=int(name != "groups"))
            for name, old, added in zip(self._fields[1:], self[1:], new[1:], strict=True)
        )
        return Rows(appender.extend("data", self.data, new.data, keep), *rest)

    @property
    def masses(self) -> Tensor | None:
        if self.weights is None or self.counts is None:
            return self.counts if self.weights is None else self.weights
        return self.weights * self.counts


def read_rows(
    data: Tensor, weights: Any, scales: Any, counts: Any, groups: Any, first: bool
) -> Rows:
    """Rows after the ``first`` may all have zero weight."""
    if (scales := one_per_row(scales, "sample_scale", data)) is not None:
        check_scales(scales, "sample_scale")
    if (counts := one_per_row(counts, "counts", data)) is not None:
        check_weights(counts, "counts", allow_all_zero=not first)
        if (counts != counts.round()).any():
            raise ValueError("counts must be whole numbers; for importance, use sample_weight")
    keys = None if groups is None else _group_keys(groups, len(data)).to(data.device)
    return Rows(data, sample_weights(weights, data, not first), scales, counts, keys)


def _group_keys(groups: Any, count: int) -> Tensor:
    """A key depends on the label alone, so that a group can span several batches."""
    labels, codes = distinct(label_array(groups, count, "groups"), "groups")
    plain = (int(v) if isinstance(v, float) and v.is_integer() else v for v in labels.tolist())
    digests = (hashlib.blake2b(repr(label).encode(), digest_size=7).digest() for label in plain)
    keys = torch.tensor([1 + int.from_bytes(digest) for digest in digests], device="cpu")
    return keys[torch.as_tensor(codes, dtype=torch.long, device="cpu")]


def group_numbers(keys: Tensor | None, other: Tensor | None = None) -> Tensor | None:
    """Numbers below N that rows share if a chain of equal ``keys`` or ``other`` numbers links them."""
    if keys is None:
        return other
    numbers = torch.arange(len(keys), device=keys.device)
    own = torch.where(keys == 0, -numbers, keys).unique(return_inverse=True)[1]
    while True:
        before = numbers
        for links in (own,) if other is None else (own, other):
            numbers = torch.full_like(links, len(keys)).scatter_reduce(0, links, numbers, "amin")[
                links
            ]
        numbers = numbers[numbers]
        if other is None or torch.equal(numbers, before):
            return numbers
