"""Compiling loops on first use, and keeping them on disk."""

import hashlib
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from torchdensity import kernels

# Sums may be reordered to vectorise; blanket fastmath would also assume there are no infinities.
REORDERABLE = {"reassoc", "contract", "nsz"}
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}


def _source_digest() -> str:
    here = Path(__file__).parent
    sources = [*sorted(here.glob("numba_*.py")), here.parent / "problem.py", Path(kernels.__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:10]


_DIGEST = _source_digest()


def inner(function: Callable[..., Any], **options: Any) -> Any:
    """A loop that only other compiled loops call."""
    return numba.njit(no_cpython_wrapper=True, _nrt=False, **_OPTIONS, **options)(function)


def entry(function: Callable[..., Any], variant: str = "", **options: Any) -> Any:
    """A loop that Python calls: it releases the GIL and is cached on disk.

    Numba's cache watches only the function's own file and files entries under its name. So the
    name carries the variant, and a digest of every file whose code is compiled in.
    """
    function.__qualname__ = f"{function.__name__}_{variant}_{_DIGEST}"
    compiled = numba.njit(nogil=True, **_OPTIONS, **options)(function)
    try:
        compiled.enable_caching()
    except RuntimeError:
        pass  # No writable cache folder, as in a read-only container: compile once per process.
    return compiled


def specialise(function: Any, scope: dict[str, Any]) -> Any:
    """A copy that sees other globals. A closure would do, but Numba cannot cache one over loops."""
    return types.FunctionType(function.__code__, function.__globals__ | scope, function.__name__)
