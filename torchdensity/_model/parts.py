"""The kernels of one fitted density, as plain tensors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from torchdensity._model.local import LocalCovariances
from torchdensity._model.warp import Warp


class Parts(NamedTuple):
    """K kernels, in warped coordinates. A row of the data may own one, several or none."""

    warp: Warp | None
    centres: Tensor  # (K, D)
    weights: Tensor | None  # (K,), in any unit; None if all are equal
    owners: Tensor | None  # (K,) rows of the data; None if kernel k is row k's
    bandwidth: Tensor  # (), (D,) or (D, D); beside ``local``, only the typical one
    scales: Tensor | None = None  # (K,)
    local: LocalCovariances | None = None
    cut: bool = False  # walls cut the mixture, which is renormalised; otherwise they reflect it
    inside: Tensor | None = None  # (K,): each cut kernel's mass within the walls, once known

    def to_state(self) -> dict[str, object]:
        warp, local = self.warp and self.warp.tensors(), self.local and self.local.tensors()
        return self._asdict() | {"warp": warp, "local": local}

    @staticmethod
    def from_state(state: Mapping[str, Any]) -> "Parts":
        warp = state["warp"] and Warp(**state["warp"])
        local = state["local"] and LocalCovariances.from_tensors(state["local"])
        return Parts(**{**state, "warp": warp, "local": local})
