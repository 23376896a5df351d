"""Where lattices are worth putting, and how fine, judged by estimated cost."""

import math
from typing import NamedTuple

import numpy as np

from torchdensity._engine.lattice.design import WIDEST_WINDOW, Array, Speeds, Stencil
from torchdensity._engine.lattice.source import Band, Rung, Source, grown

_COVERED_SHARES = (1.0, 0.998, 0.99, 0.97, 0.9, 0.7, 0.4, 0.2, 0.08)
# How far the variances in one level may differ. Fewer levels mean wider windows.
_LEVEL_SPANS = (0.1, 0.3, 0.8, 3.1)
_MARGIN = 6.0
# Lets a query on the edge of a site's box, however it is rounded, see every band.
_OVERLAP = 1e-3


class Level(NamedTuple):
    rows: slice
    least: float  # variance, in the band's unit
    width: int  # of the spreading window


class Recipe(NamedTuple):
    """One way to put a band on a lattice."""

    stencil: Stencil
    levels: list[Level]
    width: int  # of the gathering window
    spreading: float  # seconds, for all the points
    gathering: float  # for one query


class Plot(NamedTuple):
    """One band's lattice. Boxes are (2, D), in bandwidths from the source's origin."""

    band: Band
    recipe: Recipe
    seen: Array  # queries in here read it
    covered: Array  # points in here are spread


class Site(NamedTuple):
    """Queries in the first plot's ``seen`` box get every point that matters, but for ``left_out``."""

    plots: list[Plot]
    left_out: list[Band]  # for the exact path


def _merged(rungs: list[Rung], span: float) -> list[Rung]:
    levels = [rungs[0]]
    for rung in rungs[1:]:
        if rung.most - levels[-1].least <= span:
            levels[-1] = levels[-1]._replace(stop=rung.stop, most=rung.most)
        else:
            levels.append(rung)
    return levels


def _recipes(band: Band, choices: list[Stencil], speeds: Speeds) -> list[Recipe]:
    def seconds(width: int) -> float:
        taps = width ** (band.extent.shape[1] - 1) * (width + speeds.spare_taps)
        return taps * speeds.tap + speeds.point

    found = []
    for runs in {tuple(_merged(band.rungs, span)) for span in _LEVEL_SPANS}:
        for stencil in choices:
            a = stencil.variance
            levels = [
                Level(slice(start, stop), least, stencil.width(a + most - least, most))
                for start, stop, least, most in runs
            ]
            width = max(stencil.width(a, variance) for variance in (1, runs[-1].most))
            if max(level.width for level in levels) <= WIDEST_WINDOW:
                spreading = sum((rows.stop - rows.start) * seconds(w) for rows, _, w in levels)
                found.append(Recipe(stencil, levels, width, spreading, seconds(width)))
    return found


def _overlap(one: Array, other: Array) -> Array | None:
    box = np.array([np.maximum(one[0], other[0]), np.minimum(one[1], other[1])])
    return box if (box[0] <= box[1]).all() else None


def _cheapest_plot(
    band: Band, recipes: list[Recipe], seen: Array, covered: Array, reads: float, speeds: Speeds
) -> tuple[float, Plot | None]:
    sides = (np.maximum(seen[1], covered[1]) - np.minimum(seen[0], covered[0])) / band.unit
    best: tuple[float, Plot | None] = math.inf, None
    for recipe in recipes if sides.max() <= speeds.longest_side else ():
        spacing, levels = recipe.stencil.spacing, len(recipe.levels)
        nodes = math.prod(side / spacing + recipe.levels[0].width + 4 for side in sides.tolist())
        smoothing = levels * (speeds.fixed / 8 + nodes * len(sides) * speeds.node)
        cost = smoothing + recipe.spreading + reads * recipe.gathering
        if nodes * min(levels, 2) <= speeds.most_nodes and cost < best[0]:
            best = cost, Plot(band, recipe, seen, covered)
    return best


def _boxes(queries: Array, source: Source) -> list[Array]:
    """Candidates grow around a central query, so outliers and heavy tails are simply left out."""
    reached = np.array([band.reached(_MARGIN) for band in source.bands])
    whole = np.array([reached[:, 0].min(0), reached[:, 1].max(0)])
    middle = queries[np.abs(queries - np.median(queries, 0)).max(1).argmin()]
    ordered = queries[np.argsort(np.abs(queries - middle).max(1))]
    margin, boxes = _MARGIN * source.bands[int(np.median(source.sample_bands))].widest, [whole]
    for share in _COVERED_SHARES:
        inner = ordered[: math.ceil(share * len(ordered))]
        boxes.append(np.clip(grown(np.array([inner.min(0), inner.max(0)]), margin), *whole))
    return boxes


def _visited(queries: Array, source: Source, reach: float) -> Array:
    """For each band, the points that the exact path would visit for a typical query."""
    points, places = source.sample[:256], source.sample_bands[:256]
    r2 = sum((q[:, None] - x) ** 2 for q, x in zip(queries[:128].T, points.T, strict=True))
    widths = np.array([band.widest for band in source.bands])[places]
    shares = np.mean(r2 < (reach * widths) ** 2, axis=0) / len(points)
    return np.bincount(places, shares, len(source.bands)) * source.bands[-1].rows.stop


def choose_site(
    queries: Array, count: int, source: Source, choices: list[Stencil], speeds: Speeds
) -> Site | None:
    """The lattices that save the most time for ``count`` such queries; None if none save any."""
    dim, bands, reach = queries.shape[1], source.bands, choices[0].reach
    visited = _visited(queries, source, reach - 2) * speeds.pair
    entering = 500 * dim * speeds.pair + speeds.sort
    recipes = [_recipes(band, choices, speeds) for band in bands]
    best, saving = None, 0.0
    for number, box in enumerate(_boxes(queries, source)):
        served = ((queries >= box[0]) & (queries <= box[1])).all(1).mean()
        reads, options = served * count, list[tuple[float, Plot | None, float, Band]]()
        for place in reversed(range(len(bands))):
            band = bands[place]
            covered = _overlap(grown(box, reach * band.widest), band.extent)
            seen = _overlap(grown(box, _OVERLAP * band.unit), band.reached(reach))
            if covered is None or seen is None:
                continue
            # The widest band spans the whole box, and so tells which queries lie inside.
            seen = seen if options else box
            cost, plot = _cheapest_plot(band, recipes[place], seen, covered, reads, speeds)
            sorting = (band.rows.stop - band.rows.start) * speeds.sort
            options.append((cost, plot, reads * visited[place] + sorting, band))
        # The exact path has to sort all the points as soon as it gets more than a few queries.
        gain = reads * (visited.sum() + entering) - speeds.fixed
        gain += bands[-1].rows.stop * speeds.sort * (number == 0 and served > 0.99)
        for mixed in (False, True) if options else ():
            site, left = Site([], []), gain - mixed * reads * entering
            for cost, plot, by_pairs, band in options:
                if mixed and site.plots and by_pairs < cost:
                    site.left_out.append(band)
                    left -= by_pairs
                else:
                    site.plots.extend([plot] if plot else [])
                    left -= cost
            if left > saving:
                best, saving = site, left
        if best is not None and number == 0 and served > 0.99 and gain - saving < 2 * speeds.fixed:
            break  # Looking further would cost more than it could save.
    return best
