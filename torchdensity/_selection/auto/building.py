"""From a choice and the rows to the kernels of a model."""

import numpy as np
import torch
from torch import Tensor

from torchdensity._model.local import DenseCovariances, LocalCovariances, LowRankCovariances
from torchdensity._model.parts import Parts
from torchdensity._runtime.tensors import widest_float
from torchdensity._selection.auto.choice import Choice
from torchdensity._selection.auto.frame import Frame, walls_of
from torchdensity._selection.auto.kernels import Kernels
from torchdensity._selection.auto.maker import Maker
from torchdensity._selection.auto.rows import Rows, box_of, host_arithmetic, read_rows
from torchdensity._selection.request import Request
from torchdensity._selection.rules import kernel_ratio


def spread_rows(choice: Choice, rows: Rows, request: Request) -> Rows:
    """The rows with their rounding undone."""
    box = box_of(request.space, request.data.shape[1])
    random = np.random.default_rng([choice.seed, 1])
    return rows._replace(values=choice.cells.spread(rows.values, box, random))


def make_kernels(choice: Choice, rows: Rows, request: Request) -> Kernels:
    frame = choice.frame
    box = walls_of(frame.space(request.space), len(frame.varying)) if choice.cut else None
    points = rows._replace(values=frame.points(rows.values, request.space))
    maker = Maker(points, choice.pilot, choice.sizes, frame.spread[frame.varying], box)
    return maker.kernels(choice.smoothing)


def _widened(frame: Frame, matrices: Tensor) -> Tensor:
    """(..., D, D) from matrices of the varying columns, with ones for the others."""
    if frame.complete:
        return matrices
    whole = torch.eye(len(frame.centre), dtype=matrices.dtype).repeat(*matrices.shape[:-2], 1, 1)
    whole[..., frame.varying[:, None], frame.varying] = matrices
    return whole


def _positions(frame: Frame, points: Tensor, values: Tensor, rows: Tensor) -> Tensor:
    if frame.complete:
        return torch.addcmul(frame.centre, points, frame.spread)
    moved = torch.addcmul(frame.centre[frame.varying], points, frame.spread[frame.varying])
    return values[rows].index_copy(1, frame.varying, moved)


def _local(frame: Frame, local: LocalCovariances, values: Tensor) -> LocalCovariances:
    if isinstance(local, DenseCovariances):
        return DenseCovariances(_widened(frame, local.factors).mul_(frame.spread[:, None]))
    assert isinstance(local, LowRankCovariances)
    anchors = _positions(frame, local.anchors, values, torch.arange(len(values)))
    base = _widened(frame, local.base) * frame.spread[:, None]
    return LowRankCovariances(anchors, local.neighbours, local.loadings, local.floor, base)


def _typical(kernels: Kernels) -> Tensor:
    """The mean of local covariances, at their geometric mean size."""
    if kernels.local is None:
        return kernels.shared
    dim = kernels.centres.shape[1]
    some = slice(None, None, 1 + len(kernels.weights) * dim * dim // 2**22)
    covariances = kernels.local.covariances(some)
    sizes = covariances.diagonal(dim1=1, dim2=2).log().mean(1)
    return (covariances * (sizes.mean() - sizes).exp()[:, None, None]).mean(0)


@host_arithmetic()
def build(choice: Choice, request: Request) -> Parts:
    """The same choice and rows always give the same kernels, in whatever order the rows come."""
    return assemble(choice, spread_rows(choice, read_rows(request).ordered(), request), request)


def assemble(choice: Choice, rows: Rows, request: Request) -> Parts:
    frame, kind, data = choice.frame, choice.smoothing.kind, request.data
    kernels, wide = make_kernels(choice, rows, request), widest_float(data.device)
    centres = _positions(frame, kernels.centres, rows.values, kernels.rows)
    if request.space.bounded and not choice.cut:
        centres = centres.clamp(*frame.warped(torch.stack(box_of(request.space, data.shape[1]))))
    shape = _widened(frame, _typical(kernels))
    value = shape.diagonal().sqrt() * frame.spread
    if kind == "scalar":
        value = value[frame.varying[0]]
    elif kind != "diagonal":
        value = (shape + shape.T) / 2 * frame.spread.outer(frame.spread)
    value = value * kernel_ratio(request.kernel, data.shape[1], value.ndim == 2)
    equal = bool((kernels.weights == kernels.weights[0]).all())
    local = kernels.local and _local(frame, kernels.local, rows.values)
    return Parts(
        frame.warp and frame.warp.to(data.device, wide),
        centres.to(data),
        None if equal else kernels.weights.to(data),
        rows.owners[kernels.rows].to(data.device),
        value.to(data.device, wide),
        None if kernels.scales is None else kernels.scales.to(data),
        local and local.to(data.device, wide),
        choice.cut,
    )
