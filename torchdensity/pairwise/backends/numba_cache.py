"""Compiling loops on first use, and keeping them on disk."""

import contextlib
import functools
import hashlib
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

from torchdensity import kernels

# Sums may be reordered to vectorise; blanket fastmath would also assume there are no infinities.
REORDERABLE = {"reassoc", "contract", "nsz"}
# No loop allocates, so none needs Numba's reference counting.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}


def _source_digest() -> str:
    here = Path(__file__).parent
    sources = [*sorted(here.glob("numba_*.py")), here.parent / "problem.py", Path(kernels.__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:10]


_DIGEST = _source_digest()


class _QuickCache(FunctionCache):
    """Loads machine code without first importing all of Numba's compiler, which takes half a second."""

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        return self._load_overload(signature, target_context)

    @functools.cached_property
    def saved_signatures(self) -> list[Any]:
        return [key[0] for key in self._cache_file._load_index()]


def is_compiled(loop: Any, itemsize: int) -> bool:
    """Whether an entry is in memory or on disk for the float type of its ``scale`` argument."""
    at = loop.py_func.__code__.co_varnames.index("scale")
    known = [*loop.overloads, *getattr(loop._cache, "saved_signatures", ())]
    return any(signature[at].dtype.bitwidth == 8 * itemsize for signature in known)


def _cached(function: Callable[..., Any], variant: str, **options: Any) -> Any:
    # Numba watches only the function's own file, and files entries under its name. So the name
    # carries the variant, and a digest of every file whose code is compiled in.
    function.__qualname__ = f"{function.__name__}_{variant}_{_DIGEST}"
    compiled = numba.njit(**_OPTIONS, **options)(function)
    # With no writable folder, as in a read-only container, each process compiles for itself.
    with contextlib.suppress(RuntimeError):
        compiled._cache = _QuickCache(function)
    return compiled


def entry(function: Callable[..., Any], variant: str = "", **options: Any) -> Any:
    """A loop that Python calls; it releases the GIL."""
    return _cached(function, variant, nogil=True, no_cfunc_wrapper=True, **options)


def inner(function: Callable[..., Any], **options: Any) -> Any:
    """A loop that only other compiled loops call."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS, **options)(
        function
    )


def stage(function: Any, variant: str, arguments: tuple[Any, ...], **scope: Any) -> Any:
    """Compile a small loop that others reach through ``.address``, so they compile once for all variants.

    ``scope`` replaces globals of the function; Numba cannot cache a closure over compiled code.
    """
    compiled = _cached(specialise(function, **scope), variant, no_cpython_wrapper=True)
    signature = numba.types.intp(*arguments)
    compiled.compile(signature)
    return numba.types.CompileResultWAP(compiled.overloads[arguments])


def specialise(function: Any, **scope: Any) -> Any:
    """A copy of the function that sees other globals."""
    return types.FunctionType(function.__code__, function.__globals__ | scope, function.__name__)
