"""Connected components on any device, by hooking trees together and halving their height."""

import torch
from torch import Tensor


def components(count: int, one: Tensor, other: Tensor) -> Tensor:
    """Each node's component, given links (L,) between nodes. They are numbered by first node."""
    root = nodes = torch.arange(count, device=one.device)
    while len(open_links := (one != other).nonzero()[:, 0]):
        one, other = one[open_links], other[open_links]
        root = root.scatter_reduce(0, one.maximum(other), one.minimum(other), "amin")
        for _ in range(count.bit_length()):
            root = root[root]
        one, other = root[one], root[other]
    return ((root == nodes).cumsum(0) - 1)[root]
