"""Run the tests on CUDA, compare launch configurations, and time the GPU workloads, in 8 minutes."""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
TEST_SECONDS, TUNING_SECONDS, BENCHMARK_SECONDS = 190, 80, 190
TEST_IMPORTS = ("pytest", "hypothesis", "scipy")


def run(command, seconds):
    """A one-line verdict, and the output so far even if time ran out."""
    start = time.monotonic()
    try:
        done = subprocess.run(
            command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=seconds
        )
        verdict, output = "passed" if done.returncode in (0, 5) else "FAILED", done.stdout
    except subprocess.TimeoutExpired as error:
        verdict, output = "OUT OF TIME", error.stdout or b""
    return f"{verdict} in {time.monotonic() - start:.0f} s", output.decode(errors="replace")


def test_commands():
    """One process for each file, since most of the time goes on compiling."""
    script = [sys.executable, str(ROOT / "tests" / "test_cuda.py")]
    commands = {"tests/test_cuda.py, as a script": script}
    if shutil.which("compute-sanitizer"):
        commands["compute-sanitizer"] = [
            "compute-sanitizer",
            "--error-exitcode=1",
            *script,
            "small",
        ]
    if missing := [name for name in TEST_IMPORTS if not find_spec(name)]:
        print(f"The rest of the suite needs {', '.join(missing)}, which this python lacks.")
        return commands
    for path in sorted((ROOT / "tests").glob("test_*.py")):
        text = path.read_text()
        if path.stem != "test_cuda" and ("backend" in text or "cuda" in text):
            pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
            commands[f"tests/{path.name}"] = [*pytest, "-k", "cuda or devices", str(path)]
    return commands


def compare_launches():
    """Print each candidate's throughput; the first of each list is the one in use."""
    from benchmarks.harness import timed

    import torchdensity as td
    from torchdensity._engine import dispatch
    from torchdensity._engine.triton import nearest as triton_nearest
    from torchdensity._engine.triton import sum as triton_sum

    dispatch.could_pay = lambda *_: False
    dims = {
        "centred": 3,
        "differences": 3,
        "float64": 3,
        "short product": 16,
        "long product": 64,
        "loaded product": 64,
    }
    dims |= {"nearest by differences": 3, "nearest by product": 64}
    for family, candidates in (triton_sum.LAUNCHES | triton_nearest.LAUNCHES).items():
        x = torch.randn(65_536, dims[family], device="cuda")
        x = (
            x.double()
            if family == "float64"
            else x.requires_grad_(family in ("differences", "loaded product"))
        )
        for _ in range(len(candidates)):

            def job(x=x, family=family):
                if family.startswith("nearest"):
                    return td.functional.knn(x + 0.1, x, 10)
                return td.functional.kde_log_prob(x + 0.1, x.detach(), 5.0)

            with td.use_backend("triton"):
                job()
                print(
                    f"| {family} | {tuple(candidates[0])} | {len(x) ** 2 / timed(job, 5)[0]:.2e} pairs/s |",
                    flush=True,
                )
            candidates.append(candidates.pop(0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--launches", action="store_true", help="only compare launch configurations"
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("gpu_check needs a CUDA device, and torch sees none")
    if arguments.launches:
        return compare_launches()

    commands, deadline = test_commands(), time.monotonic() + TEST_SECONDS
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 2) - 2)) as pool:
        outcomes = pool.map(
            lambda c: run(c, max(1, deadline - time.monotonic())), commands.values()
        )
        results = dict(zip(commands, outcomes, strict=True))
    results["launches"] = run([sys.executable, __file__, "--launches"], TUNING_SECONDS)
    results["benchmark"] = run(
        [sys.executable, "-m", "benchmarks", "gpu", "--device", "cuda"], BENCHMARK_SECONDS
    )
    for name, (verdict, output) in results.items():
        if "OUT" in os.environ:
            (Path(os.environ["OUT"]) / f"{Path(name).stem}.log").write_text(output)
        if not verdict.startswith("passed"):
            print(f"--- {name}\n{output[-1500:]}")
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    for name in ("launches", "benchmark"):
        print(
            *(line for line in results[name][1].splitlines() if line.startswith("|")),
            sep="\n",
            end="\n\n",
        )
    print(
        "| check | result |\n|---|---|",
        *(f"| {k} | {v[0]} |" for k, v in results.items()),
        sep="\n",
    )
    sys.exit(not all(verdict.startswith("passed") for verdict, _ in results.values()))


if __name__ == "__main__":
    main()
