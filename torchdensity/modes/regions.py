"""From the colour that each pixel climbs to, to connected regions of some size."""

import torch
from torch import Tensor

from torchdensity._runtime.tensors import widest_float
from torchdensity.modes.merging import components

# In bandwidths. A smooth area holds many modes that differ only in position, by chance.
_SAME_COLOUR = 0.25


def connected_regions(ends: Tensor) -> Tensor:
    """(H, W) labels: side by side, pixels that reach like colours (H, W, C) are one region."""
    height, width, _ = ends.shape
    below, beside = (ends.diff(dim=axis).norm(dim=2) < _SAME_COLOUR for axis in (0, 1))
    # Runs along the rows first, which leaves far fewer links.
    starts = torch.nn.functional.pad(~beside, (1, 0), value=True)
    runs = starts.flatten().cumsum(0).sub_(1).reshape(height, width)
    repeated = torch.nn.functional.pad(below[:, :-1], (1, 0)) & ~(starts[1:] | starts[:-1])
    upper, runs = (below & ~repeated).flatten().nonzero()[:, 0], runs.flatten()
    return components(int(runs[-1]) + 1, runs[upper], runs[upper + width])[runs].reshape(height, -1)


def absorb_small_regions(
    labels: Tensor, colours: Tensor, least: int, mask: Tensor | None = None
) -> Tensor:
    """Regions under ``least`` pixels join the neighbour nearest in mean colour, smallest first.

    A region outside the ``mask`` is nobody's neighbour.
    """
    count, flat = int(labels.max()) + 1, labels.flatten()
    sizes = flat.bincount(minlength=count)
    colours = colours.flatten(0, 1).to(widest_float(flat.device))
    sums = colours.new_zeros(count, colours.shape[1]).index_add_(0, flat, colours)
    sides = [(labels[1:], labels[:-1]), (labels[:, 1:], labels[:, :-1])]
    borders = torch.cat([(a * count + b)[a != b] for a, b in sides])
    one, other, final = borders // count, borders % count, torch.arange(count, device=flat.device)
    if mask is not None:
        real = torch.zeros_like(sizes, dtype=torch.bool).index_put_((flat,), mask.flatten())
        kept = real[one] & real[other]
        one, other = one[kept], other[kept]
    size = min(2, least)
    while len(one):
        small = sizes < size
        source, target = torch.cat([one, other]), torch.cat([other, one])
        wanted = small[source].nonzero()[:, 0]
        if not len(wanted) and size == least:
            break
        source, target, means = source[wanted], target[wanted], sums / sizes[:, None]
        gaps = (means[source] - means[target]).square_().sum(1)
        best = gaps.new_zeros(count).scatter_reduce_(0, source, gaps, "amin", include_self=False)
        choice = torch.arange(count, device=flat.device).scatter_reduce_(
            0, source, target.masked_fill(gaps > best[source], count), "amin", include_self=False
        )
        merged = components(count, torch.arange(count, device=flat.device), choice)
        count, final, size = int(merged.max()) + 1, merged[final], min(2 * size, least)
        sizes = sizes.new_zeros(count).index_add_(0, merged, sizes)
        sums = sums.new_zeros(count, sums.shape[1]).index_add_(0, merged, sums)
        one, other = merged[one], merged[other]
        small = sizes < least
        kept = ((one != other) & (small[one] | small[other])).nonzero()[:, 0]
        one, other = one[kept], other[kept]
    return final[labels]
