"""Finding unusual rows, with no scaling or tuning."""

import numbers
import warnings
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchdensity._model.remoteness import (
    Columns,
    Level,
    Scales,
    measure_columns,
    plan_levels,
    usual_distances,
)
from torchdensity._runtime.arguments import as_generator, check_count
from torchdensity._runtime.tensors import cast, check_points
from torchdensity.estimators.base import fitting, like_input
from torchdensity.estimators.calibration import Calibrated, Calibration, Ranking, few_copies
from torchdensity.estimators.row_index import EqualRows

_LOWEST_SCORE = -99.0
_EXPLAINED_ELEMENTS = 2**22


class Explanation(NamedTuple):
    """Why rows score as they do. Columns are in the order of ``fit``."""

    shares: Any  # (..., D): each column's share of the squared distance that decided the score
    expected: Any  # (..., D): the mean of the training rows at that distance
    neighbors: Any  # (..., K): the nearest training rows, other than the row and its few copies


def _score(distances: Tensor, median: Tensor, spread: Tensor) -> Tensor:
    excess = ((distances - median) / spread).amax(1).to(distances.dtype)
    return excess.asinh().neg_().clamp_min_(_LOWEST_SCORE)


class OutlierDetector(Calibrated):
    """Flags the rows that lie unusually far from the training data, which may itself hold outliers.

    With d_k the distance to the k-th neighbour in standardised columns, the score is
    -asinh(max_k (d_k - median_k) / spread_k), for k from 1 to N / 8. So a small clump of outliers
    stands out as a single one does. A training row is scored without itself and its few copies.

    Args:
        alpha: ``predict`` flags p-values below this, which is the share of fresh, ordinary rows
            that it flags. ``set_params(alpha=...)`` needs no new fit.
        random_state: seeds the samples in which distant neighbours are found.

    >>> X = torch.cat([torch.randn(500, 3), torch.full((2, 3), 9.0)])
    >>> OutlierDetector().fit_predict(X)[-2:]
    tensor([-1, -1])
    """

    _estimator_kind = "outlier_detector"
    _tensors = ("data_", "scores_", "center_", "scale_", "_sample", "_groups", "_median", "_spread")
    _facts = ("_levels",)

    alpha: float
    random_state: Any
    scores_: Tensor  # of the training rows
    center_: Tensor
    scale_: Tensor  # zero for a constant column
    _sample: Tensor
    _groups: Tensor
    _median: Tensor
    _spread: Tensor
    _levels: list[list[Any]]

    def __init__(self, alpha: float = 0.01, random_state: Any = 0, **ignored: Any) -> None:
        super().__init__(ignored, alpha=alpha, random_state=random_state)

    def _level(self) -> float:
        if not isinstance(self.alpha, numbers.Real) or not 0 < float(self.alpha) < 1:
            raise ValueError(f"alpha must lie strictly between 0 and 1, got {self.alpha!r}")
        return float(self.alpha)

    @fitting
    def fit(self, X: Any, y: Any = None) -> Self:
        """Copy (N, D) or (N,) data, and score each row against the others; ``y`` is ignored."""
        self._level()
        data, facts = self._training_points(X)
        if (count := len(data)) < 2:
            raise ValueError("X needs at least two rows to compare (n_samples = 1)")
        data, columns = data.clone(memory_format=torch.contiguous_format), measure_columns(data)
        leaders = EqualRows(data).copies()
        sizes = leaders.bincount()[leaders]
        few = sizes <= min(few_copies(count), count - 1)
        groups = leaders.where(few, torch.arange(count, device=data.device))
        levels = plan_levels(count, count - int(sizes.where(few, 1).max()))
        generator = as_generator(None, torch.device("cpu"), self.random_state)
        if generator is None:
            generator = torch.Generator()
            generator.seed()
        sample = torch.randperm(count, generator=generator, device=generator.device)
        sample = sample[: levels[1].size if len(levels) > 1 else 0].to(data.device, copy=True)
        points = columns.standardise(data, count, torch.finfo(data.dtype).eps)
        scales = Scales(points, sample, groups, levels)
        distances = scales.distances(points, groups)
        median, spread = usual_distances(distances)
        self._commit(
            data.device,
            data_=data,
            scores_=_score(distances, median, spread)[leaders],
            center_=columns.centre,
            scale_=columns.width,
            _sample=sample,
            _groups=groups,
            _median=median,
            _spread=spread,
            _levels=[list(level) for level in levels],
            **facts,
        )
        self._remember(data.dtype, scales)
        return self

    def _standardised(self, points: Tensor) -> Tensor:
        # The distances' type is the one that the data was fitted in.
        eps = max(torch.finfo(x.dtype).eps for x in (points, self.data_, self._median))
        return Columns(self.center_, self.scale_).standardise(points, len(self.data_), eps)

    def _scales(self, dtype: torch.dtype) -> Scales:
        def build(_: bool) -> Scales:
            points = self._standardised(cast(self.data_, dtype))
            return Scales(points, self._sample, self._groups, [Level(*v) for v in self._levels])

        return self._cached(dtype, build)

    def _in_space(self, query: Tensor) -> tuple[Tensor, Scales]:
        dtype = torch.promote_types(query.dtype, self.data_.dtype)
        return self._standardised(cast(query, dtype)), self._scales(dtype)

    def _calibrate(self, _: bool) -> Calibration:
        scores = cast(self.scores_, torch.promote_types(self.data_.dtype, torch.float32))
        return Calibration(EqualRows(self.data_), scores, Ranking.of(scores, None, None))

    def _fresh_scores(self, query: Tensor) -> Tensor:
        points, scales = self._in_space(query)
        return _score(scales.distances(points, None), self._median, self._spread)

    def forward(self, X: Any) -> Tensor:
        """Scores, (..., D) -> (...), without gradients; higher is more typical."""
        self._require_fitted()
        scores, shape = self._honest_scores(X, self._calibration())
        return scores.reshape(shape)

    def score_samples(self, X: Any) -> Any:
        """Higher is more typical, and the median row is near 0; NumPy unless ``X`` is a tensor."""
        return like_input(self(X), X)

    @property
    def offset_(self) -> float:
        """The lowest score whose p-value reaches ``alpha``."""
        self._require_fitted()
        ranking = self._calibration().ranking
        flagged = int((ranking.shares < self._level()).sum())
        return float(ranking.scores[flagged - 1]) if flagged else _LOWEST_SCORE

    def decision_function(self, X: Any) -> Any:
        """``score_samples(X) - offset_``: negative for outliers."""
        return like_input(self(X) - self.offset_, X)

    def predict(self, X: Any) -> Any:
        """-1 where the p-value is below ``alpha``, and 1 elsewhere; NumPy unless ``X`` is a tensor."""
        query, shape = self._query_points(X)
        check_points(query, "X")
        if self._level() <= 1 / (len(self.data_) + 1):
            warnings.warn(
                f"with {len(self.data_)} training rows no p-value is below alpha={self.alpha}, so "
                "nothing is flagged; raise alpha, or rank the rows by score_samples",
                stacklevel=2,
            )
        flagged = self(self._as_query(query)) < self.offset_
        return like_input((1 - 2 * flagged.long()).reshape(shape), X)

    def fit_predict(self, X: Any, y: Any = None) -> Any:
        """Find the outliers in ``X`` itself."""
        return self.fit(X).predict(X)

    @torch.no_grad()
    def explain(self, X: Any, n_neighbors: int = 5) -> Explanation:
        """Which columns make each row odd, what was expected in them, and which rows are nearest."""
        query, shape = self._query_points(X)
        check_points(query, "X")
        own = self._calibration().rows.find(query)
        exclude = self._groups[own].where(own >= 0, -1)
        points, scales = self._in_space(query)
        deciding = ((scales.distances(points, exclude) - self._median) / self._spread).argmax(1)
        shares, expected = torch.empty_like(points), torch.empty_like(points)
        pairs = [(n, rank) for n, level in enumerate(scales.levels) for rank in level.ranks]
        for scale, (level, rank) in enumerate(pairs):
            step = _EXPLAINED_ELEMENTS // (rank * points.shape[1]) + 1
            for part in (deciding == scale).nonzero()[:, 0].split(step):
                # The nearer half may be outliers of the same clump.
                rows = scales.search(level, points[part], rank, exclude[part]).rows[:, rank // 2 :]
                shares[part] = (scales.points[rows] - points[part, None]).square().mean(1)
                expected[part] = cast(self.data_[rows], points.dtype).mean(1)
        shares /= shares.sum(1, keepdim=True).clamp_min(torch.finfo(shares.dtype).tiny)
        available = len(self.data_) - int(self._groups.bincount().max())
        k = min(check_count(n_neighbors, "n_neighbors"), available)
        parts = (shares, expected, scales.search(0, points, k, exclude).rows)
        return Explanation(*(like_input(p.reshape(*shape, p.shape[1]), X) for p in parts))
