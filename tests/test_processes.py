"""Threads, forks, interrupts, memory and imports: mostly in fresh interpreters."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from brute_force import assert_meets_contract

import torchdensity as td

pytest.importorskip("numba")


def run(program):
    source = "import sys, torch\n" + textwrap.dedent(program)
    result = subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_many_threads_share_one_model():
    data, queries = torch.randn(4000, 5), torch.randn(8, 3000, 5)
    kde = td.KernelDensity(0.4).fit(data)
    with ThreadPoolExecutor(4) as pool:
        for query, scores in zip(queries, pool.map(kde, queries), strict=True):
            assert_meets_contract(scores[:20], query[:20], data, 0.4)


def test_forked_data_loader_workers():
    assert run("""
        import torchdensity as td
        kde, queries = td.KernelDensity(0.4).fit(torch.randn(5000, 5)), torch.randn(4, 3000, 5)
        expected = kde(queries)
        loader = torch.utils.data.DataLoader(
            queries, None, num_workers=2, collate_fn=kde, multiprocessing_context="fork", timeout=60
        )
        print(torch.allclose(torch.stack(list(loader)), expected, atol=2e-4))
    """) == ["True"]


def test_ctrl_c_stops_a_job_of_minutes_and_the_model_lives_on():
    assert run("""
        import os, signal, threading, time, torchdensity as td
        data = torch.randn(1_000_000, 8)
        kde = td.KernelDensity(5.0).fit(data)
        before = kde(data[:700])
        # A shell starts background jobs with Ctrl-C ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        start = time.monotonic()
        try:
            kde(data)
        except KeyboardInterrupt:
            print(time.monotonic() - start < 10, torch.allclose(kde(data[:700]), before))
    """) == ["True", "True"]


def test_everything_runs_without_numba():
    assert run("""
        sys.modules["numba"] = None
        import torchdensity as td
        with td.record_passes() as passes:
            td.KernelDensity("scott").fit(torch.randn(5000, 5))(torch.randn(5000, 5))
        print(passes[0].backend)
    """) == ["torch"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("backend_name", "count"), [("numba", 60_000), ("torch", 12_000)])
def test_gradients_never_store_the_pairs(backend_name, count):
    (megabytes,) = run(f"""
        import torchdensity as td
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
        def step(count):
            inputs = [torch.rand(s, requires_grad=True) for s in ((count, 8), (count, 8), (8,))]
            td.functional.kde_log_prob(*inputs).sum().backward()
        with td.use_backend("{backend_name}"):
            step(100)
            before = peak()
            step({count})
        print(peak() - before)
    """)
    assert float(megabytes) < 100


def test_a_forced_back_end_that_cannot_run_says_so():
    with td.use_backend("triton"), pytest.raises(ValueError, match="cpu"):
        td.functional.kde_log_prob([[0]], [[0]], 1)
    with pytest.raises(ValueError, match="unknown back end"), td.use_backend("cuda"):
        pass
