"""Reading an example's TOML configuration."""

import argparse
import tomllib
from pathlib import Path
from types import SimpleNamespace

CONFIGS = Path(__file__).parents[2] / "configs" / "examples"


def read_settings(script, description):
    """The script's own config, with any file named on the command line over it."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("config", nargs="?", type=Path, help="a TOML file of settings to change")
    changes = parser.parse_args().config
    settings = tomllib.loads((CONFIGS / f"{Path(script).stem}.toml").read_text())
    changed = tomllib.loads(changes.read_text()) if changes else {}
    if unknown := changed.keys() - settings.keys():
        parser.error(f"unknown settings {sorted(unknown)}; choose from {sorted(settings)}")
    return SimpleNamespace(**settings | changed)
