"""A density with categorical columns: each kernel over the numbers, times one over its row's categories."""

import math
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor

from torchdensity._engine.mean import kernel_means
from torchdensity._engine.mean_job import Terms
from torchdensity._engine.mean_passes import Kept
from torchdensity._model import slices
from torchdensity._model.categories import LARGEST_PENALTY, CategoryKernel, Columns, Rows
from torchdensity._model.density import Density
from torchdensity._model.mixture import Mixture, draw_weighted, sum_of_others
from torchdensity._model.parts import Parts
from torchdensity._model.smoothing import OwnAxes, relative_log_weights
from torchdensity._runtime.tensors import cast
from torchdensity._runtime.upstream import is_transformed

# With no numeric column one of zeros stands in, where a Gaussian of this width has density 1.
STAND_IN_WIDTH = 1 / math.sqrt(2 * math.pi)
_KEPT_COMBINATIONS, _KEPT_KERNELS = 64, 2**21


def _by_combination(codes: Tensor) -> tuple[Iterator[tuple[Tensor, Tensor]], Tensor]:
    """Each distinct row of codes with its places, and the order that undoes this grouping."""
    combinations, which = codes.unique(dim=0, return_inverse=True)
    order = which.argsort(stable=True)
    return zip(combinations, order.split(which.bincount().tolist()), strict=False), order.argsort()


