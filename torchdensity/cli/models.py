"""From options to an estimator on a device."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import torch

import torchdensity
from torchdensity.cli.options import ESTIMATORS
from torchdensity.estimators.base import Estimator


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


def build(estimator: str, arguments: Mapping[str, Any], device: str | None) -> Estimator:
    model: Estimator = getattr(torchdensity, ESTIMATORS[estimator])()
    accepted = model.get_params()
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if name not in accepted:
            choices = ", ".join(accepted).replace("_", "-")
            raise ValueError(f"the estimator {estimator} takes no {flag}; it takes {choices}")
        # Any word, "no" included, would count as true.
        switch = isinstance(accepted[name], bool) or name in ("adaptive", "warp")
        if switch and isinstance(value, str):
            raise ValueError(f"{flag} must be true or false, got {value!r}")
    shown = {"progress": sys.stderr.isatty()} if "progress" in accepted else {}
    return model.set_params(**shown | dict(arguments)).to(choose_device(device))


def offers(model: Estimator, verb: str) -> bool:
    return hasattr(type(model), verb)


def feature_names(model: Estimator) -> list[str] | None:
    names = getattr(model, "feature_names_in_", None)
    return None if names is None else [str(name) for name in names]
