"""A kernel density for each class, all scored in a time that does not grow with their number."""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchdensity._engine.mean import kernel_means
from torchdensity._engine.mean_job import Terms
from torchdensity._engine.mean_passes import Kept, sums_under_own_widths
from torchdensity._kernels.lookup import log_kernel_mass, named_kernel
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.categories import CategoryKernel, Rows
from torchdensity._model.mixture import Mixture
from torchdensity._model.smoothing import OwnAxes, relative_log_weights
from torchdensity._runtime.tensors import cast

# A few classes this large, in so few dimensions, are quicker one by one: each may take a lattice.
_LARGE_CLASS, _LATTICE_DIMENSIONS = 4096, 3
# Classes with their own bandwidths are padded into a batch, with others of up to this many times
# their size. Each needs a copy of the queries.
_PADDING, _COPIES_AT_ONCE = 1.3, 2**23
# Below this many rows a class, those copies would cost more than the pairs.
_SMALL_CLASS = 500

_Made = TypeVar("_Made")


def class_sums(values: Tensor, labels: Tensor, classes: int) -> Tensor:
    return values.new_zeros(classes, *values.shape[1:]).index_add(0, labels, values)


class _Pass:
    """Log sums over ``members`` (B, n) of the rows: by class with ``labels``, else by batch element."""

    def __init__(
        self,
        owner: "ClassDensities",
        members: Tensor,
        bandwidth: Bandwidth,
        log_weights: Tensor | None,
        labels: Tensor | None = None,
    ) -> None:
        rows, self.kernel, self.members = owner.rows, owner.kernel, members
        self.axes = OwnAxes(rows.numbers[members], bandwidth)
        data, self.classes = self.axes.data, 1 if labels is None else owner.classes
        log_weights = None if log_weights is None else cast(log_weights, data.dtype)
        self.terms = Terms(data, data, self.axes.widths, log_weights=log_weights, labels=labels)
        if owner.categories is not None:
            penalties = cast(owner.categories.penalties, data.dtype).expand(len(data), -1)
            codes = owner.categories.codes[members]
            self.terms = self.terms._replace(penalties=penalties, data_codes=codes)
        self.kept: Kept | None = {} if owner.reused else None

    def terms_for(self, query: Rows, exclude: Tensor | None) -> Terms:
        batch = len(self.members)
        terms = self.terms._replace(query=self.axes(query.numbers.expand(batch, -1, -1)))
        if query.codes is not None:
            terms = terms._replace(query_codes=query.codes.expand(batch, -1, -1))
        if exclude is not None:
            terms = terms._replace(query_ids=exclude.expand(batch, -1), data_ids=self.members)
        return terms

    def __call__(self, query: Rows, exclude: Tensor | None) -> Tensor:
        batch, parts = len(self.members), []
        step = max(64, _COPIES_AT_ONCE // (batch * query.numbers.shape[1])) if batch > 1 else 2**31
        for start in range(0, max(len(query.numbers), 1), step):
            rows = slice(start, start + step)
            terms = self.terms_for(query.take(rows), None if exclude is None else exclude[rows])
            sums = kernel_means(terms, self.kernel, self.classes, self.kept)[0]
            parts.append(sums[0] if batch == 1 else sums[..., 0].T)
        return cast(parts[0] if len(parts) == 1 else torch.cat(parts), query.numbers.dtype)


class ClassDensities:
    """``bandwidth`` is a batch of one, which the classes share, or has an element for each."""

    def __init__(
        self,
        rows: Rows,
        labels: Tensor,
        classes: int,
        bandwidth: Bandwidth,
        kernel: str = "gaussian",
        weights: Tensor | None = None,
        categories: CategoryKernel | None = None,
        reused: bool = False,
    ) -> None:
        self.rows, self.labels, self.classes, self.kernel = rows, labels, classes, kernel
        self.bandwidth, self.categories, self.reused = bandwidth, categories, reused
        (count, dim), wide = rows.numbers.shape, bandwidth.factor
        # Relative to each class's heaviest, so that a light class keeps its digits.
        self.weights = wide.new_ones(count) if weights is None else cast(weights, wide.dtype)
        heaviest = wide.new_zeros(classes).scatter_reduce(0, labels, self.weights, "amax")
        self.units = heaviest.masked_fill(heaviest == 0, 1.0)
        self.weights, self.weighted = self.weights / self.units[labels], weights is not None
        self.totals = class_sums(self.weights, labels, classes)
        self.log_volumes = bandwidth.log_determinant(dim)[:, 0] + log_kernel_mass(kernel, dim)
        self.apart = (
            categories is None and dim <= _LATTICE_DIMENSIONS and count >= classes * _LARGE_CLASS
        )
        self._made: dict[str, Any] = {}

    def _bandwidth_of(self, classes: slice | Tensor) -> Bandwidth:
        factor = self.bandwidth.factor
        return self.bandwidth._replace(factor=factor if len(factor) == 1 else factor[classes])

    def _batches(self) -> Iterator[tuple[Tensor, _Pass]]:
        order, sizes = (
            self.labels.argsort(stable=True),
            self.labels.bincount(minlength=self.classes),
        )
        starts = sizes.cumsum(0) - sizes
        ranks = (sizes.clamp_min(32).log() / math.log(_PADDING)).long()
        for rank in ranks.unique():
            classes = (ranks == rank).nonzero()[:, 0]
            own = sizes[classes, None]
            places = torch.arange(max(int(own.max()), 1), device=order.device)
            members = order[
                (starts[classes, None] + places.minimum(own - 1)).clamp(0, len(order) - 1)
            ]
            log_weights = self.weights[members].log().masked_fill(places >= own, -math.inf)
            yield classes, _Pass(self, members, self._bandwidth_of(classes), log_weights)

    def _one_pass(self, bandwidth: Bandwidth) -> _Pass:
        members = torch.arange(len(self.labels), device=self.labels.device)[None]
        logs = (
            relative_log_weights(self.weights, self.weights.dtype)[None] if self.weighted else None
        )
        return _Pass(self, members, bandwidth, logs, self.labels[None])

    def _all_passes(self) -> tuple[list[_Pass], Tensor | None]:
        """With the order that puts their columns right."""
        if len(self.bandwidth.factor) == 1:
            return [self._one_pass(self.bandwidth)], None
        classes, passes = zip(*self._batches(), strict=True)
        return list(passes), torch.cat(classes).argsort()

    def _once(self, key: str, make: Callable[[], _Made]) -> _Made:
        if not self.reused:
            return make()
        if key not in self._made:
            # What is made in inference mode could not serve a later call that needs gradients.
            with torch.inference_mode(False):
                self._made[key] = make()
        made: _Made = self._made[key]
        return made

    def _under_own_widths(self, query: Rows, exclude: Tensor | None) -> Tensor | None:
        """Many small classes, with no gradient wanted, need no copies of the queries."""
        widths, numbers = self.bandwidth.factor, query.numbers
        if not (self.reused and numbers.is_cpu and len(numbers) and widths.ndim == 2):
            return None
        if (numbers.requires_grad and torch.is_grad_enabled()) or named_kernel(
            self.kernel
        ).max_norm:
            return None
        widest = self.bandwidth._replace(factor=widths.amax(0, keepdim=True))
        run = self._once("own widths", lambda: self._one_pass(widest))
        terms, widths = run.terms_for(query, exclude), widths.expand(-1, numbers.shape[1])
        sums = sums_under_own_widths(terms, widths, self.kernel, run.kept)
        return None if sums is None else sums[0]

    def _mixture(self, label: int) -> Mixture | None:
        members = ((self.labels == label) & (self.weights > 0)).nonzero()[:, 0]
        if not len(members):
            return None
        weights = self.weights[None, members] if self.weighted else None
        bandwidth = self._bandwidth_of(slice(label, label + 1))
        centres = self.rows.numbers[None, members]
        return Mixture(centres, bandwidth, self.kernel, weights, checked=True, reused=self.reused)

    def log_sums(self, query: Rows, exclude: Tensor | None = None) -> Tensor:
        """(M, classes): each class's kernels, of peak 1, under ``self.weights``."""
        if self.apart and exclude is None:
            mixtures = self._once(
                "mixtures", lambda: [self._mixture(c) for c in range(self.classes)]
            )
            nothing, points = torch.full_like(query.numbers[:, 0], -math.inf), query.numbers[None]
            each = [nothing if m is None else m.log_sum(points)[0].to(nothing) for m in mixtures]
            return torch.stack(each, 1)
        small = len(self.labels) < len(self.bandwidth.factor) * _SMALL_CLASS
        if (
            small
            and len(self.bandwidth.factor) > 1
            and (sums := self._under_own_widths(query, exclude)) is not None
        ):
            return sums
        passes, order = self._once("passes", self._all_passes)
        parts = [run(query, exclude) for run in passes]
        return parts[0] if order is None else torch.cat(parts, 1)[:, order]

    def _log_totals(self, exclude: Tensor | None) -> Tensor:
        """(classes,) or (M, classes); 0 for an empty class, whose sum is -inf already."""
        totals = self.totals
        if exclude is not None:
            lost = totals.new_zeros(len(exclude), self.classes)
            totals = totals - lost.scatter(
                1, self.labels[exclude, None], self.weights[exclude, None]
            )
        return totals.masked_fill(totals <= 0, 1.0).log()

    def log_prob(self, query: Rows, exclude: Tensor | None = None) -> Tensor:
        """(M, classes) log densities."""
        shift = -self._log_totals(exclude) - self.log_volumes
        if self.categories is not None and query.codes is not None:
            shift = shift + self.categories.log_scale(query.codes)[:, None]
        return self.log_sums(query, exclude) + cast(shift, query.numbers.dtype)

    def log_joint(
        self, query: Rows, log_priors: Tensor | None, exclude: Tensor | None = None
    ) -> Tensor:
        """Log posteriors, but for a constant in each row. The priors default to the classes' shares."""
        shift = self.units.log() if log_priors is None else log_priors - self._log_totals(exclude)
        shift = shift - self.log_volumes
        if log_priors is None and not self.weighted and len(self.log_volumes) == 1:
            return self.log_sums(query, exclude)
        shift = shift - shift.detach().amax(-1, keepdim=True)
        return self.log_sums(query, exclude) + cast(shift, query.numbers.dtype)
