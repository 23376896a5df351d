"""The terms of a low-rank sum from products, in plain torch."""

from torch import Tensor

from torchdensity._engine.local.plain import chunk_elements, slices
from torchdensity._engine.local.shapes import Kernels, centred_rows


def log_terms(kernels: Kernels, along: Tensor, norms: Tensor, coords: Tensor) -> Tensor:
    """(K, M), given each centre's products with its centred neighbours (K, R) and itself (K,)."""
    anchors, neighbours, projections, stretch = kernels.shapes  # type: ignore[misc]
    (count, rank), products = along.shape, anchors @ coords.mT
    squares = (norms[:, None] + coords.square().sum(1)).addmm_(kernels.centres, coords.mT, alpha=-2)
    for rows in slices(count, chunk_elements(coords) // (4 * rank * max(len(coords), 1))):
        offsets = centred_rows(products, neighbours[rows]).sub_(along[rows, :, None])
        squares[rows] -= (projections[rows] @ offsets).square_().sum(1)
    return squares.mul_(-0.5 * stretch[:, None]).add_(kernels.heights[:, None])
