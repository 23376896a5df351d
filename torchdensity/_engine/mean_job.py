"""The weighted mean's operands, and what its back ends take and give.

With t_ij = log k(|x_j - q_i| / h) + log w_j - sum_k penalty_k [code_ik != code_jk], it gives
log sum_j exp(t_ij) over the rows of each class, or over all rows with the mean of their values.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from torchdensity._engine.problem import Problem


class Terms(NamedTuple):
    """All floats but ``widths`` have one type. ``values`` and ``labels`` exclude each other."""

    query: Tensor  # (B, M, D)
    data: Tensor  # (B, N, D)
    widths: Tensor  # (B, 1) or (B, D)
    values: Tensor | None = None  # (B, N, V)
    log_weights: Tensor | None = None  # (B, N)
    penalties: Tensor | None = None  # (B, K): non-negative nats, lost where two codes differ
    labels: Tensor | None = None  # (B, N): each row's class
    query_codes: Tensor | None = None  # (B, M, K)
    data_codes: Tensor | None = None  # (B, N, K)
    query_ids: Tensor | None = None  # (B, M): pairs with equal ids are left out
    data_ids: Tensor | None = None  # (B, N)

    def part(self, sets: slice, rows: slice | Tensor, columns: slice | Tensor) -> "Terms":
        """For some batch elements, queries and rows of the data."""

        def cut(name: str, tensor: Tensor) -> Tensor:
            if name in ("widths", "penalties"):
                return tensor[sets]
            return tensor[sets, rows if name.startswith("query") else columns]

        return self._replace(**{k: cut(k, v) for k, v in self._asdict().items() if v is not None})


class Wanted(NamedTuple):
    """Which of the leading operands need gradients."""

    query: bool = False
    data: bool = False
    widths: bool = False
    values: bool = False
    log_weights: bool = False
    penalties: bool = False


class Sums(NamedTuple):
    log_sums: Tensor  # (B, M, classes)
    means: Tensor  # (B, M, V); 0 where the sum is empty
    # What rounding took from log_sums: a far query's terms could not be shared out without it.
    excess: Tensor  # (B, M, classes), or (B, M, 0) if no gradient will be asked for


class Upstream(NamedTuple):
    """A pair's share p of its sum moves the loss by s = p (offsets_ic + by_means_i . values_j)."""

    offsets: Tensor  # (B, M, classes)
    by_means: Tensor | None  # (B, M, V)


class Pulls(NamedTuple):
    """Gradients, None where unwanted; the first three are in units of the bandwidth."""

    query: Tensor | None
    data: Tensor | None
    widths: Tensor | None
    values: Tensor | None
    log_weights: Tensor | None
    penalties: Tensor | None


@dataclass(eq=False)
class Job:
    """Finite terms, with their clouds as the distance loops take them."""

    terms: Terms
    problem: Problem
    classes: int
    class_scales: Tensor | None = (
        None  # (classes, D), in place of the problem's scale; see mean_passes
    )

    @property
    def value_count(self) -> int:
        return 0 if self.terms.values is None else self.terms.values.shape[2]
