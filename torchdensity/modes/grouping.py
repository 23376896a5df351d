"""From modes to clusters: small modes join others, and so do modes with no valley between them."""

import torch
from torch import Tensor

from torchdensity.modes.crowd import Crowd
from torchdensity.modes.landscape import Climb
from torchdensity.modes.merging import Modes, closest, components, distinct_modes, first_of_each
from torchdensity.modes.search import joined, label
from torchdensity.modes.sharing import reach
from torchdensity.modes.valleys import shallow_pairs


def _linked(modes: Modes, labels: Tensor, one: Tensor, other: Tensor) -> tuple[Modes, Tensor]:
    """With those pairs of clusters made one, whose centre is the strongest of its modes."""
    groups = components(len(modes.centres), one, other)
    renamed = torch.nn.functional.pad(groups, (0, 1), value=-1)
    centres = modes.centres[first_of_each(groups)]
    return Modes(centres, modes.anchors, renamed[modes.anchor_labels]), renamed[labels]


def _sizes(modes: Modes, labels: Tensor, masses: Tensor) -> Tensor:
    # The slack lets rounded weights that add up to a whole number count as it.
    return masses.new_zeros(len(modes.centres)).index_add_(0, labels, masses) * (1 + 1e-6)


def _restarted(
    crowd: Crowd, stops: Climb, modes: Modes, labels: Tensor, small: Tensor, share: bool
) -> tuple[Modes, Tensor]:
    """Each small cluster joins the one that is reached from the mean of the rows around it.

    In many dimensions most rows sit on a peak of their own making. The mean of a few lies nearer to
    their cluster's middle than any of them, and may reach a mode that no row does.
    """
    landscape, stuck = crowd.landscape, modes.centres[small].to(crowd.landscape.data.dtype)
    starts = crowd.mean_of(stuck, crowd.around(crowd.place(stuck))[1])
    again = reach(landscape, starts, share)
    more = distinct_modes(landscape, joined([stops, again.stops]))
    renamed = label(landscape, more, modes.centres, None)
    return _linked(more, renamed[labels], renamed[small], label(landscape, more, starts, again))


def absorb_small(
    crowd: Crowd, modes: Modes, labels: Tensor, masses: Tensor, least: float
) -> tuple[Modes, Tensor]:
    """Each small cluster joins that of the nearest row in a large one, or else the largest."""
    sizes = _sizes(modes, labels, masses)
    large = sizes >= sizes.max().clamp_max(least)
    if not len(small := (~large).nonzero()[:, 0]):
        return modes, labels
    hosts = large[labels].nonzero()[:, 0]
    nearest = closest(crowd.place(modes.centres[small]), crowd.places[hosts])[1]
    one, other = small, labels[hosts[nearest]]
    if sizes.max() < least:
        one = torch.arange(len(sizes), device=sizes.device)
        other = torch.zeros_like(one)
    return _linked(modes, labels, one, other)


def without_shallow(crowd: Crowd, modes: Modes, labels: Tensor) -> tuple[Modes, Tensor]:
    return _linked(modes, labels, *shallow_pairs(crowd, labels).contiguous())


def _dropped(modes: Modes, labels: Tensor, large: Tensor) -> tuple[Modes, Tensor]:
    renamed = large.cumsum(0).sub_(1).masked_fill_(~large, -1)
    return Modes(modes.centres[large], modes.anchors, renamed[modes.anchor_labels]), renamed[labels]


def group_modes(
    crowd: Crowd,
    stops: Climb,
    modes: Modes,
    labels: Tensor,
    least: int | None,
    *,
    merge_shallow: bool,
    cluster_all: bool,
    share: bool,
) -> Modes:
    """``labels`` gives every row's mode, and ``least`` counts rows; None leaves it to the crowd."""
    landscape, labels, masses = crowd.landscape, labels[crowd.rows], crowd.masses
    if least is not None:
        rows = len(landscape.data) if landscape.weights is None else (landscape.weights > 0).sum()
        masses = masses * (rows / masses.sum())
    least = crowd.sizeable if least is None else least
    if least > 1:
        large = _sizes(modes, labels, masses) >= least
        if not cluster_all:
            modes, labels = _dropped(modes, labels, large)
        elif len(small := (~large).nonzero()[:, 0]):
            modes, labels = _restarted(crowd, stops, modes, labels, small, share)
            modes, labels = absorb_small(crowd, modes, labels, masses, least)
    return without_shallow(crowd, modes, labels)[0] if merge_shallow else modes
