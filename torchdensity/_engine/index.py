"""A point set prepared once for neighbour searches, and the choice of loop for each call."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.dispatch import (
    Backend,
    choose_backend,
    forced_backend,
    named_backend,
    report,
)
from torchdensity._engine.metric import (
    EUCLIDEAN,
    Metric,
    check_directions,
    same_direction,
    unit_vectors,
)
from torchdensity._engine.problem import Cloud, Search
from torchdensity._engine.radius_edge import edge_margin, settle_edge
from torchdensity._engine.screening import suits_screen
from torchdensity._engine.search import (
    Found,
    Neighborhoods,
    RadiusSearch,
    group_pairs,
    merge_nearest,
)
from torchdensity._runtime.tensors import all_finite

if TYPE_CHECKING:
    from torchdensity._engine.numba.nearest_plan import Plan

# Back ends copy the points they search, so a large set of long vectors is searched in slices.
_SLICE_BYTES = 2**25
_SLICED_DIMENSIONS = 13
_SUMMED_ELEMENTS = 2**22
_SCREENED_LIST = 128


def _unit_scale(data: Tensor) -> Tensor:
    """A power of two (B, D) that keeps squared distances clear of overflow and underflow."""
    batch, count, dim = data.shape
    step = max(1, count // 32)
    if data.is_cpu and batch == 1:
        points = data.numpy()
        sizes = sorted(np.abs(points[0, ::step]).max(1).tolist())
        power = min(max(math.frexp(sizes[len(sizes) // 2])[1], -100), 100)
        return torch.from_numpy(np.full((1, dim), 2.0**-power, points.dtype))
    ranked = data[:, ::step].abs().amax(2).sort().values
    powers = ranked[:, ranked.shape[1] // 2, None].log2().round().nan_to_num(neginf=0.0)
    return powers.clamp(-100, 100).neg().exp2().expand(-1, dim).contiguous()


def _usable(data: Tensor, metric: Metric) -> tuple[Tensor, Tensor | None]:
    """With ones in place of the rows that cannot be measured, and the sets (B, 1, 1) that had any.

    An overflow upstream must reach a loss as NaN. A row with no direction is an error, except on an
    accelerator, where looking would stall the host.
    """
    if data.is_cpu:
        if metric.cosine:
            check_directions(data, "data")
        # A sum reads a large set on all threads, and is finite only if every value is.
        if (data.numel() > _SUMMED_ELEMENTS and data.sum().isfinite()) or all_finite(data):
            return data, None
    largest = data.abs().amax(2, keepdim=True)
    usable = (largest < math.inf) & (largest > 0) if metric.cosine else largest < math.inf
    return data.where(usable, 1.0), ~usable.all(1, keepdim=True)


class Index:
    """Points (B, N, D), with whatever the loops have sorted, packed or quantised of them so far.

    Args:
        ids: (B, N), which a query's ``exclude`` is compared with; by default, the row numbers.
        checked: the points are known to be finite and, for cosines, to have no zero row. Otherwise a
            set that is not finite gives NaN distances.
        rounded_to: the type that the points were given in, if it is narrower than they now are.
    """

    def __init__(
        self,
        data: Tensor,
        metric: Metric = EUCLIDEAN,
        ids: Tensor | None = None,
        checked: bool = False,
        rounded_to: torch.dtype | None = None,
    ) -> None:
        data, self._spoiled = (data.detach(), None) if checked else _usable(data.detach(), metric)
        self.data = data
        self.metric, self.ids = metric, ids
        self.batch, self.count, self.dim = data.shape
        self.scale = data.new_ones(self.batch, self.dim) if metric.cosine else _unit_scale(data)
        self.coincident = same_direction(rounded_to or data.dtype) if metric.cosine else 0.0
        self._work = self.count * (8 + self.dim / 4)
        self._clouds: dict[bool, Cloud] = {}
        self._divisors: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._plan: Plan | None = None

    def nearest(self, query: Tensor, k: int, exclude: Tensor | None = None) -> Found:
        """For queries (B, M, D), or (M, D) if B is 1. One that is not finite gets NaN or inf."""
        count = query.numel() // self.dim
        if count == 0:
            shape = (*query.shape[:-1], k)
            return Found(query.new_empty(shape), query.new_empty(shape, dtype=torch.long))
        assert query.dtype == self.data.dtype and query.shape[-1] == self.dim
        found = self._nearest(query, count, k, exclude)
        if self._spoiled is not None:
            found.distances.masked_fill_(
                self._spoiled if query.ndim == 3 else self._spoiled[0], math.nan
            )
        return found

    def _nearest(self, query: Tensor, count: int, k: int, exclude: Tensor | None) -> Found:
        backend, plan = self._planned(count)
        if plan is not None and (found := plan.run(self, query, k, exclude)) is not None:
            return found
        report(backend.name, "pairs", count, self.count)
        given, queries = self._queries(query, exclude)
        best = None
        for start, points in self._slices(k, exclude is not None):
            search = Search(queries, points, self.scale, k)
            # Only the Euclidean norm has a loop on every back end.
            norm = () if self.metric.order == 2 else (self.metric.order,)
            r2, rows = backend.loops.nearest(search, *norm)
            points.note_queries(given.shape[1])
            best = (r2, rows) if best is None else merge_nearest([best, (r2, rows + start)], k)
        assert best is not None
        distances, rows = self._unscaled(best[0], self.scale[:, :1, None]), best[1]
        if queries.coords is not given:
            distances.masked_fill_(given.isinf().any(2, keepdim=True), math.inf)
            distances.masked_fill_(given.isnan().any(2, keepdim=True), math.nan)
        return Found(distances, rows) if query.ndim == 3 else Found(distances[0], rows[0])

    def lone_nearest(self, query: np.ndarray | Tensor, k: int) -> tuple[Any, Any] | None:
        """``nearest`` for (1, D) values of the points' type, once they are prepared; else None.

        An array is answered with arrays, since making a tensor takes as long as the search.
        """
        if self._plan is None or forced_backend() is not None:
            return None
        if torch.are_deterministic_algorithms_enabled():
            return None
        if isinstance(query, np.ndarray):
            return self._plan.lone(query, k)
        plain = query.dtype == self.data.dtype and query.layout == torch.strided
        found = self._plan.lone(query.numpy(force=query.requires_grad), k) if plain else None
        return found and (torch.from_numpy(found[0]), torch.from_numpy(found[1]))

    def within(self, query: Tensor, radius: Tensor, exclude: Tensor | None = None) -> Neighborhoods:
        """The points no further than ``radius`` (B, M) from queries (B, M, D), in no set order."""
        if self._spoiled is not None and self._spoiled.any():
            raise ValueError(
                "data has a row that is not finite, or has no direction; drop such rows"
            )
        if radius.numel() == 0:
            none = radius.new_zeros(radius.shape, dtype=torch.long)
            return Neighborhoods(query.new_empty(0), none.flatten(), none)
        query, limit = query.detach(), radius * (1 + edge_margin(query.dtype)) + self.coincident
        limit = limit.masked_fill((radius < 0) | ~query.isfinite().all(2), -1.0)
        found = self._screened_within(query, limit, exclude) or self._within(query, limit, exclude)
        return settle_edge(found, query, self.data, radius, self.metric)

    def _reach(self, limit: Tensor) -> Tensor:
        """Distances (B, M) as the loops measure them; a negative one stays negative."""
        reach = 2 * limit if self.metric.cosine else (limit * self.scale[:, :1]).square()
        return reach.clamp_max(torch.finfo(limit.dtype).max).masked_fill_(limit < 0, -1.0)

    def _within(self, query: Tensor, limit: Tensor, exclude: Tensor | None) -> Neighborhoods:
        backend = self._backend("within", limit.numel())
        report(backend.name, "pairs", limit.numel(), self.count)
        given, queries = self._queries(query, exclude)
        reach, order = (
            self._reach(limit).masked_fill_(given.isnan().any(2), -1.0),
            self.metric.order,
        )
        parts = [
            (start, backend.loops.within(RadiusSearch(queries, points, self.scale, reach), order))
            for start, points in self._slices(1, exclude is not None)
        ]
        found: Neighborhoods = parts[0][1]
        if len(parts) > 1:
            pairs = [(part.distances, part.rows + start, part.owners()) for start, part in parts]
            found = group_pairs(pairs, limit.shape)
        else:
            self.whole().note_queries(given.shape[1])
        unit = self.scale[:, 0]
        unit = unit if self.batch == 1 else unit.repeat_interleave(found.counts.sum(1))
        return found._replace(distances=self._unscaled(found.distances, unit))

    def _screened_within(
        self, query: Tensor, limit: Tensor, exclude: Tensor | None
    ) -> Neighborhoods | None:
        """The screen lists a fixed number of neighbours; queries that have more are searched again."""
        if not suits_screen(self.data) or (plan := self._planned(limit.numel())[1]) is None:
            return None
        if (listed := plan.run(self, query, _SCREENED_LIST, exclude, self._reach(limit))) is None:
            return None
        distances, rows = listed.distances[0], listed.rows[0]
        inside = distances <= limit.mT
        crowded = inside[:, -1].nonzero()[:, 0]
        owners, places = inside.index_fill_(0, crowded, False).nonzero(as_tuple=True)
        pairs = [(distances[owners, places], rows[owners, places], owners)]
        if len(crowded):
            left_out = None if exclude is None else exclude.reshape(1, -1)[:, crowded]
            rest = self._within(query[:, crowded], limit[:, crowded], left_out)
            pairs.append((rest.distances, rest.rows, crowded[rest.owners()]))
        return group_pairs(pairs, limit.shape)

    def _planned(self, queries: int) -> tuple[Backend, "Plan | None"]:
        backend = self._backend("nearest", queries)
        if backend.name != "numba" or self.batch > 1:
            return backend, None
        self._plan = self._plan or backend.loops.Plan(self)
        return backend, self._plan

    def _backend(self, reduction: str, queries: int) -> Backend:
        backend = choose_backend(reduction, self.data, queries * self._work)
        if backend.name == "triton" and self.metric.order != 2:
            return named_backend("torch", reduction)
        return backend

    def _unscaled(self, r2: Tensor, unit: Tensor) -> Tensor:
        if not self.metric.cosine:
            return r2.sqrt_().div_(unit)
        return r2.masked_fill_(r2 < 2 * self.coincident, 0).mul_(0.5)

    def _queries(self, query: Tensor, exclude: Tensor | None) -> tuple[Tensor, Cloud]:
        """In the space that the loops search: as they are, and with every coordinate finite."""
        given = query.detach() if query.ndim == 3 else query.detach()[None]
        given = unit_vectors(given) if self.metric.cosine else given
        finite = given if given.is_cpu and all_finite(given) else given.nan_to_num(0.0, 0.0, 0.0)
        return given, Cloud(
            finite, ids=None if exclude is None else exclude.reshape(given.shape[:2])
        )

    def whole(self, with_ids: bool = False) -> Cloud:
        """All the points in the space that the loops search; their sorted copies are kept on it."""
        if False not in self._clouds:
            self._clouds[False] = Cloud(
                unit_vectors(self.data) if self.metric.cosine else self.data
            )
        if with_ids not in self._clouds:
            plain = self._clouds[False]
            self._clouds[True] = Cloud(
                plain.coords, ids=self._ids(0, self.count), geometry=plain.geometry
            )
        return self._clouds[with_ids]

    def _ids(self, start: int, stop: int) -> Tensor:
        if self.ids is not None:
            return self.ids[:, start:stop]
        return torch.arange(start, stop, device=self.data.device).expand(self.batch, -1)

    def _slices(self, k: int, with_ids: bool) -> Iterator[tuple[int, Cloud]]:
        limit = _SLICE_BYTES * (1 if self.data.is_cpu else 16)
        size = self.data.numel() * self.data.element_size()
        parts = min(math.ceil(size / limit), self.count // (4 * k))
        if self.dim < _SLICED_DIMENSIONS or parts <= 1:
            yield 0, self.whole(with_ids)
            return
        for i in range(parts):
            start, stop = self.count * i // parts, self.count * (i + 1) // parts
            coords = (
                self._directions(start, stop) if self.metric.cosine else self.data[:, start:stop]
            )
            yield start, Cloud(coords, ids=self._ids(start, stop) if with_ids else None)

    def _directions(self, start: int, stop: int) -> Tensor:
        """``unit_vectors`` to the last bit, remembering its two divisors instead of a second copy."""
        points = self.data[:, start:stop]
        if (start, stop) not in self._divisors:
            largest = points.abs().amax(-1, keepdim=True)
            self._divisors[start, stop] = largest, (points / largest).norm(dim=-1, keepdim=True)
        largest, length = self._divisors[start, stop]
        return (points / largest).div_(length)
