"""The points within a radius, in plain torch."""

import itertools

from torchdensity._engine.search import Neighborhoods, RadiusSearch, group_pairs
from torchdensity._engine.torch.distances import tile_limits
from torchdensity._engine.torch.nearest import tile_distances


def within(search: RadiusSearch, order: float) -> Neighborhoods:
    """With squared scaled distances."""
    (batch, count), points = search.reach.shape, search.points.coords.shape[1]
    sets, rows, columns = tile_limits(search.queries.coords, points)
    parts = []
    for b, i in itertools.product(range(0, batch, sets), range(0, count, rows)):
        group, some = slice(b, b + sets), slice(i, i + rows)
        queries, reach = search.queries[group, some], search.reach[group, some, None]
        for j in range(0, points, columns):
            r2 = tile_distances(
                search, group, queries, search.points[group, j : j + columns], order
            )
            member, query, point = (r2 <= reach).nonzero(as_tuple=True)
            parts.append((r2[member, query, point], point + j, (member + b) * count + query + i))
    return group_pairs(parts, (batch, count))
