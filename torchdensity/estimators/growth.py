"""Appending rows, and dropping the oldest, in amortised constant time per row."""

from typing import NamedTuple

import torch
from torch import Tensor


class _Room(NamedTuple):
    rows: Tensor
    used: int
    shown: Tensor  # the last of the used rows


class Appender:
    """Spare room behind fitted tensors. Appending never writes to rows that a tensor already shows."""

    def __init__(self) -> None:
        self._rooms: dict[str, _Room] = {}

    def extend(self, name: str, old: Tensor, new: Tensor, keep: int | None = None) -> Tensor:
        """``old`` then ``new``; with ``keep``, only so many of the newest rows."""
        count = min(len(old) + len(new), keep or len(old) + len(new))
        new, dtype = new[max(len(new) - count, 0) :], torch.promote_types(old.dtype, new.dtype)
        rows, used, shown = self._rooms.get(name, (old, 0, None))
        if shown is not old or len(rows) < used + len(new) or rows.dtype != dtype:
            rows, used = (
                old.new_empty(count + len(old) // 2, *old.shape[1:], dtype=dtype),
                count - len(new),
            )
            rows[:used] = old[len(old) - used :]
        # Through .data, so that a graph that saved the old rows is not told that they changed.
        rows.data[used : used + len(new)] = new
        used += len(new)
        self._rooms[name] = _Room(rows, used, rows[used - count : used])
        return self._rooms[name].shown

    def extend_optional(
        self,
        name: str,
        old: Tensor | None,
        new: Tensor | None,
        old_count: int,
        new_count: int,
        keep: int | None = None,
        fill: int = 1,
    ) -> Tensor | None:
        """For per-point values, where None means that all are ``fill``."""
        present = new if old is None else old
        if present is None:
            return None
        old = present.new_full((old_count,), fill) if old is None else old
        return self.extend(
            name, old, present.new_full((new_count,), fill) if new is None else new, keep
        )
