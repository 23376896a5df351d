"""The ``doctor`` command."""

import platform
from importlib import metadata, util

import torch

import torchdensity
from torchdensity.cli.self_test import Sizes, run_checks


def _version(package: str) -> str:
    if util.find_spec(package) is None:
        return "not installed"
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # ROCm's Triton has another name.
        return str(__import__(package).__version__)


def describe(device: torch.device) -> list[str]:
    compiler = {"cpu": "numba", "cuda": "triton"}.get(device.type)
    card = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    return [
        f"torchdensity {torchdensity.__version__}, Python {platform.python_version()}, "
        f"{platform.system()} {platform.machine()}",
        ", ".join(f"{name} {_version(name)}" for name in ("torch", "triton", "numba", "numpy")),
        f"device: {device}{card}",
        f"back end: {compiler if compiler and util.find_spec(compiler) else 'torch'}",
    ]


def examine(device: torch.device, sizes: Sizes | None = None) -> bool:
    """Print the versions and each check as it ends, and say whether all passed."""
    print(*describe(device), sep="\n", end="\n\n", flush=True)
    verdicts = []
    for outcome in run_checks(device, sizes):
        print(outcome, flush=True)
        verdicts.append(outcome.passed)
    print(f"\n{sum(verdicts)} of {len(verdicts)} checks passed.")
    return all(verdicts)
