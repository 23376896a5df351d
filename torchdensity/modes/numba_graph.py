"""Connected components, by union-find."""

import numpy as np
import torch
from torch import Tensor

from torchdensity._runtime.compiling import Jit, entry, inner
from torchdensity._runtime.tensors import as_array

VARIANTS = [()]


@inner
def _root(parent: Jit, node: int) -> int:
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node


@entry
def _number_components(parent: Jit, one: Jit, other: Jit) -> None:
    for link in range(len(one)):
        a, b = _root(parent, one[link]), _root(parent, other[link])
        parent[max(a, b)] = min(a, b)
    # A parent comes before its children, so it has its number by then.
    count = 0
    for node in range(len(parent)):
        is_root = parent[node] == node
        parent[node] = count if is_root else parent[parent[node]]
        count += is_root


def components(count: int, one: Tensor, other: Tensor) -> Tensor:
    """See ``torch_graph.components``."""
    parent = np.arange(count)
    _number_components(parent, as_array(one), as_array(other))
    return torch.from_numpy(parent)


def rehearse(dtype: torch.dtype) -> None:
    components(1, *torch.zeros(2, 1, dtype=torch.long))
