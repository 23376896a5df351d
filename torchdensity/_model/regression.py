"""Kernel weights over rows with numeric and categorical columns, and the regressions that they give."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._engine.mean import kernel_means
from torchdensity._engine.mean_job import Terms
from torchdensity._engine.mean_passes import Kept
from torchdensity._model.categories import Rows
from torchdensity._model.smoothing import row_numbers
from torchdensity._runtime.medians import median_along
from torchdensity._runtime.tensors import cast

# A query this many bandwidths outside the data is answered as if it were no farther: its weights
# have long settled on the outermost rows, and squared distances would lose their digits.
_FARTHEST = {torch.float32: 1e3, torch.float64: 1e5}
# In squared bandwidths: a direction in which a neighbourhood varies less than this gets no slope.
EXACT_RIDGE = 1e-8
# Between these distances from its neighbourhood's centre, in bandwidths, a query's slope fades out.
_FADE = (5.0, 8.0)
MAX_MOMENTS = 2**29
_MOMENTS_AT_ONCE = 2**22


class Smoother:
    """Gaussian weights around a query. ``reused`` says that all of it is fixed and valid."""

    def __init__(
        self,
        rows: Rows,
        widths: Tensor,
        penalties: Tensor,
        log_weights: Tensor | None = None,
        values: Tensor | None = None,
        reused: bool = False,
    ) -> None:
        self.rows, self.widths, self.penalties = rows, widths, penalties
        self.log_weights, self.values, self.dtype = log_weights, values, rows.numbers.dtype
        self.kept: Kept | None = {} if reused else None
        self.ids: Tensor | None = (
            None  # what ``exclude`` is compared with, if not the rows' numbers
        )
        self.box = rows.numbers.detach().amin(0), rows.numbers.detach().amax(0)

    def carrying(self, values: Tensor, reused: bool = True) -> "Smoother":
        reused &= self.kept is not None
        return Smoother(self.rows, self.widths, self.penalties, self.log_weights, values, reused)

    def with_columns(self, numbers: Tensor, widths: Tensor) -> "Smoother":
        rows = self.rows._replace(numbers=torch.cat([self.rows.numbers, numbers], 1))
        widths = torch.cat([self.widths, widths])
        return Smoother(rows, widths, self.penalties, self.log_weights, None, self.kept is not None)

    def within_reach(self, query: Rows) -> Rows:
        """Far queries brought nearer; one at infinity becomes NaN."""
        margin, numbers = (
            cast(self.widths.detach() * _FARTHEST[self.dtype], self.dtype),
            query.numbers,
        )
        near = numbers.clamp(self.box[0] - margin, self.box[1] + margin)
        return query._replace(numbers=near + 0 * numbers.detach())

    def terms(self, query: Rows, exclude: Tensor | None = None) -> Terms:
        data, coded = self.rows.numbers[None], self.rows.codes is not None

        def batched(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor[None]

        ids = batched(self.ids)
        return Terms(
            query.numbers[None],
            data,
            self.widths[None],
            batched(self.values),
            None if self.log_weights is None else cast(self.log_weights, self.dtype)[None],
            cast(self.penalties, self.dtype)[None] if coded else None,
            query_codes=batched(query.codes),
            data_codes=batched(self.rows.codes),
            query_ids=batched(exclude),
            data_ids=None if exclude is None else row_numbers(data) if ids is None else ids,
        )

    def __call__(self, query: Rows, exclude: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The log sums (M,) and the means (M, V), each without the row that ``exclude`` names."""
        log_sums, means = kernel_means(self.terms(query, exclude), kept=self.kept)
        return log_sums[0, :, 0], means[0]


class Design(NamedTuple):
    """What a regression averages, which does not depend on the bandwidth."""

    values: Tensor  # (N, V): y, and for a line also z, z y and the upper triangle of z z
    level: Tensor  # (Y,): taken from y, so that its offset costs no digits
    origin: Tensor | None = None  # z = (x - origin) / extent; None for a constant fit
    extent: Tensor | None = None


def moment_count(dim: int, outputs: int) -> int:
    return outputs + dim * (1 + outputs) + dim * (dim + 1) // 2


