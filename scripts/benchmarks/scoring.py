"""Fit + score, and the cost of gradients and of float64."""

import functools
import math

import numpy as np
import torch

import torchdensity as td
from benchmarks import datasets, torch_peers
from benchmarks.harness import Contender, Job

CONTRACT = {torch.float32: (1e-4, 1e-5), torch.float64: (1e-10, 1e-12)}
SKLEARN_KERNELS = ("gaussian", "tophat", "epanechnikov", "exponential", "linear", "cosine")
PROFILES = {
    "tophat": lambda r: (r <= 1).to(r.dtype).log(),
    "epanechnikov": lambda r: (1 - r * r).clamp_min(0).log(),
    "linear": lambda r: (1 - r).clamp_min(0).log(),
    "biweight": lambda r: 2 * (1 - r * r).clamp_min(0).log(),
    "triweight": lambda r: 3 * (1 - r * r).clamp_min(0).log(),
    "tricube": lambda r: 3 * (1 - r**3).clamp_min(0).log(),
    "cosine": lambda r: torch.where(r < 1, torch.cos(r * math.pi / 2), 0).log(),
    "parzen": lambda r: (r <= 0.5).to(r.dtype).log(),
    "exponential": lambda r: -r,
    "logistic": lambda r: math.log(4) - r - 2 * torch.log1p(torch.exp(-r)),
    "gaussian": lambda r: -0.5 * r * r,
}


def brute_force_block(kernel, query, data, **options):
    distance = torch.cdist(query, data, math.inf if kernel == "parzen" else 2, **options)
    return PROFILES[kernel](distance).logsumexp(1)


def log_peak(kernel, width):
    point = width.new_zeros(1, len(width), dtype=torch.float64)
    return td.functional.kde_log_prob(point, point, width, kernel).item()


def contract_checker(query, data, width, kernel="gaussian", checked=128):
    """Errors at the first queries against float64 brute force, as a share of what is allowed."""
    near, tail = CONTRACT[data.dtype]
    block = functools.partial(
        brute_force_block, kernel, compute_mode="donot_use_mm_for_euclid_dist"
    )
    scaled = [points.double() / width.double() for points in (query[:checked], data)]
    height = (torch_peers.chunked(block, *scaled) - math.log(len(data))).cpu()
    expected = height + log_peak(kernel, width)
    allowed = near - tail * height + 2 * torch.finfo(data.dtype).eps * expected.abs()

    def describe(result):
        actual = torch.as_tensor(result).detach()[:checked].cpu().double()
        error = (actual - expected[: len(actual)]).abs().nan_to_num(0.0, math.inf)
        share = (error / allowed[: len(actual)]).nan_to_num(0.0, math.inf)
        return f"error {error.max():.0e} ({share.max():.2g} of allowed)"

    return describe


