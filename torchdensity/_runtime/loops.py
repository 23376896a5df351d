"""Having compiled loops ready: ahead of time, in the background, or while a large call waits.

A module of Numba loops defines ``rehearse(dtype, *variant)``, which compiles all that such calls can
need by running tiny ones, and ``VARIANTS``, the variants to compile ahead of time.
"""

import contextlib
import functools
import importlib
import json
import os
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import torch

from torchdensity._runtime import code_store

# A claim this old was left by a compiler that died.
_STALE_SECONDS = 300


class Loops(NamedTuple):
    """A module of Numba loops, for one float type and one variant of it."""

    module: str
    dtype: torch.dtype
    variant: tuple[str | int | bool, ...] = ()


_loaded: dict[Loops, ModuleType | None] = {}
_requested: set[Loops] = set()


@functools.cache
def _receipt(loops: Loops) -> str:
    return code_store.file_name("ready", code_store.source_digest(loops.module), *loops)


def is_compiled(loops: Loops) -> bool:
    return loops in _loaded or code_store.read(_receipt(loops)) is not None


def compile_now(loops: Loops) -> ModuleType:
    module = importlib.import_module(loops.module)
    if not is_compiled(loops):
        with torch.no_grad(), torch.device("cpu"):
            module.rehearse(loops.dtype, *loops.variant)
        code_store.write(_receipt(loops), b"")
    _loaded[loops] = module
    return module


@functools.cache
def _say_once(message: str) -> None:
    print(f"torchdensity: {message}", file=sys.stderr, flush=True)


def load(loops: Loops, wait: bool) -> ModuleType | None:
    """The module, if its loops are compiled or worth the ``wait``; else they compile meanwhile."""
    if loops in _loaded:
        return _loaded[loops]
    if not is_compiled(loops):
        if not wait:
            _compile_in_background(loops)
            return None
        _say_once("compiling CPU loops, once; `torchdensity compile` does this ahead of time")
    try:
        return compile_now(loops)
    except Exception as error:
        if None not in _loaded.values():
            message = f"Numba failed, so the slower torch back end will answer: {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        _loaded[loops] = None
        return None


def _compile_in_background(loops: Loops) -> None:
    """In a process of its own, which neither holds this one's GIL nor delays its exit."""
    if loops in _requested:
        return
    _requested.add(loops)
    folder = code_store.writable_folder()
    unwanted = os.environ.get("TORCHDENSITY_BACKGROUND_COMPILE") == "0" or hasattr(sys, "frozen")
    if folder is None or unwanted:
        return
    order = json.dumps([loops.module, str(loops.dtype).removeprefix("torch."), loops.variant])
    code_store.write(f"wanted-{_receipt(loops)}", order.encode())
    claim = folder / code_store.file_name("compiler")
    with contextlib.suppress(OSError):
        if claim.exists() and time.time() - claim.stat().st_mtime > _STALE_SECONDS:
            claim.unlink()
        claim.touch(exist_ok=False)
        paths = os.pathsep.join([str(code_store.PACKAGE.parent), *filter(None, sys.path)])
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env=os.environ | {"PYTHONPATH": paths},
            # Out of Ctrl-C's reach. In a session of its own, Linux would ignore its low priority,
            # and each of torch's operations would wait for the core that it had taken.
            process_group=0,
        )
        threading.Thread(target=process.wait, daemon=True).start()
        if hasattr(os, "setpriority"):
            os.setpriority(os.PRIO_PROCESS, process.pid, os.getpriority(os.PRIO_PROCESS, 0) + 10)


def _compile_wanted() -> None:
    """One compiler serves every process that shares the folder."""
    folder = code_store.writable_folder()
    assert folder is not None
    claim = folder / code_store.file_name("compiler")
    try:
        while order := next(folder.glob("wanted-*"), None):
            claim.touch()
            text = code_store.read(order.name)
            order.unlink(missing_ok=True)
            # Whoever asked for a loop that fails will hear of it from their first large call.
            with contextlib.suppress(Exception):
                module, dtype, variant = json.loads(text or "")
                if module in _loop_modules():
                    compile_now(Loops(module, getattr(torch, dtype), tuple(variant)))
    finally:
        claim.unlink(missing_ok=True)


def _loop_modules() -> list[str]:
    paths = (p for p in code_store.PACKAGE.rglob("*.py") if b"\ndef rehearse(" in p.read_bytes())
    root = code_store.PACKAGE.parent
    return sorted(".".join(path.relative_to(root).with_suffix("").parts) for path in paths)


def all_loops() -> Iterator[Loops]:
    """Everything that ``torchdensity compile`` compiles."""
    for module in _loop_modules():
        for variant in importlib.import_module(module).VARIANTS:
            for dtype in (torch.float32, torch.float64):
                yield Loops(module, dtype, variant)


if __name__ == "__main__":
    _compile_wanted()