def check_moments(count: int, dim: int, outputs: int, degree: int) -> None:
    if degree and max(count, 1024) * moment_count(dim, outputs) > MAX_MOMENTS:
        raise ValueError(
            f"degree=1 on {count:,} rows of {dim:,} columns needs more than {MAX_MOMENTS:,} "
            "products of columns; use degree=0, or fewer columns"
        )


def design_for(numbers: Tensor, targets: Tensor, degree: int) -> Design:
    level = median_along(targets.detach(), 0)
    y = targets - level
    if degree == 0:
        return Design(y, level)
    dim, x = numbers.shape[1], numbers.detach()
    origin, extent = median_along(x, 0), x.amax(0) - x.amin(0)
    extent = extent.masked_fill(extent == 0, 1.0)
    z = (numbers - origin) / extent
    left, right = torch.triu_indices(dim, dim, device=z.device)
    cross = (z[:, :, None] * y[:, None]).flatten(1)
    return Design(torch.cat([y, z, cross, z[:, left] * z[:, right]], 1), level, origin, extent)


class Regression:
    """A local constant or local linear fit. Slopes are fitted along the numeric columns only."""

    def __init__(self, smoother: Smoother, design: Design, ridge: float = EXACT_RIDGE) -> None:
        self.smoother, self.design, self.ridge = smoother.carrying(design.values), design, ridge
        y = design.values.detach()[:, : len(design.level)]
        self._limits = y.amin(0), y.amax(0)

    def __call__(self, query: Rows, exclude: Tensor | None = None) -> Tensor:
        """(M, Y) predictions."""
        query, level = self.smoother.within_reach(query), self.design.level
        if self.design.origin is None:
            return self.smoother(query, exclude)[1] + level
        step, parts = max(1024, _MOMENTS_AT_ONCE // self.design.values.shape[1]), []
        for start in range(0, max(len(query.numbers), 1), step):
            rows = slice(start, start + step)
            part = query.take(rows)
            moments = self.smoother(part, None if exclude is None else exclude[rows])[1]
            # Stand-ins keep a NaN row out of the gradients that all rows share.
            unknown = moments[:, :1].isnan()
            numbers = torch.where(unknown, self.design.origin, part.numbers)
            line = self._on_line(numbers, moments.masked_fill(unknown, 0.0))
            parts.append(line.masked_fill(unknown, torch.nan))
        return torch.cat(parts) + level

    def _on_line(self, numbers: Tensor, moments: Tensor) -> Tensor:
        _, level, origin, extent = self.design
        assert origin is not None and extent is not None
        dim, outputs = len(origin), len(level)
        y, z, cross, square = moments.split([outputs, dim, dim * outputs, dim * (dim + 1) // 2], 1)
        axes = torch.arange(dim, device=z.device)
        low, high = torch.minimum(axes, axes[:, None]), torch.maximum(axes, axes[:, None])
        square = square[:, low * (2 * dim - low - 1) // 2 + high]
        step, width = (numbers - origin) / extent - z, cast(self.smoother.widths, z.dtype) / extent

        # The second term is the rounding of the covariance, which comes from raw moments.
        ridge = self.ridge * width.clamp_max(1).square() + 1e3 * torch.finfo(z.dtype).eps * z * z
        covariance = square - z[:, :, None] * z[:, None]
        inverse = torch.linalg.inv_ex(covariance + torch.diag_embed(ridge))[0]
        # Solving again for what the ridge held back squares its effect on a well-posed fit.
        reach = (inverse * step[:, None]).sum(2)
        reach = reach + (inverse * (ridge * reach)[:, None]).sum(2)
        cross = cross.unflatten(1, (dim, outputs)) - z[:, :, None] * y[:, None]
        distance2 = (step / width).square().sum(1, keepdim=True)
        trust = ((_FADE[1] ** 2 - distance2) / (_FADE[1] ** 2 - _FADE[0] ** 2)).clamp(0, 1)
        line = y + trust * (reach[:, :, None] * cross).sum(1)

        # A slope through two or three close rows can be anything, so it may not lead far from y.
        least, most = self._limits
        outside = (numbers - numbers.clamp(*self.smoother.box)).abs() / extent
        margin = (most - least) * (0.5 + 2 * outside.sum(1, keepdim=True))
        return line.clamp(least - margin, most + margin)
