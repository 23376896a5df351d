"""Squared distances, and moments of the displacements, within one tile, in plain torch."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torchdensity._engine.problem import Cloud, Trust
from torchdensity._runtime.tensors import widest_float

Measure = Callable[[Cloud, Cloud, Tensor], Tensor]

_PRODUCT_DIMENSIONS = 4
_CPU_TILE, _ACCELERATOR_TILE = 2**18, 2**25


def tile_size(like: Tensor) -> int:
    return _CPU_TILE if like.device.type == "cpu" else _ACCELERATOR_TILE


def tile_limits(queries: Tensor, points: int, copies: bool = True) -> tuple[int, int, int]:
    """Batch elements, queries and points in a tile that stays in cache, with any ``copies`` of them."""
    size, (_, count, dim) = tile_size(queries), queries.shape
    most_rows = max(8 * size // dim, 1) if copies else size
    columns = min(points, size // min(count, 256), most_rows)
    rows = min(count, size // columns, most_rows)
    return max(1, min(size // (rows * columns), most_rows // (rows + columns))), rows, columns


def product_roundoff(dim: int, dtype: torch.dtype) -> float:
    """The error of a squared distance from a product, as a share of the squared norms."""
    return (12 + dim**0.5) * torch.finfo(dtype).eps / 2


def moments_by_product(weight: Tensor, q: Tensor, x: Tensor, second: bool) -> list[Tensor]:
    total, pulled = weight.sum(2, keepdim=True), weight @ x
    first = pulled.addcmul(q, total, value=-1)
    return [first, weight @ x.square() - q * (pulled + first)] if second else [first]


class TilePairs:
    """``r2`` (B, M, N) is accurate for every pair, however far the tile is from the origin."""

    def __init__(
        self,
        queries: Cloud,
        points: Cloud,
        scale: Tensor,
        max_norm: bool,
        trust_for: Callable[[float], Trust | None],
        measure: Measure | None = None,
    ) -> None:
        """``measure`` is another back end's loop for exact distances."""
        self._queries, self._points, self._scale = queries, points, scale
        self._centred: tuple[Tensor, Tensor] | None = None
        if measure is not None:
            self.r2 = measure(queries, points, scale)
            return
        batch, count, dim = queries.coords.shape
        # The wide type also keeps the product out of reach of TF32, bfloat16 and autocast.
        wide = widest_float(scale.device)
        trust = trust_for(product_roundoff(dim, wide))
        # On an accelerator, differences that fit in one tile take fewer launches, and no check.
        worth = scale.is_cpu or batch * count * points.coords.shape[1] * dim > tile_size(scale)
        if trust is not None and dim >= _PRODUCT_DIMENSIONS and count >= 8 and worth:
            self.r2 = self._by_product(trust, wide)
        else:
            self.r2 = self._by_differences(max_norm)

    def _displacements(self) -> Iterator[Tensor]:
        """Scaled x - q, as (B, axes, M, N), for as many axes at a time as fit in a tile."""
        queries, points = self._queries, self._points
        batch, count, dim = queries.coords.shape
        step = max(1, tile_size(self._scale) // (batch * count * points.coords.shape[1]))

        def subtract(x: Tensor, q: Tensor, axes: slice) -> Tensor:
            x = x.mT[:, axes, None]
            return (x.contiguous() if count > 1 or dim < 16 else x) - q.mT[:, axes, :, None]

        for start in range(0, dim, step):
            axes = slice(start, start + step)
            u = subtract(points.coords, queries.coords, axes)
            if points.residual is not None and queries.residual is not None:
                u += subtract(points.residual, queries.residual, axes)
            yield u.mul_(self._scale[:, axes, None, None])

    def _by_differences(self, max_norm: bool) -> Tensor:
        total = None
        for u in self._displacements():
            u = u.square_()
            part = u[:, 0] if u.shape[1] == 1 else u.amax(1) if max_norm else u.sum(1)
            if total is None:
                total = part
            else:
                total = torch.maximum(total, part, out=total) if max_norm else total.add_(part)
        assert total is not None
        return total

    def _by_product(self, trust: Trust, wide: torch.dtype) -> Tensor:
        centre = self._queries.coords.mean(1, keepdim=True, dtype=wide)

        def centred(cloud: Cloud) -> Tensor:
            u = cloud.coords - centre
            return (u if cloud.residual is None else u.add_(cloud.residual)).mul_(
                self._scale[:, None]
            )

        q, x = self._centred = centred(self._queries), centred(self._points)
        q2, x2 = q.square().sum(2, keepdim=True), x.square().sum(2)[:, None]
        r2 = (q2 + x2).baddbmm_(q, x.mT, alpha=-2).to(self._scale.dtype)
        own_limit = q2 * trust.share - trust.slack
        self._doubtful: tuple[Tensor, ...] = ()
        # Written so that NaN, from overflow, counts as doubtful.
        worst = (own_limit + x2.amax(2, keepdim=True) * trust.share).clamp_min_(trust.floor)
        if not (r2.amin(2, keepdim=True) > worst).all():
            limit = (own_limit + x2 * trust.share).clamp_min_(trust.floor)
            self._doubtful = (r2 > limit).logical_not_().nonzero(as_tuple=True)
            for pairs, u in self._doubtful_displacements():
                r2[pairs] = u.square_().sum(1)
        return r2.clamp_min_(0)

    def _doubtful_displacements(self) -> Iterator[tuple[tuple[Tensor, ...], Tensor]]:
        queries, points = self._queries, self._points
        step = max(1, tile_size(self._scale) // self._scale.shape[1])
        for b, i, j in zip(*(index.split(step) for index in self._doubtful), strict=True):
            u = points.coords[b, j] - queries.coords[b, i]
            if points.residual is not None and queries.residual is not None:
                u += points.residual[b, j] - queries.residual[b, i]
            yield (b, i, j), u.mul_(self._scale[b])

    def moments(self, weight: Tensor, second: bool) -> list[Tensor]:
        """Sums over the points of weight * u and, if asked, weight * u^2; each (B, M, D)."""
        if self._centred is None:
            sums = []
            for u in self._displacements():
                pull = weight[:, None] * u
                sums.append([pull.sum(3), pull.mul_(u).sum(3)] if second else [pull.sum(3)])
            return [torch.cat(parts, 1).mT for parts in zip(*sums, strict=True)]

        q, x = self._centred
        trusted = weight.to(q.dtype, copy=True)
        if self._doubtful:
            trusted[self._doubtful] = 0
        out = [moment.to(weight.dtype) for moment in moments_by_product(trusted, q, x, second)]
        for (b, i, j), u in self._doubtful_displacements():
            pull = weight[b, i, j][:, None]
            for moment in out:
                pull = pull * u
                moment.index_put_((b, i), pull, accumulate=True)
        return out
