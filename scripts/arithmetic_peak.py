"""The dense CPU kernel as a share of this processor's measured multiply-add peak, in float32."""

import numba
import numpy as np
import torch
from benchmarks.harness import timed

import torchdensity as td
from torchdensity._engine.numba.lanes import PART_BYTES, load_part, pointer, store
from torchdensity._runtime.threads import run_in_chunks

STEPS, CHUNKS, POINTS = 1_000_000, 64, 10_000


@numba.njit(nogil=True)
def multiply_add(values, steps):
    at, factor = pointer(values, 0), values[0]
    a, b, c, d, e, f = (
        load_part(at, 1),
        load_part(at, 2),
        load_part(at, 3),
        load_part(at, 4),
        load_part(at, 5),
        load_part(at, 6),
    )
    for _ in range(steps):
        a, b, c = a * factor + factor, b * factor + factor, c * factor + factor
        d, e, f = d * factor + factor, e * factor + factor, f * factor + factor
    store(at, 0, a + b + c + d + e + f)


def best_seconds(job):
    return min(timed(job)[0] for _ in range(7))


def main():
    def work(first, last):
        multiply_add(np.full(128, 0.5, np.float32), STEPS * (last - first))

    seconds = best_seconds(lambda: run_in_chunks(work, CHUNKS, 1.0))
    peak = 2 * 6 * (PART_BYTES // 4) * STEPS * CHUNKS / seconds
    print(f"peak: {peak / 1e9:.0f} GFLOP/s\n\n| D | pairs/s | 2D flops a pair, as a share |")
    for dim in (4, 16, 64, 384):
        data, query = torch.randn(2, POINTS, dim)
        # So wide a kernel leaves nothing to prune.
        kde = td.KernelDensity(20.0).fit(data)
        rate = POINTS**2 / best_seconds(lambda kde=kde, query=query: kde(query))
        print(f"| {dim} | {rate:.2g} | {2 * dim * rate / peak:.0%} |")


if __name__ == "__main__":
    main()
