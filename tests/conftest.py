"""Which back ends and devices the tests run on, and where the optional reference data is.

A plain run covers torch and Numba on the CPU, plus torch and Triton on CUDA if there is one.
With TRITON_INTERPRET=1 the same tests drive the Triton kernels in the interpreter.
"""

import json
import os
from importlib.util import find_spec
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import torch

import torchdensity as td
from torchdensity._engine.torch import nearest as torch_nearest
from torchdensity._engine.torch import sum as torch_sum
from torchdensity._runtime import loops

os.environ["TORCHDENSITY_BACKGROUND_COMPILE"] = "0"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DATA = Path(os.environ.get("TORCHDENSITY_DATA", Path(__file__).parents[2] / "shared" / "data"))

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=8 if INTERPRETED else 40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def _targets():
    if INTERPRETED:
        return ["triton-cpu"]
    on_cpu = ["torch-cpu", "numba-cpu"] if find_spec("numba") else ["torch-cpu"]
    return on_cpu + (["torch-cuda", "triton-cuda"] if torch.cuda.is_available() else [])


@pytest.fixture(autouse=INTERPRETED, scope="session")
def _quick_interpreter():
    """The interpreter's time goes by steps, not by their size; half of it is repeated patching."""
    from triton.runtime import interpreter

    from torchdensity._engine.triton import nearest as triton_nearest
    from torchdensity._engine.triton import sum as triton_sum

    for launches in (*triton_sum.LAUNCHES.values(), *triton_nearest.LAUNCHES.values()):
        launches[0] = launches[0]._replace(columns=max(launches[0].columns, 64))
    call, seen = interpreter.InterpretedFunction.__call__, set()

    def patch_once(function, *arguments, **options):
        if function in seen:
            return function.rewrite()(*arguments, **options)
        seen.add(function)
        return call(function, *arguments, **options)

    interpreter.InterpretedFunction.__call__ = patch_once


@pytest.fixture(autouse=not INTERPRETED, scope="session")
def _usual_loops():
    """Small calls take the compiled loops once they exist, so make that the same in every run."""
    gaussian, dtypes = ("gaussian",), (torch.float32, torch.float64)
    variants = {"sum": gaussian, "nearest": (), "direct": (), "mean": gaussian, "mean_direct": ()}
    # Workers start at opposite ends, and then find each other's half on disk.
    for dtype in dtypes[:: -1 if os.environ.get("PYTEST_XDIST_WORKER") == "gw1" else 1]:
        for module, variant in variants.items():
            loops.load(loops.Loops(f"torchdensity._engine.numba.{module}", dtype, variant), True)


def pytest_collection_modifyitems(config, items):
    if INTERPRETED:
        items[:] = [item for item in items if "backend" in getattr(item, "fixturenames", ())]


@pytest.fixture(params=_targets())
def backend(request):
    """Runs the test on each back end; tensors made without a device go to the back end's."""
    name, device = request.param.split("-")
    with td.use_backend(name):
        if device == "cpu":
            yield name
        else:
            with torch.device(device):
                yield name


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def eager_pruning(backend, monkeypatch):
    """Sort and prune at sizes that a test can check by brute force."""
    shape = torch_sum._PRUNING._replace(queries=32, points=32, min_queries=1, min_pairs=1)
    for module in (torch_sum, torch_nearest):
        monkeypatch.setattr(module, "_PRUNING", shape)
    monkeypatch.setattr("torchdensity._engine.torch.distances._CPU_TILE", 2**12)
    if backend == "numba":
        monkeypatch.setattr("torchdensity._engine.numba.layout._SORT_COST_IN_PAIRS", 1)
    if backend == "triton":
        module = "torchdensity._engine.triton.layout"
        monkeypatch.setattr(f"{module}.PRUNING_FROM", {"min_queries": 1, "min_pairs": 1})
        monkeypatch.setattr(f"{module}.GROUP", 128)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def reference_path():
    def find(name):
        if not (DATA / name).exists():
            stop = pytest.fail if "TORCHDENSITY_DATA" in os.environ else pytest.skip
            stop(f"reference data {name} is absent; set TORCHDENSITY_DATA to its folder")
        return DATA / name

    return find


@pytest.fixture(scope="session")
def reference(reference_path):
    """Reads a public data set or a file of published values."""

    def read(name):
        path = reference_path(name)
        if path.suffix == ".json":
            return json.loads(path.read_text())
        return np.loadtxt(path, delimiter=",", skiprows=1)

    return read


@pytest.fixture
def no_compiling():
    with td.use_backend("torch"):
        yield


@pytest.fixture
def ax():
    from matplotlib.figure import Figure

    return Figure(figsize=(3, 3), dpi=40).add_subplot()
