"""The ``compile`` command."""

import sys
from collections.abc import Collection

import torch

from torchdensity._kernels.formulas import KERNELS
from torchdensity._kernels.lookup import kernel_name
from torchdensity._runtime import code_store, loops
from torchdensity._runtime.progress import progress_bar
from torchdensity.cli.messages import counted, note


def compile_loops(kernels: Collection[str], dtype: str | None) -> None:
    unwanted = set(KERNELS) - {kernel_name(name.lower()) for name in kernels} if kernels else set()
    if (folder := code_store.writable_folder()) is None:
        raise OSError("no folder for compiled code can be written; set NUMBA_CACHE_DIR to one")
    wanted = [
        each
        for each in loops.all_loops()
        if unwanted.isdisjoint(each.variant) and (not dtype or each.dtype == getattr(torch, dtype))
    ]
    missing = [each for each in wanted if not loops.is_compiled(each)]
    with progress_bar(sys.stderr.isatty(), "compile", "sets", len(missing)) as bar:
        for each in missing:
            loops.compile_now(each)
            bar.update()
    note(f"Compiled {len(missing)} of {counted(len(wanted), 'set')} of loops; all are in {folder}.")
