"""The columns that ``score`` writes, chosen by the verbs that the model offers."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from torchdensity.cli.cells import Array
from torchdensity.cli.models import feature_names, offers

# A batch's results are held several times over, so many classes mean fewer rows at a time.
_RESULT_CELLS = 2**22


class Request(NamedTuple):
    """The options that add or remove columns."""

    p_value: bool
    probabilities: bool
    quantiles: list[float]
    explain: bool


class _Answer(NamedTuple):
    fields: dict[str, pa.DataType]
    compute: Callable[[Array], list[Array | pa.Array]]


def _column(name: str, kind: pa.DataType, verb: Callable[[Array], Array]) -> _Answer:
    return _Answer({name: kind}, lambda points: [verb(points)])


def _classes(model: Any, probabilities: bool) -> _Answer:
    classes = model.classes_.tolist()
    try:
        labels = pa.array(classes)
    except pa.ArrowException:
        labels = pa.array(map(str, classes))
    position = {label: index for index, label in enumerate(classes)}

    def predicted(points: Array) -> list[int]:
        return [position[label] for label in model.predict(points).tolist()]

    def with_probabilities(points: Array) -> list[Array | pa.Array]:
        shares = model.predict_proba(points)
        winners = shares.argmax(1)
        # Only ties are put to predict, which would otherwise repeat the whole search.
        if (tied := (shares >= shares.max(1, keepdims=True) - 1e-5).sum(1) != 1).any():
            winners[tied] = predicted(points[tied])
        return [labels.take(winners), *np.ascontiguousarray(shares.T, np.float64)]

    if not probabilities:
        return _column("class", labels.type, lambda points: labels.take(predicted(points)))
    names = (f"probability_{label}" for label in classes)
    return _Answer({"class": labels.type} | dict.fromkeys(names, pa.float64()), with_probabilities)


def _predictions(model: Any) -> _Answer:
    outputs = model.targets_.shape[1]
    names = [f"prediction_{name}" for name in model.target_names_in_ or range(1, outputs + 1)]
    return _Answer(
        dict.fromkeys(names if outputs > 1 else ["prediction"], pa.float64()),
        lambda points: list(model.predict(points).reshape(len(points), -1).T),
    )


def _quantiles(model: Any, shares: list[float]) -> _Answer:
    return _Answer(
        {f"quantile_{share}": pa.float64() for share in shares},
        lambda points: list(model.quantile(points, shares).numpy(force=True).T),
    )


def _outliers(model: Any) -> _Answer:
    def compute(points: Array) -> list[Array | pa.Array]:
        scores = model(points)
        # Asking p_value and predict would search for the neighbours twice more.
        p_values = model._calibration().ranking.p_values(scores)
        return [c.numpy(force=True) for c in (scores, p_values, scores < model.offset_)]

    return _Answer({"score": pa.float64(), "p_value": pa.float64(), "outlier": pa.bool_()}, compute)


def _explanations(model: Any) -> _Answer:
    names = pa.array(feature_names(model) or [str(n + 1) for n in range(model.n_features_in_)])

    def compute(points: Array) -> list[Array | pa.Array]:
        shares, expected, _ = model.explain(points, 1)
        oddest = shares.argmax(1)
        return [names.take(oddest), expected[np.arange(len(oddest)), oddest]]

    return _Answer({"oddest_column": pa.string(), "expected_value": pa.float64()}, compute)


def _require(model: Any, verb: str, option: str, kind: str) -> None:
    if not offers(model, verb):
        raise ValueError(f"--{option} needs {kind}, not a {type(model).__name__}")


def _answers(model: Any, request: Request) -> Iterator[_Answer]:
    detects = model._estimator_kind == "outlier_detector"
    if detects:
        yield _outliers(model)
    elif offers(model, "predict_proba"):
        yield _classes(model, request.probabilities)
    elif offers(model, "target_names_in_"):
        yield _predictions(model)
    elif offers(model, "trajectories"):
        yield _column("cluster", pa.int64(), model.predict)
    else:
        yield _column("log_density", pa.float64(), model.score_samples)
    if request.p_value and not detects:
        _require(model, "p_value", "p-value", "a kernel or neighbour density")
        yield _column("p_value", pa.float64(), model.p_value)
    if request.explain:
        _require(model, "explain", "explain", "an outlier detector")
        yield _explanations(model)
    if request.quantiles:
        _require(model, "quantile", "quantiles", "a conditional density")
        yield _quantiles(model, request.quantiles)


class Scorer:
    """Turns M rows into a table of M results. A row is the features, then any ``targets``."""

    def __init__(self, model: Any, request: Request, targets: int) -> None:
        self.model, self._answers = model, list(_answers(model, request))
        fields = [field for answer in self._answers for field in answer.fields.items()]
        if targets:
            _require(model, "quantile", "target", "a conditional density")
            fields.append(("log_density", pa.float64()))
        self.schema, self.most_rows = pa.schema(fields), max(1, _RESULT_CELLS // len(fields))

    @torch.no_grad()
    def __call__(self, rows: Array) -> pa.Table:
        if len(rows) == 0:
            return self.schema.empty_table()
        points, targets = np.hsplit(rows, [self.model.n_features_in_])
        points = self.model._as_query(points)
        columns = [column for answer in self._answers for column in answer.compute(points)]
        if targets.size:
            scores = self.model.log_prob(
                targets[:, 0] if targets.shape[1] == 1 else targets, points
            )
            columns.append(pa.array(scores.numpy(force=True), from_pandas=True))
        return pa.table(columns, self.schema.names).cast(self.schema)
