"""The columns that ``score`` writes, chosen by the verbs that the model offers."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from torchdensity.cli.cells import Array
from torchdensity.cli.models import offers

# A batch's results are held several times over, so many classes mean fewer rows at a time.
_RESULT_CELLS = 2**22


class Request(NamedTuple):
    """The options that add or remove columns."""

    p_value: bool
    probabilities: bool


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


def _answers(model: Any, request: Request) -> Iterator[_Answer]:
    if offers(model, "predict_proba"):
        yield _classes(model, request.probabilities)
    elif offers(model, "trajectories"):
        yield _column("cluster", pa.int64(), model.predict)
    else:
        yield _column("log_density", pa.float64(), model.score_samples)
    if request.p_value:
        if not offers(model, "p_value"):
            raise ValueError(
                f"--p-value needs a kernel or neighbour density, not a {type(model).__name__}"
            )
        yield _column("p_value", pa.float64(), model.p_value)


class Scorer:
    """Turns (M, D) points into a table of M results."""

    def __init__(self, model: Any, request: Request) -> None:
        self.model, self._answers = model, list(_answers(model, request))
        self.schema = pa.schema(field for a in self._answers for field in a.fields.items())
        self.most_rows = max(1, _RESULT_CELLS // len(self.schema))

    def __call__(self, points: Array) -> pa.Table:
        if len(points) == 0:
            return self.schema.empty_table()
        points = points[:, 0] if self.model._flat else points
        columns = [column for answer in self._answers for column in answer.compute(points)]
        return pa.table(columns, self.schema.names).cast(self.schema)
