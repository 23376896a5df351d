"""Bandwidths as unconstrained, dimensionless numbers: any value gives a valid bandwidth."""

import torch
from torch import Tensor

from torchdensity.functional.arguments import BANDWIDTH_TYPES, bandwidth_factor

# Far beyond any useful change, yet short of overflow in float32 squared distances.
_LOG_LIMIT = 25.0


def stretched(reference: Tensor, log_stretch: Tensor) -> Tensor:
    """A factor (1,), (D,) or lower-triangular (D, D); zeros give back ``reference``."""
    log_stretch = log_stretch.to(reference.dtype)
    if reference.ndim == 1:
        return reference * log_stretch.clamp(-_LOG_LIMIT, _LOG_LIMIT).exp()
    widths = log_stretch.diagonal().clamp(-_LOG_LIMIT, _LOG_LIMIT).exp()
    return (reference + reference @ log_stretch.tril(-1)) * widths


def factor_of(bandwidth: Tensor) -> Tensor:
    return bandwidth_factor(bandwidth, BANDWIDTH_TYPES[bandwidth.ndim])


def bandwidth_of(factor: Tensor, shape: torch.Size) -> Tensor:
    """The inverse of ``factor_of``."""
    return factor @ factor.mT if factor.ndim == 2 else factor.reshape(shape)
