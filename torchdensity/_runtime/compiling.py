"""Compiling loops and keeping them on disk: every use of Numba's private interfaces.

If one of them goes, loading a loop fails, and the torch back end answers after one warning.
"""

import pickle
import types
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
from numba.core import cgutils as cgutils
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from torchdensity._runtime import code_store

# Numba infers the types inside a compiled loop, and Python's checker cannot name them.
Jit: TypeAlias = Any

# Sums may be reordered to vectorise; blanket fastmath would also assume there are no infinities.
REORDERABLE = {"reassoc", "contract", "nsz"}
# No loop allocates, so none needs Numba's reference counting.
_OPTIONS = {"error_model": "numpy", "_nrt": False}


class _StoredCode(NullCache):
    """One checked file for each signature. Numba's own cache watches only a function's own source
    file, shares an index that two processes can cross, and imports the whole compiler to load."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _file(self, signature: Jit, context: Jit) -> str:
        return code_store.file_name(self._name, str(signature), context.codegen().magic_tuple())

    def load_overload(self, signature: Jit, context: Jit) -> Jit:
        stored = code_store.read(self._file(signature, context))
        return stored and CompileResult._rebuild(context, *pickle.loads(stored))

    def save_overload(self, signature: Jit, result: Jit) -> None:
        if not result.library.has_dynamic_globals:
            code_store.write(self._file(signature, result.target_context), dumps(result._reduce()))


def _stored(function: Callable[..., object], variant: str, **options: object) -> Jit:
    digest = code_store.source_digest(function.__module__)
    function.__qualname__ = f"{function.__name__}_{variant}_{digest}"
    compiled = numba.njit(**_OPTIONS, **options)(function)
    if function.__module__.startswith("torchdensity."):
        compiled._cache = _StoredCode(function.__qualname__)
    return compiled


def entry(function: Callable[..., object], variant: str = "", **options: object) -> Jit:
    """A loop that Python calls; it releases the GIL."""
    return _stored(function, variant, nogil=True, no_cfunc_wrapper=True, **options)


def inner(function: Callable[..., object], **options: object) -> Jit:
    """A loop that only other compiled loops call."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS, **options)(
        function
    )


def stage(function: Jit, variant: str, arguments: tuple[Jit, ...], **scope: object) -> Jit:
    """Compile a small loop that others reach through ``.address``, so they compile once for all variants.

    ``scope`` replaces globals of the function; a closure over compiled code could not be stored.
    """
    compiled = _stored(specialise(function, **scope), variant, no_cpython_wrapper=True)
    compiled.compile(numba.types.intp(*arguments))
    return numba.types.CompileResultWAP(compiled.overloads[arguments])


def specialise(function: Jit, **scope: object) -> Jit:
    """A copy of the function that sees other globals."""
    return types.FunctionType(function.__code__, function.__globals__ | scope, function.__name__)
