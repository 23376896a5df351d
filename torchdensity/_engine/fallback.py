"""Keeping a failure of Triton from failing the call."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import torch

from torchdensity._runtime.progress import warn

_Result = TypeVar("_Result")

# The cause, for each module of loops that has failed on a device. It is not tried there again.
failures: dict[tuple[str, torch.device], str] = {}


def _cause(error: BaseException) -> str:
    # A compile error quotes the kernel's source first, and wraps the error that says why.
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1 if hasattr(error, 'src') else 0][:300]}"


def attempt(
    module: str, device: torch.device, run: Callable[[], _Result], otherwise: Callable[[], _Result]
) -> _Result:
    if (module, device) in failures:
        return otherwise()
    try:
        return run()
    except (torch.OutOfMemoryError, Warning):
        raise  # Neither is Triton's fault, and a smaller batch may succeed.
    except Exception as error:
        cause = _cause(error)
    first = not failures
    failures[module, device] = cause
    if first:
        warn(
            f"Triton failed on {device} ({cause}), so the slower torch back end answers instead. "
            "Run `torchdensity doctor` for details.",
            RuntimeWarning,
        )
    return otherwise()


class Guarded(ModuleType):
    """A module of Triton loops, whose functions fall back on their namesakes in ``spare``.

    With no spare they return None. The loops must leave their arguments as they found them.
    """

    def __init__(
        self, name: str, spare: str | None, device: torch.device, on_spare: Callable[[], None]
    ) -> None:
        super().__init__(name)
        self._spare, self._device, self._on_spare = spare, device, on_spare

    def __getattr__(self, function: str) -> Callable[..., object]:
        if function.startswith("_"):
            raise AttributeError(function)
        setattr(self, function, guarded := functools.partial(self._call, function))
        return guarded

    def _call(self, function: str, *arguments: object, **options: object) -> object:
        def run(module: str) -> object:
            return getattr(importlib.import_module(module), function)(*arguments, **options)

        def otherwise() -> object:
            if self._spare is None:
                return None
            self._on_spare()
            return run(self._spare)

        return attempt(self.__name__, self._device, lambda: run(self.__name__), otherwise)
