"""Defining the package's operators in time for ``torch.export.load``, without importing torch now."""

import importlib
import sys

_LOADER = "torch.export.pt2_archive"  # torch imports it when it first saves or loads a program.


def _define_operators() -> None:
    for module in ("functional", "estimators.exporting"):
        importlib.import_module(f"torchdensity.{module}")


class _Watcher:
    """Sees each import begin, and leaves the finding to the others."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == _LOADER:
            _define_operators()


def define_operators_for_loading() -> None:
    if _LOADER in sys.modules:
        _define_operators()
    else:
        sys.meta_path.insert(0, _Watcher())
