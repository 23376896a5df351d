"""Where compiled loops are kept, and what they are filed under. Nothing here imports Numba."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import platform
import re
import sys
import tempfile
import zlib
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(r"^from (torchdensity[\w.]*) import (\([^)]*|.*)", re.MULTILINE)
# The modules whose code or constants end up inside compiled loops.
_COMPILED_IN = re.compile(r"numba|\.(formulas|columns|compiling|polishing|cdf)$")


def _folders() -> list[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen) / "torchdensity"]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [PACKAGE / "__pycache__" / "loops", Path(home) / "torchdensity"]


@functools.cache
def writable_folder() -> Path | None:
    for folder in _folders():
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
    return None


def _source(module: str) -> Path:
    return PACKAGE.parent.joinpath(*module.split(".")).with_suffix(".py")


@functools.cache
def _text_and_imports(module: str) -> tuple[str, list[str]]:
    text = _source(module).read_text("utf-8")
    named = []
    for parent, members in _IMPORT.findall(text):
        named += [parent, *(f"{parent}.{member}" for member in re.findall(r"\w+", members))]
    return text, [name for name in named if _COMPILED_IN.search(name) and _source(name).is_file()]


@functools.cache
def source_digest(module: str) -> str:
    """Of a module and all the compiled code that it imports."""
    found, waiting = {}, [module] if _source(module).is_file() else []
    while waiting:
        if (name := waiting.pop()) not in found:
            found[name], imports = _text_and_imports(name)
            waiting += imports
    return hashlib.sha256(repr(sorted(found.items())).encode()).hexdigest()[:10]


@functools.cache
def _toolchain() -> str:
    """Machine code is good only for the processor and the compiler that made it."""
    parts = [sys.version, platform.machine(), platform.system()]
    parts += [os.environ.get(name, "") for name in ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES")]
    for package in ("numba", "llvmlite"):
        spec = importlib.util.find_spec(package)
        with contextlib.suppress(OSError):
            parts.append(Path((spec and spec.origin) or "").with_name("_version.py").read_text())
    if "NUMBA_CPU_NAME" not in os.environ:
        with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
            parts.append(next((line for line in lines if line.startswith(("flags", "Feat"))), ""))
    return "".join(parts)


def file_name(label: str, *key: object) -> str:
    return f"{label}-{hashlib.sha256(f'{_toolchain()}{key}'.encode()).hexdigest()[:20]}"


def read(name: str) -> bytes | None:
    """What was written under a name; None if it is absent or damaged."""
    for folder in _folders():
        with contextlib.suppress(OSError):
            stored = (folder / name).read_bytes()
            if stored[:4] == zlib.crc32(stored[4:], 1).to_bytes(4):
                return stored[4:]
    return None


def write(name: str, content: bytes) -> None:
    """Whole or not at all. With nowhere to write, each process compiles for itself."""
    if (folder := writable_folder()) is None:
        return
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=folder) as drafts:
        draft = Path(drafts) / name
        draft.write_bytes(zlib.crc32(content, 1).to_bytes(4) + content)
        draft.replace(folder / name)
