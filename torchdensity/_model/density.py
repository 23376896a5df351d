"""One fitted density in the data's own coordinates: a mixture, seen through a warp and within walls."""

import math
from typing import Self

import torch
from torch import Tensor

from torchdensity._engine.dispatch import compiled_backend
from torchdensity._engine.problem import TOLERANCE, safe_range
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.making import make_mixture
from torchdensity._model.mixture import Mixture
from torchdensity._model.opaque_folding import OpaqueFoldedMixture
from torchdensity._model.parts import Parts
from torchdensity._model.space import Axis, Space
from torchdensity._model.walls import draw_inside, mass_inside
from torchdensity._model.warp import Warp
from torchdensity._runtime.tensors import cast, in_any_column, widest_float
from torchdensity._runtime.upstream import in_forward_mode, is_transformed


def warped_walls(space: Space, warp: Warp | None, like: Tensor) -> Tensor:
    """(2, D): the low and high end of each axis of points ``like`` these, in the widest type."""
    ends = [axis[:2] for axis in space.each_axis(like.shape[-1])]
    walls = like.new_tensor(ends, dtype=widest_float(like.device)).T
    return walls if warp is None else torch.where(walls.isinf(), walls, warp.forward(walls))


def warped_space(space: Space, warp: Warp | None, like: Tensor) -> Space:
    if warp is None or not space.bounded:
        return space
    ends = zip(space.axes, *warped_walls(space, warp, like).tolist(), strict=True)
    return Space(tuple(Axis(low, high, axis.period) for axis, low, high in ends))


def bandwidth_of(parts: Parts) -> Bandwidth:
    return Bandwidth.of(parts.bandwidth, parts.scales)._replace(local=parts.local)


def with_masses(parts: Parts, space: Space) -> Parts:
    """With ``inside`` worked out, if its walls cut."""
    if not parts.cut:
        return parts
    walls = warped_walls(space, parts.warp, parts.centres)
    return parts._replace(
        inside=mass_inside(parts.centres, bandwidth_of(parts), parts.weights, walls)
    )


def _rounding_shows(parts: Parts, bandwidth: Bandwidth, limit: float) -> bool:
    """Whether warped queries may lie more than ``limit`` bandwidths from the origin."""
    assert parts.warp is not None
    if is_transformed() or bandwidth.local is not None:
        return True
    sharpness = bandwidth.metric[0].norm(dim=0) if bandwidth.is_matrix else 1 / bandwidth.factor[0]
    reach = (parts.centres * (parts.warp.bent * sharpness)).norm(dim=1)
    return not float((reach if parts.scales is None else reach / parts.scales).max()) < limit


def _is_plain_on_gpu(values: Tensor) -> bool:
    """With no derivative or transform to follow them."""
    return values.is_cuda and not (values.requires_grad or is_transformed() or in_forward_mode())


