"""Small jobs on any device. Whole climbs have no form here: ``climbing`` takes them step by step."""

import numpy as np
import torch
from torch import Tensor


def leaders(points: Tensor, radius: float) -> Tensor:
    """Going down a few rows, the numbers of those that no earlier leader is within ``radius`` of."""
    centred = points - points[0]
    # The product form is exact enough unless the points are spread very widely.
    by_product = centred.dtype == torch.float64 and centred.abs().max() < 1e4 * radius
    mode = "use_mm_for_euclid_dist" if by_product else "donot_use_mm_for_euclid_dist"
    far = (torch.cdist(centred, centred, compute_mode=mode) > radius).cpu().numpy()
    alive = np.ones(len(points), bool)
    for i in range(len(points)):
        if alive[i]:
            alive[i + 1 :] &= far[i, i + 1 :]
    return torch.from_numpy(alive.nonzero()[0]).to(points.device)
