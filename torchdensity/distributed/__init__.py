"""Reference sets too large for one device, sharded over the ranks of a process group.

Every method is collective: all ranks call it, in the same order and with the same queries, and
all get the whole answer. Nothing here keeps gradients.
"""

from torchdensity.distributed.kernel_density import ShardedKernelDensity
from torchdensity.distributed.neighbors import ShardedNeighbors
from torchdensity.distributed.peers import RankError

__all__ = ["RankError", "ShardedKernelDensity", "ShardedNeighbors"]
