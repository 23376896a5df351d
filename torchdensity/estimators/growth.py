"""Appending rows in amortised constant time per row."""

import torch
from torch import Tensor


class Appender:
    """Spare room behind fitted tensors. Appending never writes to rows that a tensor already shows."""

    def __init__(self) -> None:
        self._rooms: dict[str, tuple[Tensor, Tensor]] = {}

    def extend(self, name: str, old: Tensor, new: Tensor) -> Tensor:
        count, dtype = len(old) + len(new), torch.promote_types(old.dtype, new.dtype)
        room, shown = self._rooms.get(name, (old, None))
        if shown is not old or len(room) < count or room.dtype != dtype:
            room = old.new_empty(count + len(old) // 2, *old.shape[1:], dtype=dtype)
            room[: len(old)] = old
        # Through .data, so that a graph that saved the old rows is not told that they changed.
        room.data[len(old) : count] = new
        self._rooms[name] = (room, room[:count])
        return self._rooms[name][1]

    def extend_optional(
        self, name: str, old: Tensor | None, new: Tensor | None, old_count: int, new_count: int
    ) -> Tensor | None:
        """For per-point values, where None means all ones."""
        present = new if old is None else old
        if present is None:
            return None
        old = present.new_ones(old_count) if old is None else old
        return self.extend(name, old, present.new_ones(new_count) if new is None else new)
