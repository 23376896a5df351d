"""Test and time the CUDA path, in under ten minutes, and end with a table of the results.

Each part runs in a process of its own, so a crash or a hang costs only that part. All but the last
need only torch, Triton and NumPy. If $OUT names a folder, the table is also kept there.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib.util import find_spec
from pathlib import Path

import gpu_workloads
import torch
from gpu_workloads import Row

from torchdensity.cli import doctor, self_test

ROOT = Path(__file__).parents[1]
ALL_SECONDS = 570
HEADER = "| job | result | target | verdict |\n|---|---|---|---|"


def kernels(bench):
    sizes = self_test.Sizes(6, 20, 20) if bench.tiny else None
    for outcome in self_test.run_checks(bench.device, sizes):
        yield Row(
            outcome.name,
            outcome.detail,
            "agrees with float64",
            "ok" if outcome.passed else "FAILED",
        )


def _command(name, *command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    output = (done.stdout + done.stderr).strip()
    passed = done.returncode in (0, 5)  # 5: pytest selected nothing
    if not passed:
        print(output[-3000:], flush=True)
    if "OUT" in os.environ:
        (Path(os.environ["OUT"]) / f"{Path(name).stem}.log").write_text(output)
    return Row(name, output.rpartition("\n")[2], "passes", "ok" if passed else "FAILED")


def device_tests(bench):
    yield _command("tests/test_cuda.py", sys.executable, "tests/test_cuda.py")


def sanitizer(bench):
    if not shutil.which("compute-sanitizer"):
        yield Row("compute-sanitizer", "not installed", "passes", "skipped")
        return
    command = "--error-exitcode=1", sys.executable, "tests/test_cuda.py", "small"
    yield _command("compute-sanitizer", "compute-sanitizer", *command)


def suite(bench):
    """One process for each file, since most of the time goes on compiling."""
    needed = ("pytest", "hypothesis", "scipy", "sklearn", "pandas", "narwhals", "safetensors")
    if missing := [name for name in needed if not find_spec(name)]:
        yield Row("the test suite", f"needs {', '.join(missing)}", "passes", "skipped")
        return
    pytest = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"

    def run(path):
        return _command(f"tests/{path.name}", *pytest, "-k", "cuda", path)

    files = sorted((ROOT / "tests").glob("test_*.py"))
    files = [path for path in files if any(w in path.read_text() for w in ("backend", "away"))]
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 2) - 2)) as pool:
        for done in as_completed(
            [pool.submit(run, path) for path in files[: 1 if bench.tiny else None]]
        ):
            yield done.result()


# With the most seconds that each may take. The later parts get what the earlier ones leave.
PARTS = {
    "kernels": (kernels, 120),
    "device": (device_tests, 90),
    "dense": (gpu_workloads.dense, 45),
    "training": (gpu_workloads.training, 40),
    "fits": (gpu_workloads.fits, 60),
    "peers": (gpu_workloads.peers, 150),
    "launches": (gpu_workloads.launches, 70),
    "sanitizer": (sanitizer, 60),
    "suite": (suite, ALL_SECONDS),
}


def _in_child(part, rehearsing, sender):
    os.setpgid(0, 0)  # So that its own children can be stopped with it.
    with contextlib.ExitStack() as stack:
        if rehearsing:
            sys.path.insert(0, str(ROOT / "tests"))
            stack.enter_context(__import__("stand_in").stand_in("cuda"))
        elif not torch.cuda.is_available():
            sys.exit("gpu_check needs a CUDA device, and torch sees none")
        torch.manual_seed(0)
        for row in part(gpu_workloads.Bench(torch.device("cuda", 0), rehearsing)):
            sender.send(row)


def rows_of(name, part, seconds, rehearsing):
    """The part's rows as they come, and one more if it does not end well."""
    # This process never touches the device, so it can fork, and torch is imported only once.
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_in_child, args=(part, rehearsing, sender))
    child.start()
    sender.close()
    deadline = time.monotonic() + seconds
    try:
        while receiver.poll(max(deadline - time.monotonic(), 0)):
            yield receiver.recv()
        yield Row(name, f"stopped after {seconds:.0f} s", "", "OUT OF TIME")
    except EOFError:
        child.join(5)
        if child.exitcode:
            yield Row(name, f"ended with status {child.exitcode}", "", "FAILED")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.kill()
        child.join(5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument(
        "--rehearse", action="store_true", help="at tiny sizes, on the tests' stand-in for a GPU"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    if arguments.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
    run = functools.partial(rows_of, rehearsing=arguments.rehearse)
    deadline = time.monotonic() + ALL_SECONDS
    machine = list(run("start", lambda bench: doctor.describe(bench.device), 60))
    if any(isinstance(line, Row) for line in machine):
        sys.exit(1)
    print(*machine, sep="\n", flush=True)

    rows = []

    def table():
        return "\n".join([*machine, "", HEADER, *map(str, rows), ""])

    for name in arguments.parts or PARTS:
        part, most = PARTS[name]
        left = max(deadline - time.monotonic(), 0)
        print(f"\n{name}, with {left:.0f} s left in all", flush=True)
        # A part that was asked for by name may take all the time there is.
        for row in run(name, part, left if arguments.parts else min(most, left)):
            print(row, flush=True)
            rows.append(row)
            if "OUT" in os.environ:
                (Path(os.environ["OUT"]) / "gpu_check.md").write_text(table())
    print(f"\n{table()}")
    sys.exit(any(row.verdict in ("FAILED", "OUT OF TIME") for row in rows))


if __name__ == "__main__":
    main()