def score(
    device, data, dim, n, m=None, dtype="float32", kernel="gaussian", width=1.0, interface="module"
):
    x, q = datasets.data_and_queries(data, n, m, dim, dtype, device)
    h = datasets.bandwidth(data, x, width)
    if kernel != "gaussian":
        h = (
            h
            * td.KernelDensity("scott", kernel=kernel).fit(x).bandwidth_
            / td.KernelDensity("scott").fit(x).bandwidth_
        )
    constant, log_volume = log_peak(kernel, h) - math.log(n), h.log().sum().item()
    arrays = x.cpu().numpy(), q.cpu().numpy(), h.cpu().numpy()
    fitted = td.KernelDensity(h, kernel).fit(x)
    ours = {
        "module": lambda: td.KernelDensity(h, kernel).fit(x)(q),
        "functional": lambda: td.functional.kde_log_prob(q, x, h, kernel),
        "numpy": lambda: (
            td.KernelDensity(arrays[2], kernel).fit(arrays[0]).score_samples(arrays[1])
        ),
        "fitted": lambda: fitted(q),
    }[interface]

    def part(pairs):
        """As many queries as make about so many pairs on the CPU, and their share of the job."""
        rows = min(len(q), max(128, int(pairs * (2000 if x.is_cuda else 1) / (n * (1 + dim / 16)))))
        return rows, rows / len(q)

    def in_torch(log_sum, pairs=4e8):
        rows, share = part(pairs)
        if interface == "fitted":
            scaled = x / h
            return Contender(lambda: log_sum(q[:rows] / h, scaled) + constant, share)
        return Contender(lambda: log_sum(q[:rows] / h, x / h) + constant, share)

    def in_library(fit, evaluate, pairs):
        rows, share = part(pairs)
        model = fit() if interface == "fitted" or share < 1 else None
        return Contender(
            lambda: evaluate(model or fit(), rows) - log_volume, share, warm_up=share == 1
        )

    def scipy():
        from scipy.stats import gaussian_kde

        def fit():
            model = gaussian_kde((arrays[0] / arrays[2]).T)
            model.cho_cov = np.eye(dim)
            return model

        return in_library(
            fit, lambda model, rows: model.logpdf((arrays[1][:rows] / arrays[2]).T), 1e7
        )

    def scikit_learn():
        from sklearn.neighbors import KernelDensity

        model = KernelDensity(kernel=kernel, rtol=CONTRACT[x.dtype][0])
        return in_library(
            lambda: model.fit(arrays[0] / arrays[2]),
            lambda model, rows: model.score_samples(arrays[1][:rows] / arrays[2]),
            1e7,
        )

    def torch_kde():
        from torchkde import KernelDensity

        return in_library(
            lambda: KernelDensity(bandwidth=1.0).fit(x / h),
            lambda model, rows: model.score_samples(q[:rows] / h),
            5e6,
        )

    def blockwise(block):
        return in_torch(functools.partial(torch_peers.chunked, block), 1e8)

    peers = {"cdist": lambda: blockwise(functools.partial(brute_force_block, kernel))}
    if kernel in SKLEARN_KERNELS:
        peers["scikit-learn"] = scikit_learn
    if kernel == "gaussian":
        peers |= {
            "attention": lambda: in_torch(lambda q, x: torch_peers.attention(q, x)[0]),
            "torch.compile": lambda: blockwise(torch_peers.compiled_block(dim)),
            "KeOps": lambda: in_torch(torch_peers.keops, 1e8),
            "SciPy": scipy,
            "torch-kde": torch_kde,
        }
    return Job(ours, peers, contract_checker(q, x, h, kernel), n * len(q))


def backward(device, data, dim, n, dtype="float32"):
    """Gradients to queries, data, weights and a per-axis bandwidth, beside our own forward pass."""
    x, q = datasets.data_and_queries(data, n, None, dim, dtype, device)
    h, weights = datasets.bandwidth(data, x), torch.ones_like(x[:, 0])

    def both_ways():
        q_, x_, h_, weights_ = (t.detach().requires_grad_() for t in (q, x, h, weights))
        value = td.functional.kde_log_prob(q_, x_, h_, weights=weights_)
        value.sum().backward()
        return value

    def in_torch(block):
        rows = min(n, max(128, int((2e11 if x.is_cuda else 5e7) / n / (1 + dim / 16))))

        def run():
            q_, x_, h_ = (t.detach().requires_grad_() for t in (q[:rows], x, h))
            values = []
            for part in q_.split(torch_peers.chunk_rows(x)):
                values.append(block(part / h_, x_ / h_) + log_peak_constant)
                values[-1].sum().backward()
            return torch.cat(values)

        return Contender(run, rows / n)

    log_peak_constant = log_peak("gaussian", h) - math.log(n)
    peers = {
        "forward alone": lambda: Contender(
            lambda: td.functional.kde_log_prob(q, x, h, weights=weights)
        ),
        "cdist": lambda: in_torch(torch_peers.cdist_block),
        "torch.compile": lambda: in_torch(torch_peers.compiled_block(dim)),
    }
    return Job(both_ways, peers, contract_checker(q, x, h), n * n)


def double(device, data, dim, n):
    """float64 beside our own float32."""
    x, q = datasets.data_and_queries(data, n, None, dim, "float64", device)
    h, singles = datasets.bandwidth(data, x), (x.float(), q.float())
    peers = {"float32": lambda: Contender(lambda: td.KernelDensity(h).fit(singles[0])(singles[1]))}
    return Job(lambda: td.KernelDensity(h).fit(x)(q), peers, contract_checker(q, x, h), n * n)
