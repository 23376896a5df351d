"""From seeds to the places where they stop, and from those to labels."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity.modes.climbing import climb, polish
from torchdensity.modes.landscape import Climb, Landscape
from torchdensity.modes.merging import Modes, closest, suppress

# In bandwidths: end points this near share one polish.
SAME_END = 0.05


class Reached(NamedTuple):
    """Where many points end, with each shared end listed once."""

    stops: Climb
    stop_of: Tensor  # for each point

    @property
    def unsettled(self) -> int:
        settled = self.stops.settled
        return 0 if settled.all() else int((~settled)[self.stop_of].sum())


def joined(parts: Sequence[Climb]) -> Climb:
    ends, strength, settled, iterations = zip(*parts, strict=True)
    return Climb(torch.cat(ends), torch.cat(strength), torch.cat(settled), max(iterations))


def finish(landscape: Landscape, stops: Climb) -> Reached:
    """For a smooth kernel, the climbs go on to true maxima."""
    stop_of = torch.arange(len(stops.ends), device=stops.ends.device)
    if landscape.flat:
        return Reached(stops, stop_of)
    stops, usable = stops._replace(ends=stops.ends.to(landscape.wide)), stops.usable
    good, bad = usable.nonzero()[:, 0], (~usable).nonzero()[:, 0]
    if not len(good):
        return Reached(stops, stop_of)
    scaled = landscape.scaled(stops.ends[good])
    members = suppress(scaled, SAME_END)
    polished = polish(landscape, stops.ends[good[members]])._replace(iterations=stops.iterations)
    stop_of[good] = closest(scaled, scaled[members])[1]
    if not len(bad):
        return Reached(polished, stop_of)
    stop_of[bad] = len(members) + torch.arange(len(bad), device=bad.device)
    others = Climb(stops.ends[bad], stops.strength[bad], stops.settled[bad], 0)
    return Reached(joined([polished, others]), stop_of)


def climb_in_full(
    landscape: Landscape, seeds: Tensor, done: Callable[[int], object] | None = None
) -> Reached:
    return finish(landscape, climb(landscape, seeds, landscape.limit, done))


def label(
    landscape: Landscape,
    modes: Modes,
    points: Tensor,
    reached: Reached | None,
    cluster_all: bool = True,
) -> Tensor:
    """By the mode nearest to each point's end if ``reached`` is given, else to the point itself."""
    if not len(modes.anchors):
        return torch.full((len(points),), -1, device=points.device)
    anchors = landscape.scaled(modes.anchors)
    places = points if reached is None else reached.stops.ends
    distances, rows = closest(landscape.scaled(places), anchors)
    labels = modes.anchor_labels.index_select(0, rows)
    if not cluster_all:
        labels[distances > 1] = -1
    if reached is None:
        return labels
    if cluster_all:
        return labels[reached.stop_of]
    labels = labels.masked_fill(~reached.stops.settled, -1)[reached.stop_of]
    return labels.masked_fill(closest(landscape.scaled(points), anchors)[0] > 1, -1)
