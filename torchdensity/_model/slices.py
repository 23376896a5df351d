"""Marginals and conditionals of a Gaussian density, which are Gaussian densities themselves."""

import math

import torch
from torch import Tensor

from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.density import Density
from torchdensity._model.gaussian_boxes import conditioned
from torchdensity._model.local import DenseCovariances, LocalCovariances
from torchdensity._model.parts import Parts
from torchdensity._model.space import Space
from torchdensity._model.walls import edges_from, walled_axes

_NEGLIGIBLE = 1e-9
_MARGINAL_NODES = 2**19


def _sliced(
    density: Density,
    axes: list[int],
    centres: Tensor,
    weights: Tensor | None,
    owners: Tensor | None,
    bandwidth: Bandwidth,
) -> Parts:
    parts, local = density.parts, bandwidth.local
    scales, value = None if bandwidth.scales is None else bandwidth.scales[0], bandwidth.value
    if local is not None and len(axes) == 1:
        # Along one axis a kernel has only a size, and sizes have the quicker loops.
        scales, local = (local.variances()[:, 0].sqrt() / bandwidth.factor.reshape(())), None
        value = bandwidth.factor.reshape(1)
    warp = parts.warp and parts.warp.select(axes)
    warp = warp if warp is not None and warp.bent.any() else None
    cut = parts.cut and density.space.select(axes).bounded
    return Parts(warp, centres.to(parts.centres.dtype), weights, owners, value, scales, local, cut)


def marginal(density: Density, axes: list[int]) -> Parts:
    """Of these axes, in this order."""
    mixture, parts = density.mixture, density.parts
    centres, bandwidth, weights = mixture.centres[0], mixture.bandwidth, parts.weights
    walled = walled_axes(density.walls) if parts.cut and density.walls is not None else []
    if lost := [d for d in walled if d not in axes]:
        assert density.walls is not None
        low, high = edges_from(centres, bandwidth, density.walls, lost)
        weights = torch.ones_like(low[:, 0]) if weights is None else weights.to(low)
        if bandwidth.correlated:
            return _past_walls(density, axes, lost, low, high, weights)
        weights = weights * GAUSSIAN.mass_between(low, high).prod(1)
    return _sliced(density, axes, centres[:, axes], weights, parts.owners, bandwidth.marginal(axes))


def _past_walls(
    density: Density, axes: list[int], lost: list[int], low: Tensor, high: Tensor, weights: Tensor
) -> Parts:
    """A wall on a ``lost`` axis skews the kernels that it cuts. Each becomes many narrower ones, at
    the nodes of a quadrature over its lost axes."""
    mixture, known = density.mixture, len(lost)
    centres, bandwidth = mixture.centres[0, :, axes].to(low.dtype), mixture.bandwidth
    numbers = torch.arange(len(centres), device=centres.device)
    owners = numbers if density.parts.owners is None else density.parts.owners
    each = GAUSSIAN.mass_between(low, high)
    faint = weights * each.amin(1) <= _NEGLIGIBLE * (weights * each.prod(1)).mean()
    touched = (1 - each).sum(1) > _NEGLIGIBLE
    whole, skewed = numbers[~touched], numbers[touched & ~faint]
    factors = torch.linalg.cholesky(bandwidth.marginal(axes).covariances(whole, len(axes)))
    pieces = [(centres[whole], weights[whole], owners[whole], factors)]
    if len(skewed):
        joint = torch.linalg.cholesky(
            bandwidth.marginal(lost + axes).covariances(skewed, known + len(axes))
        )
        first, slopes, rest = (
            joint[:, :known, :known],
            joint[:, known:, :known],
            joint[:, known:, known:],
        )
        pull = torch.linalg.solve_triangular(rest, slopes, upper=False).flatten(1).norm(dim=1)
        sharpest = 1 / max(float(pull.max()), 1.0)
        first = first / first.norm(dim=2, keepdim=True)
        nodes = conditioned(low[skewed], high[skewed], first, known, sharpest, _MARGINAL_NODES)
        for rows, mass, drawn in nodes:
            which, node = (mass > _NEGLIGIBLE * mass.sum(1, keepdim=True)).nonzero(as_tuple=True)
            steps, source = torch.stack(drawn, 2)[which, node, :, None], skewed[rows][which]
            moved = centres[source] + (slopes[rows][which] @ steps)[..., 0]
            pieces.append(
                (moved, weights[source] * mass[which, node], owners[source], rest[rows][which])
            )
    centres, weights, owners, factors = (torch.cat(part) for part in zip(*pieces, strict=True))
    typical = bandwidth._replace(scales=None, local=None).marginal(axes)
    return _sliced(
        density, axes, centres, weights, owners, typical._replace(local=DenseCovariances(factors))
    )


def conditional(density: Density, given: list[int], values: Tensor) -> Parts:
    """Of the other axes, where the ``given`` ones take ``values``, which lie within their bounds."""
    rest, centres, weights, narrowed = _given(density, given, values)
    return _sliced(density, rest, centres, weights, density.parts.owners, narrowed)


def shares_at(density: Density, point: Tensor) -> Tensor:
    """(K,): each kernel's share of the density at a point."""
    return _given(density, list(range(len(point))), point)[2]


def _given(
    density: Density, given: list[int], values: Tensor
) -> tuple[list[int], Tensor, Tensor, Bandwidth]:
    mixture, parts = density.mixture, density.parts
    centres, bandwidth = mixture.centres[0].to(mixture.wide), mixture.bandwidth
    rest = [d for d in range(centres.shape[1]) if d not in given]
    at = centres[0].index_put((torch.tensor(given, device=centres.device),), values.to(centres))
    at, known = density.warped(at)[given], len(given)
    scales = torch.ones_like(centres[:, :1]) if bandwidth.scales is None else bandwidth.scales.T
    if bandwidth.correlated and mixture.space.periodic:
        raise ValueError("conditional with a period needs a scalar or diagonal bandwidth")
    narrowed, moves = bandwidth._replace(local=None).marginal(rest), 0 * centres[:, rest]
    if bandwidth.is_matrix:
        factor = bandwidth._replace(local=None).marginal(given + rest).factor
        narrowed = narrowed._replace(factor=factor[:, known:, known:])
    if bandwidth.local is not None:
        local: LocalCovariances
        local, moves, logs = bandwidth.local.conditional(given, at - centres[:, given])
        narrowed = narrowed._replace(local=local)
    elif bandwidth.is_matrix:
        offsets = (at - centres[:, given]).T
        steps = torch.linalg.solve_triangular(factor[0, :known, :known], offsets, upper=False).T
        logs = -0.5 * (steps / scales).square().sum(1) - known * scales[:, 0].log()
        moves = steps @ factor[0, known:, :known].T
    else:
        axes, deviations = mixture.axes, bandwidth.deviations(centres.shape[1])
        at = Space(tuple(axes[d] for d in given)).fold(at, centres[:, given].amin(0))
        logs = -known * scales[:, 0].log()
        for d, value in zip(given, at, strict=True):
            maps = centres.new_tensor(axes[d].maps(float(9 * deviations[:, d].max())))
            steps = (maps[:, 0] * value + maps[:, 1] - centres[:, d, None]) / deviations[:, d, None]
            logs = logs + (-0.5 * steps.square()).logsumexp(1)
    logs = logs if parts.weights is None else logs + parts.weights.log()
    weights = logs.nan_to_num(-math.inf, math.inf, -math.inf).softmax(0)
    return rest, centres[:, rest] + moves, weights, narrowed
