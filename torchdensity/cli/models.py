"""From options to an estimator on a device, and from an estimator to columns of results."""

import os
import sys
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

import torchdensity
from torchdensity.cli.options import ARGUMENT_HELP, ESTIMATORS, read_value


def choose_device(name: str | None) -> torch.device:
    """Under torchrun, plain "cuda" is the process's own GPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name.lower())
    except RuntimeError:
        raise ValueError(f"--device {name} is not a device; use cpu, cuda or cuda:N") from None
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = (
        torch.accelerator.device_count() if getattr(accelerator, "type", "") == device.type else 0
    )
    index = int(os.getenv("LOCAL_RANK", "0")) if device.index is None else device.index
    if index >= count:
        raise ValueError(
            f"--device {device.type}:{index} is not available: torch finds {count} such devices; "
            "use --device cpu"
        )
    return torch.device(device.type, index)


def take_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the constructor's arguments from a command's options."""
    given = {name: options.pop(name, None) for name in ARGUMENT_HELP}
    named = {name: read_value(value) for name, value in given.items() if value is not None}
    return named | options.pop("settings")


def build(estimator: str, arguments: dict[str, Any], device: str | None) -> Any:
    model = getattr(torchdensity, ESTIMATORS[estimator])()
    accepted = model.get_params()
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if name not in accepted:
            choices = ", ".join(accepted).replace("_", "-")
            raise ValueError(f"the estimator {estimator} takes no {flag}; it takes {choices}")
        # Any word, "no" included, would count as true.
        if isinstance(accepted[name], bool) and value not in (True, False):
            raise ValueError(f"{flag} must be true or false, got {value!r}")
    shown = {"progress": sys.stderr.isatty()} if "progress" in accepted else {}
    return model.set_params(**shown | arguments).to(choose_device(device))


def is_classifier(model: Any) -> bool:
    return hasattr(type(model), "predict_proba")


class Scorer:
    """A model's answers: first as one matrix, which processes can exchange, then as named columns."""

    def __init__(self, model: Any, p_value: bool = False) -> None:
        if p_value and not hasattr(type(model), "p_value"):
            raise ValueError(
                f"--p-value needs a kernel or neighbour density, not a {type(model).__name__}"
            )
        self.model = model
        self.classes: list[Any] = []
        if is_classifier(model):
            self.classes = model.classes_.tolist()
            self.names = ["class", *(f"probability_{label}" for label in self.classes)]
        elif hasattr(type(model), "predict"):
            self.names = ["cluster"]
        else:
            self.names = ["log_density", "p_value"] if p_value else ["log_density"]

    def __call__(self, points: Tensor) -> Tensor:
        """(M, D) -> (M, len(names)) in float64 on the CPU, with a class as its position."""
        if len(points) == 0:
            return torch.empty(0, len(self.names), dtype=torch.float64)
        if self.model._flat:
            points = points[:, 0]
        if self.classes:
            probabilities = self.model.predict_proba(points).cpu()
            columns = [self._winners(points, probabilities), *probabilities.T]
        elif self.names == ["cluster"]:
            columns = [self.model.predict(points)]
        else:
            columns = [self.model.score_samples(points)]
            columns += [self.model.p_value(points)] if "p_value" in self.names else []
        return torch.stack([column.cpu().double() for column in columns], 1)

    def _winners(self, points: Tensor, probabilities: Tensor) -> Tensor:
        """Only ties are put to ``predict``, which would otherwise repeat the whole search."""
        best, winners = probabilities.max(1)
        tied = (probabilities >= best[:, None] - 1e-5).sum(1) != 1
        if tied.any():
            position = {label: index for index, label in enumerate(self.classes)}
            labels = self.model.predict(points.cpu()[tied].numpy()).tolist()
            winners[tied] = torch.tensor([position[label] for label in labels])
        return winners

    def columns(self, results: np.ndarray, complete: np.ndarray) -> list[Any]:
        """The results of the complete rows, spread among nulls for the others."""
        missing = None if complete.all() else ~complete
        if missing is not None:
            scored, results = results, np.zeros((len(complete), len(self.names)))
            results[complete] = scored
        columns = [pa.array(values, mask=missing) for values in results.T]
        if self.classes:
            columns[0] = pa.array(self.classes).take(columns[0].cast(pa.int64()))
        elif self.names == ["cluster"]:
            columns[0] = columns[0].cast(pa.int64())
        return columns
