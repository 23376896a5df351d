"""Gaussian kernels that each have a covariance of their own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

from torchdensity._engine.local.shapes import (
    DenseShapes,
    Frame,
    LowRankShapes,
    Rows,
    Shapes,
    centred_rows,
)
from torchdensity._runtime.medians import median_along
from torchdensity._runtime.noise import normal_like
from torchdensity._runtime.tensors import cast, widest_float

# Up to here a matrix for each kernel is the quicker form, and its memory is bearable.
DENSE_DIMENSIONS = 40
_CHUNK_ELEMENTS = 2**20

_ALL = slice(None)


def _wide(values: Tensor) -> Tensor:
    return cast(values, widest_float(values.device))


def _chunks(count: int, elements_each: int) -> Iterator[slice]:
    size = max(1, _CHUNK_ELEMENTS // elements_each)
    return (slice(start, start + size) for start in range(0, count, size))


def _cholesky(matrices: Tensor) -> Tensor:
    """NaN for a matrix that is not positive definite: a check here would stall a device."""
    factors, failed = torch.linalg.cholesky_ex(matrices)
    return torch.where((failed != 0)[..., None, None], math.nan, factors)


def _inverse(factors: Tensor) -> Tensor:
    identity = torch.eye(factors.shape[-1], dtype=factors.dtype, device=factors.device)
    return torch.linalg.solve_triangular(factors, identity, upper=False)


@dataclass(frozen=True, eq=False)
class LocalCovariances(ABC):
    """K covariances in D dimensions. Whatever type they are stored in, results have the widest."""

    @staticmethod
    def of(covariances: Tensor) -> "DenseCovariances":
        """From (K, D, D) positive definite matrices."""
        return DenseCovariances(_cholesky(_wide(covariances)))

    @staticmethod
    def of_neighbours(
        points: Tensor,
        neighbours: Tensor,
        spread: Tensor | float,
        floor: Tensor | float,
        base: Tensor,
    ) -> "LocalCovariances":
        """``spread * C + floor * base``, in the form that suits the dimension.

        Args:
            points: (N, D).
            neighbours: (K, R) rows of ``points``. C is their covariance about their mean, over R.
            spread: a number or (K,), at least zero.
            floor: a number or (K,), positive.
            base: a covariance (D, D), or variances (D,).
        """
        base, (count, rank) = _wide(base), neighbours.shape
        ones = base.new_ones(count)
        low_rank = LowRankCovariances(
            points,
            neighbours,
            (ones * spread / rank).sqrt()[:, None],
            ones * floor,
            base.sqrt() if base.ndim == 1 else _cholesky(base),
        )
        return low_rank.simplest()

    @staticmethod
    def from_tensors(tensors: Mapping[str, Tensor]) -> "LocalCovariances":
        """The inverse of ``tensors``."""
        return (DenseCovariances if "factors" in tensors else LowRankCovariances)(**tensors)

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def to(self, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Self:
        moved = {
            name: values.to(device, dtype if values.is_floating_point() else None)
            for name, values in self.tensors().items()
        }
        return replace(self, **moved)

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """K and D."""

    @abstractmethod
    def __getitem__(self, rows: Rows) -> Self: ...

    @abstractmethod
    def engine_form(self) -> tuple[Shapes, Tensor, Frame]:
        """The shapes as the loops take them, ``log_determinants``, and the shapes' coordinates."""

    def log_determinants(self) -> Tensor:
        """(K,): of the factors, which is half that of the covariances."""
        return self.engine_form()[1]

    @abstractmethod
    def covariances(self, rows: Rows = _ALL) -> Tensor:
        """(rows, D, D)."""

    @abstractmethod
    def variances(self) -> Tensor:
        """(K, D)."""

    @abstractmethod
    def draw(self, rows: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """(rows, D): one displacement from each of these kernels."""

    @abstractmethod
    def scaled(self, factor: Tensor | float) -> Self:
        """With widths multiplied by a number, or by one for each kernel."""

    @abstractmethod
    def marginal(self, axes: Sequence[int]) -> "LocalCovariances":
        """Of these axes, in this order."""

    @abstractmethod
    def conditional(
        self, given: Sequence[int], offsets: Tensor
    ) -> tuple["LocalCovariances", Tensor, Tensor]:
        """Each kernel where the ``given`` axes lie ``offsets`` (K, given) from its centre.

        Returns the covariances of the other axes, how far their centres move (K, others), and the
        log density (K,) of the offsets.
        """


def _log_normal(squares: Tensor, log_determinants: Tensor, dim: int) -> Tensor:
    return -0.5 * (squares + dim * math.log(2 * math.pi)) - log_determinants


@dataclass(frozen=True, eq=False)
class DenseCovariances(LocalCovariances):
    factors: Tensor  # (K, D, D), lower triangular

    @property
    def shape(self) -> tuple[int, int]:
        return self.factors.shape[0], self.factors.shape[1]

    def __getitem__(self, rows: Rows) -> Self:
        return replace(self, factors=self.factors[rows])

    def engine_form(self) -> tuple[Shapes, Tensor, Frame]:
        whitening = torch.cat([_inverse(_wide(part)) for part in self.factors.split(4096)])
        shapes = DenseShapes(whitening.contiguous(), self.variances().detach())
        return shapes, self.log_determinants(), Frame()

    def log_determinants(self) -> Tensor:
        return _wide(self.factors.diagonal(dim1=1, dim2=2)).log().sum(1)

    def covariances(self, rows: Rows = _ALL) -> Tensor:
        factors = _wide(self.factors[rows])
        return factors @ factors.mT

    def variances(self) -> Tensor:
        return torch.linalg.vector_norm(_wide(self.factors), dim=2).square()

    def draw(self, rows: Tensor, generator: torch.Generator | None = None) -> Tensor:
        dim = self.shape[1]
        noise = normal_like(_wide(self.factors.new_empty(len(rows), dim, 1)), generator)
        parts = _chunks(max(len(rows), 1), dim * dim)
        return torch.cat([_wide(self.factors[rows[p]]) @ noise[p] for p in parts])[..., 0]

    def scaled(self, factor: Tensor | float) -> Self:
        each = factor[..., None, None] if isinstance(factor, Tensor) else factor
        return replace(self, factors=self.factors * each)

    def marginal(self, axes: Sequence[int]) -> "DenseCovariances":
        rows = _wide(self.factors[:, list(axes)])
        return LocalCovariances.of(rows @ rows.mT)

    def conditional(
        self, given: Sequence[int], offsets: Tensor
    ) -> tuple[LocalCovariances, Tensor, Tensor]:
        known, others = len(given), [d for d in range(self.shape[1]) if d not in given]
        factors = self.marginal([*given, *others]).factors
        first = DenseCovariances(factors[:, :known, :known])
        steps = torch.linalg.solve_triangular(first.factors, _wide(offsets)[..., None], upper=False)
        return (
            DenseCovariances(factors[:, known:, known:]),
            (factors[:, known:, :known] @ steps)[..., 0],
            _log_normal(steps.square().sum((1, 2)), first.log_determinants(), known),
        )


@dataclass(frozen=True, eq=False)
class LowRankCovariances(LocalCovariances):
    """``U.T @ U + floor * base @ base.T``, where U is the loadings times the neighbours' offsets
    from their mean. Naming the neighbours takes a D-th of the memory that U would."""

    anchors: Tensor  # (N, D)
    neighbours: Tensor  # (K, R) rows of the anchors
    loadings: Tensor  # (K, 1) or (K, R) to multiply the offsets by, or lower triangular (K, R, R)
    floor: Tensor  # (K,)
    base: Tensor  # (D,) widths, or lower triangular (D, D)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.neighbours), self.anchors.shape[1]

    def __getitem__(self, rows: Rows) -> Self:
        own = {name: getattr(self, name)[rows] for name in ("neighbours", "loadings", "floor")}
        return replace(self, **own)

    def _parts(self) -> Iterator[slice]:
        return _chunks(self.shape[0], self.neighbours.shape[1] * self.shape[1])

    def _loaded(self, rows: Rows, values: Tensor) -> Tensor:
        loadings = _wide(self.loadings[rows])
        return loadings @ values if loadings.ndim == 3 else loadings[..., None] * values

    def _directions(self, rows: Rows, anchors: Tensor) -> Tensor:
        """U (rows, R, D)."""
        return self._loaded(rows, centred_rows(anchors, self.neighbours[rows]))

    @property
    def _base_matrix(self) -> Tensor:
        return _wide(self.base).diag_embed() if self.base.ndim == 1 else _wide(self.base)

    def simplest(self) -> LocalCovariances:
        """The same covariances, dense if the dimensions are few."""
        if self.shape[1] > DENSE_DIMENSIONS:
            return self
        return DenseCovariances(torch.cat([_cholesky(self.covariances(p)) for p in self._parts()]))

    def engine_form(self) -> tuple[LowRankShapes, Tensor, Frame]:
        base, floor, (_, dim) = _wide(self.base), _wide(self.floor), self.shape
        sample = self.anchors[:: 1 + len(self.anchors) // 256].detach()
        frame = Frame(
            median_along(_wide(sample), 0), 1 / base if base.ndim == 1 else _inverse(base)
        )
        anchors = frame.enter(self.anchors)
        identity = torch.eye(self.neighbours.shape[1], dtype=base.dtype, device=base.device)
        projections, logs = [], []
        for rows in self._parts():
            offsets = centred_rows(anchors, self.neighbours[rows])
            products = self._loaded(rows, self._loaded(rows, offsets @ offsets.mT).mT)
            factors = _cholesky(products + floor[rows, None, None] * identity)
            loadings = self._loaded(rows, identity)
            projections.append(torch.linalg.solve_triangular(factors, loadings, upper=False))
            logs.append(factors.diagonal(dim1=1, dim2=2).log().sum(1))
        shared = (base if base.ndim == 1 else base.diagonal()).log().sum()
        logs_of_floor = (dim - len(identity)) / 2 * floor.log()
        shapes = LowRankShapes(
            anchors, self.neighbours.long(), torch.cat(projections).contiguous(), 1 / floor
        )
        return shapes, torch.cat(logs) + logs_of_floor + shared, frame

    def covariances(self, rows: Rows = _ALL) -> Tensor:
        directions, base = self._directions(rows, self.anchors), self._base_matrix
        return directions.mT @ directions + self.floor[rows, None, None] * (base @ base.mT)

    def variances(self) -> Tensor:
        own = [self._directions(rows, self.anchors).square().sum(1) for rows in self._parts()]
        return torch.cat(own) + self.floor[:, None] * self._base_matrix.square().sum(1)

    def draw(self, rows: Tensor, generator: torch.Generator | None = None) -> Tensor:
        base, rank, dim = _wide(self.base), self.neighbours.shape[1], self.shape[1]
        noise = normal_like(base.new_empty(len(rows), rank + dim), generator)
        own = [
            (noise[part, None, :rank] @ self._directions(rows[part], self.anchors))[:, 0]
            for part in _chunks(max(len(rows), 1), rank * dim)
        ]
        shared = noise[:, rank:] * base if base.ndim == 1 else noise[:, rank:] @ base.mT
        return torch.cat(own) + _wide(self.floor[rows, None]).sqrt() * shared

    def scaled(self, factor: Tensor | float) -> Self:
        each = torch.ones_like(self.floor) * factor
        loadings = self.loadings * each.view(-1, *[1] * (self.loadings.ndim - 1))
        return replace(self, loadings=loadings, floor=self.floor * each.square())

    def _of_axes(self, axes: list[int]) -> Self:
        rows = _wide(self.base[axes])
        base = rows if rows.ndim == 1 else _cholesky(rows @ rows.mT)
        return replace(self, anchors=self.anchors[:, axes], base=base)

    def marginal(self, axes: Sequence[int]) -> LocalCovariances:
        return self._of_axes(list(axes)).simplest()

    def conditional(
        self, given: Sequence[int], offsets: Tensor
    ) -> tuple[LocalCovariances, Tensor, Tensor]:
        known, others = len(given), [d for d in range(self.shape[1]) if d not in given]
        both = self._of_axes([*given, *others])
        first, base = self._of_axes(list(given)), both._base_matrix
        shapes, log_determinants, _ = first.engine_form()
        steps = _wide(offsets) @ _inverse(base[:known, :known]).mT
        # What the base's own regression on the given axes leaves of the anchors.
        regression = base[known:, :known].mT
        anchors = _wide(both.anchors[:, known:]) - shapes.anchors @ regression
        moves, squares = [], []
        for rows in self._parts():
            projections = shapes.projections[rows]
            along = projections @ (
                centred_rows(shapes.anchors, self.neighbours[rows]) @ steps[rows, :, None]
            )
            moves.append(
                (along.mT @ projections @ centred_rows(anchors, self.neighbours[rows]))[:, 0]
            )
            squares.append(steps[rows].square().sum(1) - along.square().sum((1, 2)))
        floor = _wide(self.floor)
        rest = LowRankCovariances(
            anchors,
            self.neighbours,
            shapes.projections * floor.sqrt()[:, None, None],
            floor,
            both.base[known:] if self.base.ndim == 1 else base[known:, known:],
        )
        log_density = _log_normal(torch.cat(squares) / floor, log_determinants, known)
        return rest.simplest(), torch.cat(moves) + steps @ regression, log_density
