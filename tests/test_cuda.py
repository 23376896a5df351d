"""What only a real GPU can show. It needs torch alone, so it also runs as a script."""

import contextlib
import itertools
import math
import sys
import unittest
from unittest import mock

import torch

import torchdensity as td
from torchdensity.functional import kde_log_prob, knn

DIRECT_WORK = "torchdensity._engine.direct._MOST_GPU_WORK"


def brute_force(query, data, width):
    distances = torch.cdist(
        query.double(), data.double(), compute_mode="donot_use_mm_for_euclid_dist"
    )
    height = (-0.5 * (distances / width) ** 2).logsumexp(1) - math.log(len(data))
    return height - data.shape[1] * math.log(width * math.sqrt(2 * math.pi)), height


@unittest.skipUnless(torch.cuda.is_available(), "needs a CUDA device")
class OnCuda(unittest.TestCase):
    def setUp(self):
        self.enterContext(td.use_backend("triton"))
        self.addCleanup(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high")
        torch.manual_seed(0)

    def check(self, query, data, width, rows=slice(200)):
        actual = kde_log_prob(query, data, width)[rows]
        expected, height = brute_force(query[rows], data, width)
        allowed = 1e-4 - 1e-5 * height + 2.4e-7 * expected.abs()
        self.assertLessEqual(((actual - expected).abs() / allowed).max().item(), 1)

    def test_small_jobs_meet_the_contract_under_tf32(self):
        for dim, direct in itertools.product((3, 16, 64, 384), (True, False)):
            data = torch.randn(1500, dim, device="cuda")
            data[::2] += 1e4
            for query in (data[:300], data[:300] + torch.randn_like(data[:300])):
                with contextlib.nullcontext() if direct else mock.patch(DIRECT_WORK, 0):
                    self.check(query, data, 0.8)
                    self.check(query[1::2], data[1::2], 0.8)

    def test_small_gradients_and_neighbours(self):
        for dim in (3, 40):
            inputs = [torch.randn(n, dim, device="cuda", requires_grad=True) for n in (200, 900)]
            actual = torch.autograd.grad(kde_log_prob(*inputs, 1.0).sum(), inputs)
            expected = torch.autograd.grad(brute_force(*inputs, 1.0)[0].sum(), inputs)
            torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
            distances = (
                torch.cdist(*(x.detach().double() for x in inputs)).topk(40, largest=False).values
            )
            torch.testing.assert_close(knn(*inputs, 40)[0].double(), distances, atol=0, rtol=1e-5)

    def test_small_strided_input_on_another_stream(self):
        with torch.cuda.stream(torch.cuda.Stream()):
            self.check(
                torch.randn(24, 300, device="cuda").T[:, ::2],
                torch.randn(999, 36, device="cuda")[:, ::3],
                1.0,
            )

    def test_pruned_and_lattice_jobs(self):
        for dim in (2, 8, 32):
            data = torch.randn(300_000, dim, device="cuda") + 8 * torch.randint(
                5, (300_000, 1), device="cuda"
            )
            self.check(data + 0.1, data, 0.3)

    def test_offsets_past_two_to_the_31(self):
        if torch.cuda.mem_get_info()[0] < 60e9:
            self.skipTest("needs 60 GB of free device memory")
        query = torch.randn(2**28 + 999, 8, device="cuda")
        self.check(query, query[:100].clone(), 1.0, slice(-200, None))

    def test_scoring_a_fitted_model_does_not_wait_for_the_device(self):
        data = torch.randn(5000, 8, device="cuda")
        kde, rows = (
            td.KernelDensity("scott", trainable=True).fit(data),
            torch.arange(500, device="cuda"),
        )
        kde(data[rows], exclude=rows).mean().backward()
        self.addCleanup(torch.cuda.set_sync_debug_mode, 0)
        torch.cuda.set_sync_debug_mode("error")
        kde(data[rows], exclude=rows).mean().backward()
        torch.cuda.set_sync_debug_mode(0)
        self.assertTrue(kde.log_stretch.grad.isfinite().all())

    def test_a_training_step_is_captured_in_a_graph(self):
        query, data = (torch.randn(n, 8, device="cuda", requires_grad=True) for n in (300, 900))

        def step():
            return torch.autograd.grad(kde_log_prob(query, data, 1.0).mean(), (query, data))

        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = step()
        query.detach().normal_()
        graph.replay()
        torch.testing.assert_close(captured, step())


if __name__ == "__main__":
    unittest.main(argv=[sys.argv[0], "-v", *(f"-k{word}" for word in sys.argv[1:])])
