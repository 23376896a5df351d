"""What a new process pays: compiling, loading compiled code, and memory."""

import os
import subprocess
import sys
import tempfile

PREAMBLE = """
import time, torch
start = time.perf_counter()
import torchdensity as td
def lap(name):
    global start
    print(f"| {name} | {time.perf_counter() - start:.2f} s |", flush=True)
    start = time.perf_counter()
def megabytes(field):
    return int(open("/proc/self/status").read().split(field)[1].split()[0]) / 1024
def score(count, dim, kernel="gaussian", dtype=torch.float32):
    x = torch.randn(count, dim, dtype=dtype)
    td.KernelDensity("scott", kernel=kernel).fit(x)(x + 0.1)
"""
COLD = """
score(1000, 3); lap("import, and score 1,000 x 1,000, with no compiled code on disk")
score(5000, 8); lap("then the first large job")
score(5000, 30); lap("then a new dimension")
score(5000, 8, "biweight"); lap("then a new kernel")
score(5000, 8, dtype=torch.float64); lap("then float64")
td.functional.knn(*torch.randn(2, 5000, 8), 10); lap("then the first large neighbour search")
score(50_000, 2); lap("then the first lattice")
"""
WARM = """
score(20_000, 8); lap("import, and score 20,000 x 20,000 at D = 8, with compiled code on disk")
"""
GRADIENT_MEMORY = """
inputs = [torch.randn(s, requires_grad=True) for s in ((200_000, 8), (200_000, 8))]
before = megabytes("VmRSS:")
td.functional.kde_log_prob(*inputs, torch.full((8,), 0.36, requires_grad=True)).sum().backward()
extra = megabytes("VmHWM:") - before
print(f"| 200,000 x 200,000 at D = 8 with gradients: peak beyond the inputs | {extra:.0f} MB |")
"""
LATTICE_MEMORY = """
score(50_000, 2)
data, query = torch.randn(2, {0}, 2)
before = megabytes("VmRSS:")
td.KernelDensity("scott").fit(data)(query)
extra = megabytes("VmHWM:") - before
print(f"| {0:,} x {0:,} at D = 2: peak beyond the inputs | {{extra:.0f}} MB |")
"""


def main():
    with tempfile.TemporaryDirectory() as cache:
        for program in (COLD, WARM, GRADIENT_MEMORY, *map(LATTICE_MEMORY.format, (10**6, 10**7))):
            source = PREAMBLE + program
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            subprocess.run([sys.executable, "-c", source], env=environment, check=True)


if __name__ == "__main__":
    main()
