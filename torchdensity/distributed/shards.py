"""What sharded estimators share: checking that the ranks' shards and queries belong together."""

import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchdensity._runtime.categorical import Categories
from torchdensity._runtime.labels import distinct, object_array
from torchdensity.distributed.peers import Peers
from torchdensity.estimators.base import Estimator, NotFittedError


class Shard(NamedTuple):
    points: Tensor | None  # None on a rank with no rows
    sizes: list[int]  # of every rank's
    dtype: torch.dtype  # the widest on any rank
    facts: dict[str, Any]  # about the columns


class Queries(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    checksum: int  # of up to 2,048 rows: enough to catch ranks that each drew their own


class Sharded:
    """Fitted to a shard on every rank. The estimator gives the arguments, and is left unfitted."""

    shard_sizes_: list[int]

    def __init__(self, estimator: Estimator, group: dist.ProcessGroup | None = None) -> None:
        self.estimator, self.group = estimator, group

    def _read_shard(self, peers: Peers, X: Any) -> Shard:
        reader = self._fresh()
        read = getattr(reader, "_fit_points", reader._training_points)
        points, facts = peers.each(lambda: read(X) if len(X) else (None, None))
        arguments = {
            name: _comparable(value) for name, value in self.estimator.get_params().items()
        }
        peers.agreed(arguments | {"progress": None}, "the estimator's arguments")
        found = peers.facts(facts and facts["_categories"])
        kinds = facts and facts | {"_categories": [bool(c) for c in facts["_categories"] or ()]}
        if (facts := peers.agreed(kinds, "the columns of X")) is None:
            raise ValueError("X is empty on every rank; it needs at least one row")
        facts["_categories"] = peers.each(lambda: _all_categories(found))
        if facts["_categories"] is not None:
            reader._commit(reader._placement.device if points is None else points.device, **facts)
            points = peers.each(lambda: reader._training_points(X, True)[0] if len(X) else None)
        shards = peers.facts((0, None) if points is None else (len(points), points.dtype))
        dtype = torch.float64 if any(t == torch.float64 for _, t in shards) else torch.float32
        return Shard(points, [size for size, _ in shards], dtype, facts)

    def _fresh(self, **changes: Any) -> Any:
        """A new estimator with the same arguments, moved to wherever that one was."""
        fresh = type(self.estimator)(**self.estimator.get_params() | changes)
        return fresh.to(self.estimator._placement.device) if self.estimator._moved else fresh

    def _fitted_peers(self) -> Peers:
        if not hasattr(self, "shard_sizes_"):
            raise NotFittedError(f"this {type(self).__name__} is not fitted; call fit(X) first")
        return Peers(self.group)


def _all_categories(found: list[Categories | None]) -> Categories | None:
    columns = zip(*filter(None, found), strict=True)
    joined = (object_array([c for known in column for c in known or ()]) for column in columns)
    return [distinct(each, "X")[0].tolist() or None for each in joined] or None


def _comparable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else "code" if callable(value) else value


def common_queries(peers: Peers, reader: Estimator | None, X: Any) -> Queries:
    """What every rank with a ``reader`` makes of its queries, which must be the same."""

    def summarise() -> Queries | None:
        if reader is None:
            return None
        query, shape = reader._query_points(X)
        sample = query[:: max(1, len(query) // 1024)].numpy(force=True)
        return Queries(shape, query.dtype, zlib.crc32(sample.tobytes()))

    common = peers.agreed(peers.each(summarise), "the queries")
    assert common is not None
    return common
