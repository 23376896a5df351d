"""The Triton kernels for local covariances compile for a real card, within its registers."""

from types import SimpleNamespace

import pytest
import torch

from torchdensity._engine.local.shapes import DenseShapes, Kernels, Queries

triton_report = pytest.importorskip("triton_report", reason="Triton is not installed")
local = pytest.importorskip("torchdensity._engine.triton.local")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run for real here")


@pytest.mark.parametrize(
    ("dim", "dtype", "excluding"), [(2, torch.float64, True), (7, torch.float32, False)]
)
def test_every_pass_fits(dim, dtype, excluding):
    points, ids = torch.zeros(300, dim), torch.arange(300) if excluding else None
    sums, shapes = points[:, 0], DenseShapes(points.diag_embed(), points)
    job = Kernels(points, sums, shapes, ids), Queries(points, ids)
    for kernel, plan in (
        (local.by_query_kernel, local.plan_by_query(*job, None, dtype)),
        (local.by_query_kernel, local.plan_by_query(*job, sums, dtype)),
        (local.by_kernel_kernel, local.plan_by_kernel(*job, sums, dtype, sums)),
    ):
        report = triton_report.compile_kernel(kernel, plan[1], SimpleNamespace(options={}), 90)
        assert report.spilled_bytes == 0
        assert report.shared_bytes <= 48 * 1024
