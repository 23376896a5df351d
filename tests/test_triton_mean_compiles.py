"""The weighted mean's Triton kernels compile for real cards, within their shared memory."""

import pytest
import torch
from test_weighted_mean import random_terms

import torchdensity as td
from torchdensity._engine import mean_passes
from torchdensity._engine.mean_job import Upstream

triton_report = pytest.importorskip("triton_report", reason="Triton is not installed")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run for real here")


@pytest.mark.parametrize(
    ("architecture", "dtype", "dim", "classes", "kernel", "scheduled"),
    [(90, torch.float32, 24, 0, "gaussian", True), (80, torch.float64, 2, 3, "biweight", False)],
)
def test_both_passes_fit(monkeypatch, architecture, dtype, dim, classes, kernel, scheduled):
    from torchdensity._engine.triton import layout, mean, mean_kernel

    if scheduled:
        monkeypatch.setattr(layout, "PRUNING_FROM", {"min_queries": 1, "min_pairs": 1})
    with td.use_backend("torch"):
        terms = random_terms(dtype, 1, 9, 9, dim, 100, classes, True, True)
        prepared = mean_passes.prepare(terms, kernel, classes or 1)
    job, sums = prepared.job, mean_passes.forward(prepared, True)
    arranged, upstream = mean.arrange(job), Upstream(sums.log_sums, None if classes else sums.means)
    plans = [(mean_kernel.mean_kernel, mean.plan_means(job, arranged))]
    for swapped in (False, True):
        plan = mean.plan_gradients(job, arranged, sums, upstream, swapped)
        plans.append((mean_kernel.gradient_kernel, plan))
    for function, (_, arguments, launch) in plans:
        report = triton_report.compile_kernel(function, arguments, launch, architecture)
        assert report.spilled_bytes == 0
        assert report.shared_bytes <= 64 * 1024
