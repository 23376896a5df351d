"""Compile the Triton kernels without a GPU, and read their machine code.

Run it for a table of registers, spills, shared memory and instructions per pair.
"""

import contextlib
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from torchdensity._engine.columns import Moments
from torchdensity._engine.problem import TOLERANCE, Cloud, Problem, Search
from torchdensity._engine.tiles import Schedule
from torchdensity._engine.triton import layout
from torchdensity._engine.triton import nearest as triton_nearest
from torchdensity._engine.triton import sum as triton_sum
from torchdensity._kernels.formulas import KERNELS

CARDS = {
    card.architecture: card
    for card in (
        layout.Card("cuda", 75, 64 * 1024, 40),  # T4
        layout.Card("cuda", 80, 163 * 1024, 108),  # A100
        layout.Card("cuda", 86, 99 * 1024, 72),  # A10
        layout.Card("cuda", 90, 227 * 1024, 132),  # H100
        layout.Card("cuda", 100, 227 * 1024, 148),  # B200
        layout.Card("hip", "gfx90a", 64 * 1024, 104),  # MI210
    )
}


class Report(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    tensor_cores: bool
    sass: str


class AbsentDevice(NamedTuple):
    """Stands in for the driver, so that compiling takes the same road as a launch."""

    architecture: int | str

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        vendor = CARDS[self.architecture].vendor
        return GPUTarget(vendor, self.architecture, 32 if vendor == "cuda" else 64)


@contextlib.contextmanager
def targeting(architecture):
    """Plan launches, and compile, as if this card were present."""
    with (
        mock.patch.object(layout, "card", lambda like=None: CARDS[architecture]),
        mock.patch.object(triton.runtime.driver, "_active", AbsentDevice(architecture)),
    ):
        yield


def compile_kernel(kernel, arguments, launch, architecture):
    with targeting(architecture):
        return report_on(kernel, arguments, launch.options)


def report_on(kernel, arguments, options):
    compiled = kernel.warmup(*arguments, grid=(1,), **options)
    if code := compiled.asm.get("amdgcn"):
        registers, stack = (
            int(re.search(rf"\.{name}:\s+(\d+)", code)[1])
            for name in ("vgpr_count", "private_segment_fixed_size")
        )
        return Report(registers, stack, compiled.metadata.shared, "v_mfma" in code, code)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", binary.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", dump).groups())
    return Report(
        registers, stack, compiled.metadata.shared, bool(re.search(r"\b(UTC)?HG?MMA", dump)), dump
    )


def sum_variant(
    architecture,
    dim,
    kernel="gaussian",
    dtype=torch.float32,
    moments=Moments.NONE,
    extras=False,
    scheduled=False,
):
    """``extras`` switches on residuals, per-point scales and exclusion together."""
    coords = torch.zeros(1, 1024, dim, dtype=dtype)
    cloud = Cloud(coords)
    if extras:
        cloud = Cloud(coords, coords, stretch=coords[..., 0], ids=torch.zeros(1, 1024).long())
    problem = Problem(cloud, cloud, coords[:, 0], KERNELS[kernel], moments, TOLERANCE[dtype])
    schedule = Schedule(0, 512, torch.zeros(1).long(), coords) if scheduled else None
    with targeting(architecture):
        _, arguments, launch = triton_sum.plan(problem, schedule)
    return compile_kernel(triton_sum.sum_kernel, arguments, launch, architecture), launch


def nearest_variant(architecture, dim, k, dtype=torch.float32, extras=False):
    """``extras`` switches on exclusion and a schedule."""
    coords = torch.zeros(1, 1024, dim, dtype=dtype)
    cloud = Cloud(coords, ids=torch.zeros(1, 1024).long() if extras else None)
    schedule = Schedule(0, 512, torch.zeros(1).long(), coords) if extras else None
    with targeting(architecture):
        _, arguments, launch = triton_nearest.plan(Search(cloud, cloud, coords[:, 0], k), schedule)
    return compile_kernel(triton_nearest.nearest_kernel, arguments, launch, architecture)


def instructions_per_pair(report, launch):
    """In the leanest loop that takes a tile's exponentials, without its rarely taken branches."""
    code = [
        (int(address, 16), text)
        for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", report.sass)
    ]
    jumps = [(at, int(m[1], 16)) for at, text in code if (m := re.search(r"BRA.*0x(\w+)", text))]
    loops = [(target, at) for at, target in jumps if target < at]
    pairs = launch.rows * launch.columns // (32 * launch.warps)
    counts = []
    for start, end in loops:
        # A forward jump over an inner loop skips the exact fallback.
        skipped = [
            (at, target)
            for at, target in jumps
            if start < at < target <= end and any(at < a and b < target for a, b in loops)
        ]
        body = [
            text
            for at, text in code
            if start <= at <= end and not any(a < at < b for a, b in skipped)
        ]
        tiles = sum("MUFU.EX2" in text for text in body) // pairs
        if tiles:
            counts.append(len(body) / (tiles * pairs))
    return min(counts, default=float("nan"))


def main():
    print("arch    D  moments  registers  spilled  shared  tensor cores  instructions/pair")
    for architecture in CARDS:
        for dim in (3, 16, 64, 384):
            for moments in (Moments.NONE, Moments.SECOND):
                report, launch = sum_variant(architecture, dim, moments=moments, scheduled=True)
                single_pass = not moments and dim <= 32 and architecture == 90
                count = f"{instructions_per_pair(report, launch):.1f}" if single_pass else "-"
                print(
                    f"{architecture:<6}{dim:3}  {moments.name:7}  {report.registers:9}  "
                    f"{report.spilled_bytes:7}  {report.shared_bytes:6}  "
                    f"{report.tensor_cores!s:12}  {count}"
                )


if __name__ == "__main__":
    main()
