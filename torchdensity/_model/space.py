"""Where a density lives: free, bounded or periodic axes, or the sphere.

A reflected or wrapped density at q is the plain one summed over q's images. Which images matter
follows from the plain density at q itself, so the sum is as exact in the tails as anywhere.
"""

import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdensity._kernels.formulas import GAUSSIAN, Kernel
from torchdensity._runtime.tensors import in_any_column, widest_float

MAX_IMAGES = 20_000  # of one query
_COORDINATES_AT_ONCE = 2**22


class Axis(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    period: float | None = None

    @property
    def length(self) -> float:
        return self.period or self.high - self.low

    @property
    def free(self) -> bool:
        return self == Axis()

    def maps(self, reach: float) -> list[tuple[float, float]]:
        """Every x -> sign * x + shift that can land within ``reach`` of the axis; identity first."""
        if self.length == math.inf:
            walls = [wall for wall in (self.low, self.high) if math.isfinite(wall)]
            return [(1.0, 0.0)] + [(-1.0, 2 * wall) for wall in walls]
        if not reach / self.length < MAX_IMAGES / 2:
            raise too_many_images()
        copies, out = int(reach / self.length) + 1, []
        for n in sorted(range(-copies, copies + 1), key=abs):
            mirrored = self.period is None and n % 2
            out.append(
                (-1.0, 2 * self.low + (n + 1) * self.length) if mirrored else (1.0, n * self.length)
            )
        return out

    def fold(self, x: Tensor, start: Tensor | float) -> Tensor:
        """Into the bounds, or into one period from ``start``; what is there already stays as it is."""
        if self.period is not None:
            return x - ((x - start) / self.period).floor() * self.period
        if self.length < math.inf:
            inside = (x >= self.low) & (x <= self.high)
            folded = self.high - ((x - self.low) % (2 * self.length) - self.length).abs()
            return torch.where(inside, x, folded.clamp(self.low, self.high))
        for wall, outside in ((self.low, x < self.low), (self.high, x > self.high)):
            x = torch.where(outside, 2 * wall - x, x) if math.isfinite(wall) else x
        return x


def too_many_images() -> ValueError:
    return ValueError(
        f"bounds or period: a query would need more than {MAX_IMAGES:,} images, because the bandwidth "
        "is so wide beside the intervals or so many axes are constrained; narrow it, or free some axes"
    )


class Images(NamedTuple):
    owner: Tensor  # (K,) the query that each is an image of
    coords: Tensor  # (K, D)
    signs: Tensor  # (K, D): -1 where mirrored


class Space(NamedTuple):
    axes: tuple[Axis, ...] = ()  # empty if all are free
    spherical: bool = False

    def each_axis(self, dim: int) -> tuple[Axis, ...]:
        return self.axes or (Axis(),) * dim

    def select(self, axes: Sequence[int]) -> "Space":
        """Of these axes alone."""
        chosen = tuple(self.axes[d] for d in axes) if self.axes else ()
        return Space(() if all(axis.free for axis in chosen) else chosen, self.spherical)

    @property
    def bounded(self) -> bool:
        return any(math.isfinite(axis.low) or math.isfinite(axis.high) for axis in self.axes)

    @property
    def periodic(self) -> bool:
        return any(axis.period for axis in self.axes)

    @property
    def facts(self) -> dict[str, object]:
        """Bounds and periods in the form that JSON holds and ``read_space`` takes."""
        ends = [tuple(end if math.isfinite(end) else None for end in a[:2]) for a in self.axes]
        return {
            "bounds_": ends if self.bounded else None,
            "period_": [axis.period for axis in self.axes] if self.periodic else None,
        }

    def outside(self, points: Tensor, box: Tensor | None = None) -> Tensor:
        low, high = self.ends(points, box)
        return in_any_column((points < low) | (points > high))

    def ends(self, points: Tensor, box: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The bounds, rounded as the points were, so that a point on a bound is inside.

        The data's ``box`` is inside too: widening its type can carry a row just past a bound.
        """
        low, high = points.new_tensor([axis[:2] for axis in self.each_axis(1)]).T
        if box is not None:
            least, most = box.to(points.dtype)
            low, high = low.minimum(least), high.maximum(most)
        return low, high

    def fold(self, points: Tensor, start: Tensor) -> Tensor:
        if not self.axes:
            return points
        columns = zip(self.axes, points.unbind(-1), start, strict=True)
        return torch.stack([axis.fold(x, origin) for axis, x, origin in columns], -1)

    def usual_start(self, data: Tensor) -> Tensor:
        """Where the data's periods seem to begin: 0, minus half a period, or its own least value."""
        starts = []
        for axis, low, high in zip(
            self.axes, *(v.tolist() for v in data.aminmax(dim=0)), strict=True
        ):
            period = axis.period or 0.0
            starts.append(
                next((s for s in (0, -period / 2) if s <= low and high <= s + period), low)
            )
        return data.new_tensor(starts, dtype=widest_float(data.device))

    def around_circular_mean(self, data: Tensor, weights: Tensor | None) -> Tensor:
        """The data with each periodic axis cut opposite its mean direction, so that spread is circular."""
        wide = data.to(widest_float(data.device))
        periods = wide.new_tensor([axis.period or 1.0 for axis in self.axes])
        angles, shares = wide * (2 * math.pi / periods), 1 if weights is None else weights[:, None]
        mean = torch.atan2((angles.sin() * shares).sum(0), (angles.cos() * shares).sum(0))
        return self.fold(wide, (mean / (2 * math.pi) - 0.5) * periods).to(data.dtype)

    def images(
        self,
        query: Tensor,
        reach: Tensor,
        box: Tensor,
        widths: Tensor,
        limits: list[float],
        add_gaps: bool,
    ) -> Iterator[Images]:
        """The other images of (M, D) queries within ``reach`` (M,) bandwidths of the data's ``box``.

        A query whose reach is NaN has none. ``limits`` caps the reach along each axis. Gaps along
        different axes add up if ``add_gaps``.
        """
        owner = torch.arange(len(query), device=query.device)
        coords, signs = query, torch.ones_like(query, dtype=torch.int8)
        room, farthest = reach.square(), float(reach.nan_to_num(0.0).max())
        for d, axis in enumerate(self.axes):
            if axis.free:
                continue
            maps = query.new_tensor(axis.maps(min(farthest, limits[d]) * float(widths[d])))
            if len(owner) * max(len(maps), len(self.axes)) > _COORDINATES_AT_ONCE:
                if len(query) == 1:
                    raise too_many_images()
                for rows in torch.arange(len(query), device=query.device).chunk(2):
                    for part in self.images(
                        query[rows], reach[rows], box, widths, limits, add_gaps
                    ):
                        yield part._replace(owner=part.owner + rows[0])
                return
            moved = torch.addcmul(maps[1:, 1:], maps[1:, :1], coords[:, d].contiguous())
            gap = moved.detach() - moved.detach().clamp(*box[:, d].tolist())
            gap = gap.div_(widths[d]).square_()
            near = (gap <= room.clamp_max(limits[d] ** 2)).flatten().nonzero()[:, 0]
            which = near // len(owner)
            source = near - which * len(owner)
            new, new_signs, left, owners = (
                values.index_select(0, source) for values in (coords, signs, room, owner)
            )
            new[:, d], new_signs[:, d] = moved.take(near), maps[1:, 0].take(which)
            room = torch.cat([room, left - gap.take(near) if add_gaps else left])
            coords, signs = torch.cat([coords, new]), torch.cat([signs, new_signs])
            owner = torch.cat([owner, owners])
            if len(owner) > MAX_IMAGES and owner.bincount().max() > MAX_IMAGES:
                raise too_many_images()
        if len(owner) > len(query):
            yield Images(owner[len(query) :], coords[len(query) :], signs[len(query) :])


FREE, SPHERE = Space(), Space(spherical=True)


def reach_for_depth(kernel: Kernel, depth: Tensor) -> Tensor:
    """How many bandwidths out the kernel has fallen by ``depth`` nats."""
    if kernel.compact:
        return torch.full_like(depth, kernel.reach * (1 + 1e-6))
    return (2 * depth).sqrt() if kernel is GAUSSIAN else depth + 2


def _number(value: Any, name: str, default: float | None) -> Any:
    if value is None:
        return default
    value = value.item() if hasattr(value, "item") else value
    if not isinstance(value, numbers.Real) or math.isnan(value):
        raise ValueError(f"{name} must hold numbers or None, got {value!r}")
    return float(value)


def _per_axis(values: Any, dim: int, name: str) -> list[Any]:
    if not hasattr(values, "__len__") or len(values) != dim:
        raise ValueError(
            f"{name} must have one entry for each of the {dim} features, got {values!r}"
        )
    return list(values)


def read_space(bounds: Any, period: Any, dim: int) -> Space:
    """``bounds`` has (low, high) or None per axis; ``period`` a length or None, or one for all axes."""
    if bounds is None and period is None:
        return FREE
    if dim == 1 and hasattr(bounds, "__len__") and len(bounds) == 2:
        bounds = [bounds]
    pairs = [None] * dim if bounds is None else _per_axis(bounds, dim, "bounds")
    periods = [period] * dim if period is None or isinstance(period, numbers.Real) else period
    axes = []
    for pair, length in zip(pairs, _per_axis(periods, dim, "period"), strict=True):
        if pair is not None and (not hasattr(pair, "__len__") or len(pair) != 2):
            raise ValueError(
                f"bounds must hold a (low, high) pair or None for each axis, got {pair!r}"
            )
        low, high = (None, None) if pair is None else pair
        axis = Axis(
            _number(low, "bounds", -math.inf),
            _number(high, "bounds", math.inf),
            _number(length, "period", None),
        )
        if not axis.low < axis.high:
            raise ValueError(f"bounds must have low < high, got {pair!r}")
        if axis.period is not None and not (0 < axis.period < math.inf and axis[:2] == Axis()[:2]):
            raise ValueError(f"period must be positive, on an axis with no bounds; got {length!r}")
        axes.append(axis)
    return Space(tuple(axes)).select(range(dim))
