"""Making the mixture that suits a space."""

import torch
from torch import Tensor

from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.folded import FoldedMixture
from torchdensity._model.local_mixture import LocalMixture
from torchdensity._model.mixture import Mixture
from torchdensity._model.opaque_folding import OpaqueFoldedMixture
from torchdensity._model.space import FREE, Space
from torchdensity._model.sphere import SphereMixture


def make_mixture(
    centres: Tensor,
    bandwidth: Bandwidth,
    kernel: str = "gaussian",
    weights: Tensor | None = None,
    space: Space = FREE,
    rtol: float | None = None,
    checked: bool = False,
    reused: bool = False,
) -> Mixture:
    free = Mixture if bandwidth.local is None else LocalMixture
    folded = OpaqueFoldedMixture if torch.compiler.is_compiling() else FoldedMixture
    kind = SphereMixture if space.spherical else folded if space.axes else free
    return kind(centres, bandwidth, kernel, weights, space, rtol, checked, reused)
