"""Learning a bandwidth, and single training steps."""

import math

import numpy as np
import torch

import torchdensity as td
from benchmarks import datasets, torch_peers
from benchmarks.harness import Contender, Job
from torchdensity._selection.ascent import Ascent


def _held_out_likelihood(x):
    def describe(bandwidth):
        if bandwidth is None:
            return ""
        value = td.KernelDensity(torch.as_tensor(bandwidth)).fit(x.double()).loo_log_prob().mean()
        return f"objective {value:.6f}"

    return describe


def _ascend_with_autograd(x):
    """The same optimiser, start and stopping rule, over chunked plain torch."""
    start = 1.5 * x.std(0) * len(x) ** (-1 / (x.shape[1] + 4))
    ascent = Ascent(
        np.zeros(x.shape[1]), np.full(x.shape[1], -np.inf), 20 * torch.finfo(x.dtype).eps
    )

    def objective(position, rows):
        stretch, total = torch.tensor(position).to(x).requires_grad_(), 0.0
        for chunk in rows.split(torch_peers.chunk_rows(x)):
            h = start * stretch.exp()
            scaled = x / h
            logits = torch.addmm(-0.5 * scaled.square().sum(1), scaled[chunk], scaled.T)
            logits[torch.arange(len(chunk)), chunk] = -math.inf
            values = logits.logsumexp(1) - 0.5 * scaled[chunk].square().sum(1) - h.log().sum()
            (values.sum() / len(rows)).backward()
            total += values.sum().item() / len(rows)
        return total, stretch.grad.cpu().double().numpy()

    everything = torch.randperm(len(x), device=x.device)
    stages = [(everything[:4096], 2e-2)] * (len(x) >= 4 * 4096) + [(everything, 1e-3)]
    for rows, tolerance in stages:
        ascent.climb(lambda p, rows=rows: objective(p, rows), tolerance, 200, lambda value: None)
    return start * torch.tensor(ascent.position).to(x).exp()


def loo(device, data, dim, n, dtype="float32"):
    x, q = datasets.data_and_queries(data, n, None, dim, dtype, device)

    def statsmodels():
        from statsmodels.nonparametric.kernel_density import KDEMultivariate

        array = x.cpu().numpy()
        return Contender(lambda: KDEMultivariate(array, "c" * dim, bw="cv_ml").bw, warm_up=False)

    def one_pass():
        h = td.KernelDensity("loo").fit(x).bandwidth_
        return Contender(lambda: td.KernelDensity(h).fit(x).score(q) and None)

    peers = {
        "statsmodels": statsmodels,
        "torch autograd": lambda: Contender(lambda: _ascend_with_autograd(x), warm_up=False),
        "one scoring pass": one_pass,
    }
    return Job(lambda: td.KernelDensity("loo").fit(x).bandwidth_, peers, _held_out_likelihood(x))


def step(device, data, dim, n, dtype="float32"):
    """Forward and backward to both point sets and a scalar bandwidth."""
    x, q = datasets.data_and_queries(data, n, None, dim, dtype, device)
    inputs = [t.clone().requires_grad_() for t in (q, x, datasets.bandwidth(data, x).mean())]

    def three_lines(q, x, h):
        logits = -0.5 * (torch.cdist(q, x) / h).square()
        return logits.logsumexp(1) - dim * h.log() - math.log(n) - dim / 2 * math.log(2 * math.pi)

    def gradient(function, values=inputs):
        return torch.autograd.grad(function(*values).mean(), values)[0]

    expected = gradient(three_lines, [t.double() for t in inputs])

    def accuracy(actual):
        return f"gradient error {(actual - expected).abs().max() / expected.abs().max():.0e}"

    peers = {"cdist": lambda: Contender(lambda: gradient(three_lines))}
    return Job(lambda: gradient(td.functional.kde_log_prob), peers, accuracy)


def evaluation(device, data, dim, n, m, dtype="float32"):
    """A trainable model in ``eval()``, beside a fixed one of the same bandwidth."""
    x, q = datasets.data_and_queries(data, n, m, dim, dtype, device)
    h = datasets.bandwidth(data, x)
    trainable, fixed = (td.KernelDensity(h, trainable=on).fit(x).eval() for on in (True, False))
    expected = fixed(q)
    peers = {"a fixed model": lambda: Contender(lambda: fixed.score_samples(q))}
    return Job(
        lambda: trainable.score_samples(q),
        peers,
        lambda v: f"differs by {(v - expected).abs().max():.0e}",
    )
