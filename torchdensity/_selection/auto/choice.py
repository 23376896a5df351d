"""What was chosen, in a form that applies to any number of rows and can be saved."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchdensity._model.warp import Warp
from torchdensity._selection.auto.cells import Cells
from torchdensity._selection.auto.frame import Frame
from torchdensity._selection.auto.pilot import Gaussians
from torchdensity._selection.auto.rows import on_host
from torchdensity._selection.auto.smoothing import Smoothing

_FACTS = ("sizes", "ridge", "cut", "tied", "size", "seed", "guards", "gains")


@dataclass(frozen=True)
class Choice:
    """Its tensors are small, and stay on the CPU in float64."""

    cells: Cells
    frame: Frame
    pilot: Gaussians
    smoothing: Smoothing
    sizes: list[int]  # the pilot blends mixtures of so many components
    ridge: float  # the share by which its correlations are shrunk
    cut: bool  # whether walls cut the kernels; otherwise they reflect them
    tied: bool  # whether rounding could have made the equal rows
    size: float  # the effective number of rows that the widths suit
    seed: int
    guards: list[str]
    gains: dict[str, float]  # held-out nats a row that each option gained, taken or not

    @property
    def degenerate_axes(self) -> list[int]:
        return sorted(set(range(len(self.frame.centre))) - set(self.frame.varying.tolist()))

    def for_size(self, size: float) -> "Choice":
        """For that many rows from the same source."""
        dim = len(self.frame.varying)
        factor = (self.size / size) ** (1 / (dim + 4))
        smoothing = self.smoothing.times(factor, dim)._replace(
            floor=self.smoothing.floor * factor**2
        )
        return dataclasses.replace(self, smoothing=smoothing, size=size)

    def to_state(self) -> tuple[dict[str, object], dict[str, Tensor]]:
        """Facts that JSON can hold, and tensors."""
        frame = self.frame._asdict()
        groups = {"cells": self.cells, "pilot": self.pilot, "warp": frame.pop("warp")}
        tensors = {
            f"{name}_{field}": values.contiguous()
            for name, group in groups.items()
            if group is not None
            for field, values in group._asdict().items()
        }
        facts = {name: getattr(self, name) for name in _FACTS}
        facts |= {"smoothing": self.smoothing._asdict(), "varying": frame.pop("varying").tolist()}
        return facts, tensors | frame

    @staticmethod
    def from_state(facts: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> "Choice":
        def group(name: str, fields: tuple[str, ...]) -> list[Tensor]:
            return [on_host(tensors[f"{name}_{field}"]) for field in fields]

        centre, spread = on_host(tensors["centre"]), on_host(tensors["spread"])
        warp = Warp(*group("warp", Warp._fields)) if "warp_power" in tensors else None
        return Choice(
            Cells(*group("cells", Cells._fields)),
            Frame(warp, centre.new_tensor(facts["varying"]).long(), centre, spread),
            Gaussians(*group("pilot", Gaussians._fields)),
            Smoothing(**facts["smoothing"]),
            **{name: facts[name] for name in _FACTS},
        )


def summary(choice: Choice, names: list[str] | None = None) -> str:
    """One line for each decision, with what it gained on held-out rows or would have."""
    smoothing, warp = choice.smoothing, choice.frame.warp

    def listed(axes: list[int]) -> str:
        return ", ".join(str(names[d] if names else d) for d in axes) or "none"

    sizes = " + ".join(map(str, choice.sizes))
    neighbours = f"{smoothing.neighbours} for each row, with {smoothing.share:.0%} of the weight"
    lines = {
        "warp": listed([] if warp is None else warp.bent.nonzero()[:, 0].tolist()),
        "pilot": "one Gaussian" if choice.sizes == [1] else f"{sizes} Gaussians",
        "bandwidth_type": smoothing.kind,
        "adaptive": "yes" if smoothing.adaptive else "no",
        "width": f"{smoothing.width:.3g} of the pilot's",
        "shrinking": "yes" if smoothing.pull else "no",
        "neighbours": neighbours if smoothing.share else "none",
    }
    if choice.cut:
        lines["walls"] = "cut, with ghost kernels beyond them"
    if choice.degenerate_axes:
        lines["constant"] = listed(choice.degenerate_axes)
    lines["guards"] = ", ".join(choice.guards) or "none"
    return "\n".join(
        f"{name:16}{text}"
        + (f"  ({choice.gains[name]:+.3f} nats a row)" if name in choice.gains else "")
        for name, text in lines.items()
    )
