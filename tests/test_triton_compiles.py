"""Every Triton variant compiles for real cards, within their registers and shared memory."""

import pytest
import torch
from brute_force import KERNELS

from torchdensity._engine.columns import Moments

triton_report = pytest.importorskip("triton_report", reason="Triton is not installed")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run for real here")

SINGLE, DOUBLE = torch.float32, torch.float64
# Every loop meets every level of moments, and every kernel and option is compiled at least once.
VARIANTS = [
    *({"dim": d, "moments": m, "scheduled": d < 20} for d in (3, 16, 200) for m in Moments),
    *(
        {"dim": d, "moments": m, "extras": True}
        for d in (8, 64)
        for m in (Moments.NONE, Moments.SECOND)
    ),
    *({"dim": 2, "kernel": k, "moments": Moments.SECOND} for k in KERNELS[1:]),
    *(
        {"dim": d, "dtype": DOUBLE, "moments": m}
        for d in (3, 200)
        for m in (Moments.NONE, Moments.SECOND)
    ),
    {"dim": 8},
    {"dim": 64, "scheduled": True},
    {"dim": 64, "kernel": "logistic"},
    {"dim": 64, "kernel": "parzen", "scheduled": True},
    {"dim": 2, "kernel": "logistic", "dtype": DOUBLE, "moments": Moments.SECOND, "extras": True},
]


def describe(variant):
    return "-".join(f"{name}={getattr(value, 'name', value)}" for name, value in variant.items())


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("variant", VARIANTS, ids=describe)
def test_kernel_sum_fits(architecture, variant):
    report, _ = triton_report.sum_variant(architecture, **variant)
    assert report.spilled_bytes == 0
    assert report.shared_bytes <= triton_report.SHARED_MEMORY_LIMIT[architecture]
    on_tensor_cores = (
        variant["dim"] > 8 and "dtype" not in variant and variant.get("kernel") != "parzen"
    )
    assert report.tensor_cores == on_tensor_cores


@pytest.mark.parametrize("dim", [3, 16])
def test_the_main_loop_is_lean(dim):
    report, launch = triton_report.sum_variant(90, dim, scheduled=True)
    assert triton_report.instructions_per_pair(report, launch) <= 12


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("dim", "k", "dtype", "extras"),
    [
        (3, 10, SINGLE, False),
        (8, 1000, SINGLE, True),
        (64, 1, SINGLE, True),
        (200, 10, DOUBLE, True),
    ],
)
def test_nearest_fits(architecture, dim, k, dtype, extras):
    report = triton_report.nearest_variant(architecture, dim, k, dtype, extras)
    assert report.spilled_bytes == 0
    assert report.shared_bytes <= triton_report.SHARED_MEMORY_LIMIT[architecture]
    assert report.tensor_cores == (dim == 64)