class Density:
    """``rows`` is the number of data rows, which ``exclude`` counts in. Queries have type ``dtype``.

    A bandwidth that is not ``fixed`` will be replaced through ``with_bandwidth``.
    """

    def __init__(
        self,
        parts: Parts,
        space: Space,
        kernel: str,
        rows: int,
        dtype: torch.dtype,
        rtol: float | None = None,
        reused: bool = False,
        fixed: bool = True,
    ) -> None:
        self.parts, self.space, self.rows, self.dtype = parts, space, rows, dtype
        wide, bandwidth = widest_float(parts.centres.device), bandwidth_of(parts)
        self.warp = warp = parts.warp and parts.warp.to(dtype=wide)
        if warp is not None and dtype != wide:
            tolerance = rtol or TOLERANCE[dtype]
            # Looking stalls a device, which only a density that is kept can repay.
            may_look = fixed and (reused or parts.centres.is_cpu)
            if not may_look or _rounding_shows(parts, bandwidth, safe_range(tolerance, dtype)):
                dtype, rtol = wide, tolerance
        weights, scales = (
            None if v is None else cast(v, torch.promote_types(dtype, v.dtype))[None]
            for v in (parts.weights, parts.scales)
        )
        self.walls = warped_walls(space, warp, parts.centres) if space.bounded else None
        self._ends = (
            space.ends(parts.centres.new_empty(0, dtype=self.dtype)) if space.bounded else None
        )
        if parts.cut:
            inner = Space(tuple(Axis(period=a.period) for a in space.axes)).select(
                range(len(space.axes))
            )
        else:
            inner = (
                space if torch.compiler.is_compiling() else warped_space(space, warp, parts.centres)
            )
        centres, bandwidth = cast(parts.centres, dtype)[None], bandwidth._replace(scales=scales)
        mixture = make_mixture(centres, bandwidth, kernel, weights, inner, rtol, True, reused)
        if isinstance(mixture, OpaqueFoldedMixture) and not parts.cut:
            mixture.walls = self.walls
        self.mixture = mixture.owned_by(parts.owners, rows) if parts.owners is not None else mixture
        self._is_plain = warp is None and not parts.cut
        if parts.cut:
            self._cut(parts.inside)

    def _cut(self, inside: Tensor | None) -> None:
        assert self.walls is not None
        mixture = self.mixture
        if inside is None:
            inside = mass_inside(
                mixture.centres[0], mixture.bandwidth, self.parts.weights, self.walls
            )
        self.mixture = mixture.cut_to(inside[None])

    def _without_mixture(self) -> Self:
        other = object.__new__(type(self))
        for name in ("parts", "space", "rows", "dtype", "warp", "walls", "_ends", "_is_plain"):
            setattr(other, name, getattr(self, name))
        return other

    def with_bandwidth(self, bandwidth: Bandwidth) -> Self:
        """Sharing what was sorted and packed. The kernels keep their scales."""
        other = self._without_mixture()
        other.mixture = self.mixture.with_bandwidth(
            bandwidth._replace(scales=self.mixture.bandwidth.scales)
        )
        if self.parts.cut:
            other._cut(None)
        return other

    def grouped(self, groups: Tensor) -> Self:
        """So that ``exclude`` names one of the ``groups`` (rows,), numbered from 0, and all its rows."""
        other, owners = self._without_mixture(), self.parts.owners
        other.mixture = self.mixture.owned_by(
            groups if owners is None else groups[owners], self.rows
        )
        return other

    def warped(self, points: Tensor) -> Tensor:
        """(..., D) points, which may be infinite, in the mixture's coordinates and the widest type."""
        points = cast(points, self.mixture.wide)
        if self.warp is None:
            return points
        infinite = points.isinf()
        return torch.where(infinite, points, self.warp.forward(points.masked_fill(infinite, 0.0)))

    def log_prob(self, query: Tensor, exclude: Tensor | None = None) -> Tensor:
        """(1, M) at (1, M, D), each without the kernels of the row that ``exclude`` (1, M) names."""
        mixture = self.mixture
        if self._is_plain:
            return mixture.log_prob(query, exclude)
        points, jacobian = query, None
        if self.warp is not None:
            points, jacobian = self._entered(query, self.warp)
        value = mixture.log_prob(cast(points, mixture.centres.dtype), exclude)
        if jacobian is not None:
            # Given somewhere to go, the wider sum is rounded in the same launch.
            plain = _is_plain_on_gpu(value) and not jacobian.requires_grad
            out = query.new_empty(value.shape) if plain else None
            value = torch.add(value, jacobian, out=out)
        value = cast(value, query.dtype)
        if self._ends is None:
            return value
        return value.masked_fill(
            in_any_column((query < self._ends[0]) | (query > self._ends[1])), -math.inf
        )

    def _entered(self, query: Tensor, warp: Warp) -> tuple[Tensor, Tensor]:
        mirrors = None if self.parts.cut else self.walls
        if _is_plain_on_gpu(query) and (backend := compiled_backend("rows", query, 0)):
            fused = backend.loops.warped(query, warp, mirrors, self.mixture.centres.dtype)
            if fused is not None:
                return fused
        wide = cast(query, self.mixture.wide)
        if query.requires_grad:
            # A row that is not finite keeps its NaN or -inf, but takes no part in the gradient.
            unusable = ~query.isfinite()
            points, jacobian = warp.enter(wide.masked_fill(unusable, 0.0))
            points = torch.where(unusable, wide.detach(), points)
        else:
            points, jacobian = warp.enter(wide)
        if mirrors is not None:
            # A row on a mirror stays there, however the warp rounds.
            rounding = (points.clamp(mirrors[0], mirrors[1]) - points).detach()
            points = points + rounding.nan_to_num(0.0, 0.0, 0.0)
        return points, jacobian

    def without_a_share(self, query: Tensor, exclude: Tensor, shares: Tensor) -> Tensor:
        """As ``log_prob``, with only ``shares`` (M,) of each excluded row's weight left out."""
        if self.rows == 1:
            return self.log_prob(query)
        shares, mixture = shares.to(self.mixture.wide), self.mixture
        without = shares.log() + mixture.log_total(exclude)
        whole = (-shares).log1p() + mixture.log_total()
        # A row that holds all the weight leaves nothing behind.
        others = torch.where(without > -math.inf, self.log_prob(query, exclude) + without, without)
        value = others.logaddexp(self.log_prob(query) + whole) - without.logaddexp(whole)
        return cast(value, query.dtype)

    def unwarped(self, points: Tensor) -> Tensor:
        """The inverse of ``warped``, within the bounds."""
        if self.warp is None:
            return points
        points = self.warp.inverse(cast(points, self.mixture.wide))
        return (
            points if self.walls is None else points.clamp(*warped_walls(self.space, None, points))
        )

    def draw(self, count: int, generator: torch.Generator | None) -> Tensor:
        """(count, D) samples, differentiable in the bandwidth unless walls cut the kernels."""
        mixture: Mixture = self.mixture
        if not self.parts.cut:
            return cast(self.unwarped(mixture.draw(count, generator)), self.dtype)
        assert self.walls is not None
        if torch.is_grad_enabled() and mixture.bandwidth.factor.requires_grad:
            raise ValueError(
                "rsample has no gradient where bounds cut a matrix bandwidth; use sample"
            )
        return cast(self.unwarped(draw_inside(mixture, self.walls, count, generator)), self.dtype)
