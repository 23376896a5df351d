"""Mean shift from end to end, on a given landscape."""

from typing import NamedTuple

from torch import Tensor

from torchdensity._runtime.progress import progress_bar
from torchdensity.modes.crowd import Crowd
from torchdensity.modes.grouping import group_modes
from torchdensity.modes.landscape import Landscape
from torchdensity.modes.merging import Modes, distinct_modes
from torchdensity.modes.search import Reached, label
from torchdensity.modes.sharing import reach


class Options(NamedTuple):
    by_basin: bool
    cluster_all: bool
    share: bool
    progress: bool
    least: int | None = 1  # rows in a cluster; None leaves it to the data
    merge_shallow: bool = False


class Clusters(NamedTuple):
    modes: Modes
    labels: Tensor
    iterations: int
    unsettled: int


def _reach(landscape: Landscape, seeds: Tensor, options: Options) -> Reached:
    if not options.progress:
        return reach(landscape, seeds, options.share)
    with progress_bar(True, "mean shift", "seeds", len(seeds)) as bar:
        return reach(landscape, seeds, options.share, bar.update)


def find_clusters(landscape: Landscape, seeds: Tensor | None, options: Options) -> Clusters:
    """The modes that the seeds reach, or the rows if there are none, and every row's label."""
    data = landscape.data
    reached = _reach(landscape, data if seeds is None else seeds, options)
    modes, unsettled = distinct_modes(landscape, reached.stops), reached.unsettled
    if not len(modes.centres) and not unsettled:
        raise ValueError(
            "no seed is within reach of the data; widen the bandwidth, or change seeds or min_bin_freq"
        )
    rows = reached if options.by_basin else None
    if options.by_basin and seeds is not None:
        rows = _reach(landscape, data, options)
        unsettled += rows.unsettled
    if len(modes.centres) > 1 and (options.least != 1 or options.merge_shallow):
        modes = group_modes(
            Crowd(landscape), reached.stops, modes, label(landscape, modes, data, rows),
            options.least, merge_shallow=options.merge_shallow, cluster_all=options.cluster_all,
            share=options.share,
        )  # fmt: skip
    labels = label(landscape, modes, data, rows, options.cluster_all)
    return Clusters(modes, labels, reached.stops.iterations, unsettled)


def assign(
    landscape: Landscape, modes: Modes, points: Tensor, options: Options
) -> tuple[Tensor, int]:
    """Labels for other points, and how many of those did not settle."""
    if not options.by_basin:
        return label(landscape, modes, points, None, options.cluster_all), 0
    reached = _reach(landscape, points, options)
    return label(landscape, modes, points, reached, options.cluster_all), reached.unsettled