class CategoricalDensity(Density):
    """Points have all the columns, but ``mixture``, ``space`` and ``parts`` only the numeric ones.

    ``codes`` (rows, K) are the rows' categories. An unseen category counts as 1 in ``seen`` + 1 rows.
    """

    def __init__(
        self, columns: Columns, codes: Tensor, penalties: Tensor, seen: float, *numeric: Any
    ) -> None:
        super().__init__(*numeric)
        self.columns, self._numeric, self._fitted = columns, numeric, self.mixture
        codes = codes if self.parts.owners is None else codes[self.parts.owners]
        self.categories = CategoryKernel(codes, columns.sizes, penalties, 1 / (seen + 1))
        self._kept: Kept = {}
        self._given: dict[tuple[int, ...], tuple[Density, Tensor, Tensor]] = {}
        self._axes: OwnAxes | None = None

    def _without_mixture(self) -> Self:
        other = super()._without_mixture()
        for name in ("columns", "categories", "_numeric", "_fitted", "_kept", "_given", "_axes"):
            setattr(other, name, getattr(self, name))
        return other

    def masses(self) -> Tensor:
        """(kernels,): what each adds to the total."""
        mixture = self.mixture
        masses = mixture.centres.new_ones(mixture.centres.shape[1], dtype=mixture.wide)
        masses = masses if mixture.weights is None else masses * mixture.weights[0]
        return masses if mixture.inside is None else masses * mixture.inside[0]

    def _is_fixed(self) -> bool:
        return self.mixture is self._fitted and self.mixture.reference.kept and not is_transformed()

    def _reweighted(self, log_factors: Tensor) -> tuple[Density, Tensor, Tensor]:
        """The numeric density under these factors; each kernel's mass in it, and their log unit."""
        masses, weights = self.masses(), self.parts.weights
        unit = log_factors.masked_fill(masses == 0, -math.inf).max()
        factors = (log_factors - unit).clamp(-LARGEST_PENALTY, 0).exp()
        parts = self.parts._replace(weights=factors if weights is None else factors * weights)
        density = Density(parts, *self._numeric[1:])
        if self.mixture.bandwidth is not self._fitted.bandwidth:
            density = density.with_bandwidth(self.mixture.bandwidth)
        if (owners := self.mixture.owners) is not None:
            density.mixture = density.mixture.owned_by(owners[0][0], owners[1])
        return density, masses * factors, unit

    def _given_categories(self, codes: Tensor) -> tuple[Density, Tensor, Tensor]:
        key, room = tuple(codes.tolist()), _KEPT_KERNELS // len(self.categories.codes)
        if self._is_fixed() and key in self._given:
            return self._given[key]
        found = self._reweighted(self.categories.log_factors(codes))
        # What is made in inference mode could not serve a later call that needs gradients.
        keeps = self._is_fixed() and not torch.is_inference_mode_enabled()
        if keeps and len(self._given) < min(room, _KEPT_COMBINATIONS):
            self._given[key] = found
        return found

    def _total(self, masses: Tensor, exclude: Tensor | None) -> Tensor:
        if exclude is None:
            return masses.sum()
        by_owner = masses.new_zeros(self.rows).index_add(0, self.mixture.ids()[0], masses)
        return sum_of_others(by_owner)[exclude[0]]

    def _in_one_pass(self, query: Rows, exclude: Tensor | None) -> Tensor:
        assert query.codes is not None
        mixture, fixed, weights = self.mixture, self._is_fixed(), self.mixture.weights
        axes = (fixed and self._axes) or OwnAxes(mixture.centres, mixture.bandwidth)
        self._axes, data = (
            axes if fixed and not torch.is_inference_mode_enabled() else None,
            axes.data,
        )
        terms = Terms(
            axes(query.numbers[None]),
            data,
            axes.widths,
            log_weights=None if weights is None else relative_log_weights(weights, data.dtype),
            penalties=cast(self.categories.penalties, data.dtype)[None],
            query_codes=query.codes[None],
            data_codes=self.categories.codes[None],
            query_ids=exclude,
            data_ids=None if exclude is None else mixture.ids(),
        )
        log_sums = kernel_means(terms, mixture.kernel, 1, self._kept if fixed else None)[0][..., 0]
        shift = self.categories.log_scale(query.codes) - mixture.log_normaliser_for(
            mixture.log_total(exclude)
        )
        shift = shift if weights is None else shift + cast(weights.max(), shift.dtype).log()
        infinite = query.numbers.isinf().any(1) & ~query.numbers.isnan().any(1)
        return (log_sums + shift).masked_fill(infinite, -math.inf)

    def log_prob(self, query: Tensor, exclude: Tensor | None = None) -> Tensor:
        """p(x, c) = P(c) p(x | c), where the categories c only change the kernels' weights."""
        rows, mixture = self.columns.split(query[0]), self.mixture
        assert rows.codes is not None
        plain = self._is_plain and type(mixture) is Mixture and mixture.bandwidth.scales is None
        if plain and mixture.rtol is None:
            return cast(self._in_one_pass(rows, exclude), query.dtype)
        (groups, order), masses = _by_combination(rows.codes), self.masses()
        parts = [masses[:0]]
        for codes, places in groups:
            density, own, unit = self._given_categories(codes)
            left_out = None if exclude is None else exclude[:, places]
            share = self._total(own, left_out) / self._total(masses, left_out)
            parts.append(
                density.log_prob(rows.numbers[None, places], left_out)[0] + share.log() + unit
            )
        return cast(torch.cat(parts)[order], query.dtype)[None]

    def draw(self, count: int, generator: torch.Generator | None) -> Tensor:
        mixture = self.mixture
        kernels = draw_weighted(self.masses().detach(), count, generator)
        codes = self.categories.draw(kernels, generator)
        if self.parts.cut and count:
            groups, order = _by_combination(codes)
            parts = [
                self._given_categories(c)[0].draw(len(places), generator) for c, places in groups
            ]
            return self.columns.join(Rows(torch.cat(parts)[order], codes))
        points = mixture.fold(
            mixture.centres[0, kernels] + mixture.displacements(kernels, generator)
        )
        return self.columns.join(Rows(cast(self.unwarped(points), self.dtype), codes))

    def without_numbers(self, masses: Tensor) -> Parts:
        """Kernels on the rows, over the stand-in column, with these (kernels,) masses."""
        if self.parts.owners is not None:
            masses = masses.new_zeros(self.rows).index_add_(0, self.parts.owners, masses)
        centres = self.parts.centres.new_zeros(self.rows, 1)
        return Parts(None, centres, masses.detach(), None, masses.new_tensor(STAND_IN_WIDTH))

    def conditional(self, given: list[int], values: Tensor) -> Parts:
        """The kernels over the other numeric columns, where the ``given`` columns take ``values``."""
        columns, kernel = self.columns, self.categories
        point = values.new_zeros(1, columns.count)
        point[0, given] = values
        numbers, codes = columns.split(point)
        assert codes is not None
        # A category that is not given tells no kernels apart, just as an unseen one does not.
        named = codes.new_tensor([d in given for d in columns.categorical]).bool()
        codes = codes[0].where(named, codes.new_tensor(kernel.sizes))
        density, masses, _ = self._reweighted(kernel.log_factors(codes))
        axes = [axis for axis, d in enumerate(columns.numeric) if d in given]
        if not axes and columns.numeric:
            return slices.marginal(density, list(range(len(columns.numeric))))
        if len(axes) < len(columns.numeric):
            return slices.conditional(density, axes, numbers[0, axes])
        return self.without_numbers(slices.shares_at(density, numbers[0]) if axes else masses)
