"""The Kullback-Leibler divergence between two samples."""

import torch
from torch import Tensor

from torchdensity._information.evidence import beyond_noise, may_hold, non_negative, ramp
from torchdensity._information.gaussian import Gaussian, is_short, lost_volume, standard_twin
from torchdensity._information.margins import Margins
from torchdensity._information.neighbors import among_themselves, find, log_density
from torchdensity._information.sample import Sample, pick, put_back
from torchdensity._information.ties import first_copies, group_rows, prepared, sort_columns

# Beyond this many nats the Gaussian formula grows as its log, which keeps gradients in bounds.
_LINEAR_UP_TO = 100.0


class _Pool:
    """Both samples as one, so that the same map serves both."""

    def __init__(self, p: Sample, q: Sample) -> None:
        self.sizes = [p.columns.shape[2], q.columns.shape[2]]
        points = torch.cat([p.columns, q.columns], 2)
        self.order = None
        if p.even and q.even:
            self.sample = Sample.of(points.mT, None)
        else:
            real = torch.cat([p.real, q.real], 2).to(points.dtype)
            self.sample, self.order = p._replace(columns=points).reweighted(real)

    def split(self, values: Tensor) -> list[Tensor]:
        values = values if self.order is None else put_back(values, self.order)
        return list(values.split(self.sizes, 2))

    def rows_in_q(self, first: Tensor | None) -> Tensor | None:
        """(B, N): the row of q that each row of p is a copy of, or -1."""
        if first is None:
            return None
        of_p, of_q = self.split(first)
        rows = torch.arange(self.sizes[1], device=first.device).expand_as(of_q)
        return pick(torch.full_like(first, -1).scatter(2, of_q, rows), of_p)[:, 0]


def _between_gaussians(of_p: Gaussian, of_q: Gaussian) -> Tensor:
    parts = torch.cat([of_p.factor, of_p.mean - of_q.mean], 2)
    parts = torch.linalg.solve_triangular(of_q.factor, parts, upper=False)
    return (
        ((parts * parts).sum((1, 2), keepdim=True) - parts.shape[1]) / 2 + of_q.volume - of_p.volume
    )


def _by_neighbors(
    x: Tensor, y: Tensor, p: Sample, q: Sample, dim: Tensor, shared: Tensor | None
) -> Tensor:
    own = log_density(among_themselves(x, p), dim, p)
    other = log_density(find(x, shared, y, q), dim, p)
    return p.mean(own - other) + (q.rows.to(own.dtype) / (p.rows - 1)).log()


def _by_counts(cells: list[Tensor], p: Sample, q: Sample) -> Tensor:
    """Between labels. The digamma of a count has almost no bias as its log, and is finite at zero."""
    cells_p, cells_q = cells
    empty = p.shares.new_zeros(len(cells_p), 1, cells_p.shape[2] + cells_q.shape[2])
    own, other = (
        empty.scatter_add(2, part, sample.shares).gather(2, cells_p) * sample.size
        for part, sample in ((cells_p, p), (cells_q, q))
    )
    logs = own.clamp_min(1).digamma() - (other + 1).digamma()
    return p.mean(logs) - p.size.digamma() + (q.size + 1).digamma()


def divergence(p: Sample, q: Sample) -> Tensor:
    """(B, 1, 1)."""
    p, q = prepared(p)[0], prepared(q)[0]
    pool, (batch, width, _) = _Pool(p, q), p.columns.shape
    columns = sort_columns(pool.sample)
    shared = pool.rows_in_q(first_copies(pool.sample, columns))
    margins = Margins(pool.sample, columns)
    short = is_short(p.size.minimum(q.size), width)
    of_p_share = p.rows.to(p.shares.dtype) / pool.sample.rows

    def volume(scores: Tensor) -> Tensor:
        x, y = pool.split(scores)
        return Gaussian.of(y, q, short).volume.lerp(Gaussian.of(x, p, short).volume, of_p_share)

    def overlapping(normal: Tensor) -> Tensor:
        """A map made from the order of the values cannot tell how far apart separate samples are."""
        x, y = pool.split(torch.special.ndtr(normal))
        overlap = 1 - 2 * (p.mean(x) - q.mean(y)).abs()
        return ramp(overlap / 0.1 - 0.5)

    x, y = pool.split(margins.scores(margins.mix(volume, overlapping)))
    of_p, of_q = Gaussian.of(x, p, short), Gaussian.of(y, q, short)
    dim = margins.dim

    # The twins are drawn from the two Gaussians, so the neighbours' error on them is known.
    twin_x = of_p.mean + of_p.factor @ standard_twin(p, margins.varies, short)
    twin_y = of_q.mean + of_q.factor @ standard_twin(q, margins.varies, short, which=1)
    x, y = (torch.cat([a, b]) for a, b in ((x, twin_x), (y, twin_y)))
    if shared is not None:
        shared = torch.cat([shared, torch.full_like(shared, -1)])
    found = _by_neighbors(x, y, p.twice(), q.twice(), torch.cat([dim, dim]), shared)
    found, residual = found[:batch], found[:batch] - found[batch:]

    formula = _between_gaussians(of_p, of_q)
    formula = _without_bias(formula, of_p, of_q, p.size, q.size, dim, short)
    formula = (
        formula.clamp_max(_LINEAR_UP_TO)
        + _LINEAR_UP_TO * (formula / _LINEAR_UP_TO).clamp_min(1).log()
    )
    error = ((0.2 + 0.05 * dim) * (1 / p.size + 1 / q.size)).sqrt()
    trust = 1 / (1 + (residual / (4 * error + 0.2 * found.abs())) ** 4)
    estimate = found.lerp(formula + beyond_noise(residual, error), trust)
    if columns.ties is not None and may_hold(
        discrete := columns.ties.discrete.all(1, keepdim=True)
    ):
        groups = group_rows(pool.sample, columns)
        counted = discrete & (8 * groups.distinct <= pool.sample.rows)
        estimate = torch.where(counted, _by_counts(pool.split(groups.first), p, q), estimate)
    return non_negative(estimate, (dim + 1) * (1 / p.size + 1 / q.size) / 2)


def _without_bias(
    formula: Tensor,
    of_p: Gaussian,
    of_q: Gaussian,
    n: Tensor,
    m: Tensor,
    dim: Tensor,
    diagonal: Tensor,
) -> Tensor:
    """What Wishart's law says that fitting the two Gaussians adds, taken off again."""
    width = of_p.mean.shape[1]
    volumes = of_q.volume - of_p.volume
    quadratic = (formula - volumes + dim / 2) * (m - torch.where(diagonal, 1.0, dim) - 2).clamp_min(
        1
    ) / m - dim / (2 * m)
    return (
        quadratic
        - dim / 2
        + volumes
        + lost_volume(m, dim, width, diagonal)
        - lost_volume(n, dim, width, diagonal)
    )
