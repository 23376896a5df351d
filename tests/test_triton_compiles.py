"""The Triton kernels compile for real cards, within their registers and shared memory.

Each compilation takes a second or two, so this is a covering set: every loop on some card, and on
every card what is particular to it.
"""

import itertools

import pytest
import torch
from brute_force import KERNELS
from stand_in import stand_in

import torchdensity as td
from torchdensity._engine.columns import Moments
from torchdensity.cli.self_test import CHECKS

triton_report = pytest.importorskip("triton_report", reason="Triton is not installed")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run for real here")

AMD, DOUBLE = "gfx90a", torch.float64
SUMS = [
    (75, {"dim": 64}),
    *(
        (architecture, {"dim": 2, "kernel": kernel, "moments": Moments.SECOND})
        for architecture, kernel in zip(itertools.cycle((75, 80, 86, 90, 100, AMD)), KERNELS)
    ),
    (80, {"dim": 16, "moments": Moments.SECOND, "scheduled": True}),
    (90, {"dim": 64, "scheduled": True}),
    (80, {"dim": 200, "dtype": DOUBLE, "moments": Moments.FIRST}),
    (80, {"dim": 8, "kernel": "logistic", "moments": Moments.RADIAL, "extras": True}),
    (86, {"dim": 64, "scheduled": True}),
    (90, {"dim": 200, "moments": Moments.SECOND, "extras": True}),
    (90, {"dim": 64, "kernel": "parzen", "scheduled": True}),
    (100, {"dim": 9, "scheduled": True}),
    (100, {"dim": 64}),
    (100, {"dim": 24, "moments": Moments.FIRST}),
    (AMD, {"dim": 3, "scheduled": True}),
    (AMD, {"dim": 40, "kernel": "tricube", "moments": Moments.SECOND, "extras": True}),
]


def describe(variant):
    if isinstance(variant, dict):
        return "-".join(f"{key}={getattr(value, 'name', value)}" for key, value in variant.items())


def assert_fits(report, architecture):
    assert report.spilled_bytes <= 32
    assert report.shared_bytes <= triton_report.CARDS[architecture].shared_bytes


@pytest.mark.parametrize(("architecture", "variant"), SUMS, ids=describe)
def test_kernel_sum_fits(architecture, variant):
    report, _ = triton_report.sum_variant(architecture, **variant)
    assert_fits(report, architecture)
    suits = variant["dim"] > 8 and "dtype" not in variant and "kernel" not in variant
    assert report.tensor_cores == (suits and architecture not in (75, AMD))


@pytest.mark.parametrize("dim", [3, 16])
def test_the_main_loop_is_lean(dim):
    report, launch = triton_report.sum_variant(90, dim, scheduled=True)
    assert_fits(report, 90)
    assert triton_report.instructions_per_pair(report, launch) <= 12


@pytest.mark.parametrize(
    ("architecture", "dim", "k", "dtype", "extras"),
    [
        (75, 200, 1000, DOUBLE, True),
        (86, 64, 1, torch.float32, True),
        (100, 24, 10, torch.float32, False),
        (AMD, 24, 10, torch.float32, True),
    ],
)
def test_nearest_fits(architecture, dim, k, dtype, extras):
    report = triton_report.nearest_variant(architecture, dim, k, dtype, extras)
    assert_fits(report, architecture)
    assert report.tensor_cores == (architecture in (86, 100))


def test_a_warp_between_mirrors_fits():
    model = td.KernelDensity("scott", warp=True, bounds=(0, None)).fit(torch.randn(99).exp() ** 2)
    reports = {}

    def compile_instead(kernel, *launch):
        reports[kernel.fn.__name__] = triton_report.report_on(kernel, *launch)

    with stand_in("cuda", compile_instead) as mode, triton_report.targeting(80):
        model.to(mode.device)(torch.ones(1, device=mode.device))
    assert_fits(reports["warp_kernel"], 80)


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        (90, "small sums with weights, scales and exclusion"),
        (AMD, "small sums in float64"),
        (75, "small sums with a compact kernel"),
        (80, "a warp and a matrix bandwidth"),
        (AMD, "a warp and a matrix bandwidth"),
        (86, "climbing to a mode"),
        (AMD, "climbing to a mode"),
        (100, "tiled sums in 3 dimensions"),
        (100, "weighted means and gradients"),
        (AMD, "weighted means and gradients"),
        (AMD, "local covariances"),
    ],
)
def test_every_launch_of_a_call_fits(architecture, name, monkeypatch):
    # With no kernel running, a climb would never end.
    monkeypatch.setattr("torchdensity.modes.climbing.POLISH_STEPS", 1)
    monkeypatch.setattr("torchdensity.modes.climbing._STEPS_UNSEEN", 1)
    check, reports = next(check for check in CHECKS if check.name == name), []

    def compile_instead(*launch):
        reports.append(triton_report.report_on(*launch))

    with (
        stand_in("cuda", compile_instead) as mode,
        triton_report.targeting(architecture),
        td.use_backend("triton"),
    ):
        query, data = (
            torch.randn(n, check.dim, dtype=check.dtype, device=mode.device).requires_grad_()
            for n in (300, 1500)
        )
        value = check.run(query, data)
        if check.gradients:
            value.sum().backward()
    in_two_launches = ("a warp and a matrix bandwidth", "tiled sums in 3 dimensions")
    assert len(reports) >= (2 if name in in_two_launches else 3)
    for report in reports:
        assert_fits(report, architecture)
