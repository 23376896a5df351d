"""Covariances for each kernel, in both storage forms, against the matrices written out."""

import pytest
import torch
from torch.distributions import MultivariateNormal

from torchdensity._model.local import LocalCovariances

FORMS = [(3, True), (45, True), (45, False)]


def neighbourhoods(dim, full_base, count=30, rank=6):
    generator = torch.Generator().manual_seed(dim)
    points = torch.randn(count, dim, generator=generator, dtype=torch.float64) + 7
    neighbours = torch.cdist(points, points).topk(rank, largest=False).indices
    mixing = torch.randn(dim, 2 * dim, generator=generator, dtype=torch.float64)
    base = mixing @ mixing.T / dim
    base = base if full_base else base.diagonal().diag_embed()
    floor = 0.01 + 0.1 * torch.rand(count, generator=generator, dtype=torch.float64)
    local = LocalCovariances.of_neighbours(
        points, neighbours, 0.7, floor, base if full_base else base.diagonal()
    )
    own = torch.stack([points[rows].T.cov(correction=0) for rows in neighbours])
    return points, local, 0.7 * own + floor[:, None, None] * base


@pytest.mark.parametrize(("dim", "full_base"), FORMS)
def test_every_view_is_of_the_same_matrices(dim, full_base):
    _, local, matrices = neighbourhoods(dim, full_base)
    close, factor = torch.testing.assert_close, torch.linspace(1, 2, 30, dtype=torch.float64)
    close(local.covariances(), matrices)
    close(local.variances(), matrices.diagonal(dim1=1, dim2=2))
    close(local.log_determinants(), matrices.logdet() / 2)
    close(local.scaled(factor).covariances(), matrices * factor[:, None, None] ** 2)
    close(local[torch.tensor([4, 2])].covariances(), matrices[[4, 2]])
    close(LocalCovariances.from_tensors(local.tensors()).covariances(), matrices)
    close(local.to(dtype=torch.float32).covariances(), matrices, atol=1e-5, rtol=1e-5)
    for axes in ([2, 0], list(range(dim - 1, 0, -1))):
        close(local.marginal(axes).covariances(), matrices[:, axes][:, :, axes])


@pytest.mark.parametrize(("dim", "full_base"), FORMS)
def test_draws_have_their_kernels_covariance(dim, full_base):
    _, local, matrices = neighbourhoods(dim, full_base)
    draws = local.draw(torch.full((8000,), 5), torch.Generator().manual_seed(0))
    white = torch.linalg.solve_triangular(torch.linalg.cholesky(matrices[5]), draws.T, upper=False)
    assert (white @ white.T / 8000 - torch.eye(dim)).abs().max() < 0.07


@pytest.mark.parametrize(("dim", "full_base"), FORMS)
def test_conditioning_factorises_each_kernel(dim, full_base):
    points, local, matrices = neighbourhoods(dim, full_base)
    offsets, given = points.flip(0) - points, [2, 0]
    others = [d for d in range(dim) if d not in given]
    rest, moves, log_density = local.conditional(given, offsets[:, given])
    first = MultivariateNormal(0 * offsets[:, given], matrices[:, given][:, :, given])
    torch.testing.assert_close(log_density, first.log_prob(offsets[:, given]))
    torch.testing.assert_close(
        log_density + MultivariateNormal(moves, rest.covariances()).log_prob(offsets[:, others]),
        MultivariateNormal(0 * offsets, matrices).log_prob(offsets),
    )
    torch.testing.assert_close(rest.log_determinants(), rest.covariances().logdet() / 2)
