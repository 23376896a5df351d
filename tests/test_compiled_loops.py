"""Which back end answers, and how compiled loops get onto disk and back: in fresh interpreters."""

import os
import subprocess
import sys
import textwrap
import time

import pytest
import torch

import torchdensity as td
from torchdensity._runtime import code_store, loops, upstream

pytest.importorskip("numba")

SMALL_CALLS = """
    import torchdensity as td
    with td.record_passes() as passes:
        for _ in range(30):
            value = td.functional.kde_log_prob([[2.0]], [[0.0], [1.0], [3.0]], 1.0)
    assert abs(value.item() + 1.718635) < 1e-6
    print(*{p.backend for p in passes}, "numba" in sys.modules)
"""
# The quickest loops to compile.
BINS = """
    from torchdensity._runtime import loops
    module = loops.load(loops.Loops("torchdensity.binning.numba_loops", torch.float32, (1,)), True)
    print(torch.tensor(module.extent(torch.tensor([[3.0], [-1.0]]))).flatten().tolist())
"""


def run(program, folder, background="0"):
    settings = {"NUMBA_CACHE_DIR": str(folder), "TORCHDENSITY_BACKGROUND_COMPILE": background}
    source = "import sys, torch\n" + textwrap.dedent(program)
    result = subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, env=os.environ | settings
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip(), result.stderr


def test_small_calls_never_wait_and_later_ones_find_the_loops(tmp_path):
    assert run(SMALL_CALLS, tmp_path, background="1") == ("torch False", "")
    deadline = time.monotonic() + 200
    while list(tmp_path.glob("*/compiler-*")):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert run(SMALL_CALLS, tmp_path) == ("numba True", "")


@pytest.mark.skipif(sys.platform != "linux", reason="is about Linux's scheduler")
def test_the_background_compiler_gives_way_and_is_out_of_ctrl_cs_reach(tmp_path):
    """Priorities count only within a session."""
    program = """
        import os, subprocess, torchdensity as td
        start, started = subprocess.Popen, []
        subprocess.Popen = lambda *a, **k: started.append(start(*a, **k)) or started[-1]
        td.functional.kde_log_prob(torch.randn(5, 2), torch.randn(9, 2), 0.5)
        child = started[-1].pid
        lower = os.getpriority(os.PRIO_PROCESS, child) == min(os.nice(0) + 10, 19)
        print(lower, os.getsid(child) == os.getsid(0), os.getpgid(child) != os.getpgid(0))
        os.kill(child, 9)
    """
    assert run(program, tmp_path, background="1")[0] == "True True True"


def test_a_wait_is_announced_once_and_damaged_code_is_compiled_again(tmp_path):
    result, said = run(BINS + BINS, tmp_path)
    assert result.splitlines() == ["[-1.0, 3.0]"] * 2 and said.count("compiling") == 1
    for path in (tmp_path / "torchdensity").iterdir():
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert run(BINS, tmp_path)[0] == "[-1.0, 3.0]"


def test_a_folder_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    assert run(BINS, tmp_path / "file" / "folder")[0] == "[-1.0, 3.0]"


def test_in_deterministic_mode_the_call_alone_picks_the_back_end():
    small, large = torch.randn(9, 3), torch.randn(6000, 8)
    torch.use_deterministic_algorithms(True)
    try:
        with td.record_passes() as passes:
            for points in (small, large, small):
                td.functional.kde_log_prob(points, points, 0.3)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [each.backend for each in passes] == ["torch", "numba", "torch"]


def test_a_failing_numba_leaves_the_call_to_torch(monkeypatch):
    def fail(_):
        raise ImportError("an interface has gone")

    monkeypatch.setattr(loops, "_loaded", {})
    monkeypatch.setattr(loops, "compile_now", fail)
    with pytest.warns(RuntimeWarning, match="has gone") as caught, td.record_passes() as passes:
        for _ in range(2):
            value = td.functional.kde_log_prob([[2.0]], [[0.0], [1.0], [3.0]], 1.0)
    assert value.item() == pytest.approx(-1.718635) and len(caught) == 1
    assert {each.backend for each in passes} == {"torch"}


def test_stored_code_follows_every_source_that_is_compiled_into_it(monkeypatch):
    module, read = "torchdensity._engine.numba.sum_loop", code_store._text_and_imports
    digest = code_store.source_digest.__wrapped__
    for changed in ("_engine.numba.lanes", "_engine.columns", "_kernels.formulas"):

        def edited(name, changed=changed):
            return read(name)[0] + "#" * name.endswith(changed), read(name)[1]

        monkeypatch.setattr(code_store, "_text_and_imports", edited)
        assert digest(module) != code_store.source_digest(module)


def test_public_probes_stand_in_for_torchs_private_flags():
    from torch.fx.experimental.proxy_tensor import make_fx

    seen = []

    def look(x):
        seen.append((upstream.probe_func_transform(), upstream.probe_trace()))
        return x

    look(None), torch.vmap(look)(torch.ones(1)), make_fx(look)(torch.ones(1))
    assert seen == [(False, False), (True, False), (False, True)]
    assert not upstream.probe_forward_mode()
    with torch.autograd.forward_ad.dual_level():
        assert upstream.probe_forward_mode()


def test_private_interfaces_stay_in_their_modules():
    homes = {"torch._C": "upstream.py", "._version\n": "upstream.py", "numba.core": "compiling.py"}
    for path in code_store.PACKAGE.rglob("*.py"):
        assert all(path.name == home for word, home in homes.items() if word in path.read_text())
