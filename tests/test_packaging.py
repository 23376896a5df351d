"""The wheel is typed, and works away from the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

builders = pytest.importorskip("hatchling.builders.wheel")


def test_the_wheel_works_on_its_own(tmp_path):
    (wheel,) = builders.WheelBuilder(str(Path(__file__).parents[1])).build(
        directory=str(tmp_path), versions=["standard"]
    )
    zipfile.ZipFile(wheel).extractall(tmp_path)
    assert (tmp_path / "torchdensity" / "py.typed").exists()
    program = (
        "import torchdensity as td; "
        "print(td.__file__, round(td.KernelDensity(1).fit([0, 1, 3]).score(2), 5))"
    )
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout.split() == [str(tmp_path / "torchdensity" / "__init__.py"), "-1.71863"], (
        result.stderr
    )
