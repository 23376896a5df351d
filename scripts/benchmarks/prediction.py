"""The weighted mean, class posteriors as a loss, and learning to predict."""

import math
import os
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn import functional as F

import torchdensity as td
from benchmarks import datasets
from benchmarks.harness import Contender, Job


def _exact_mean(query, data, values, width):
    distances = torch.cdist(
        query.double(), data.double(), compute_mode="donot_use_mm_for_euclid_dist"
    )
    return (-0.5 * (distances / width).square()).softmax(1) @ values.double()


def _attention(query, data, values, width, biased):
    """Fused attention needs -|x|^2 / 2 as a bias, which it cannot differentiate, or as one more axis."""
    centre, count = data.detach().mean(0), values.shape[1]
    q, k = (query - centre) / width, (data - centre) / width
    bias = -0.5 * k.square().sum(1)
    if not biased:
        q, k = F.pad(q, (0, 1), value=1.0), torch.cat([k, bias[:, None]], 1)
    size = max(q.shape[1], count)
    parts = (x if x.shape[1] == size else F.pad(x, (0, size - x.shape[1])) for x in (q, k, values))
    mask = bias[None, None, None] if biased else None
    means = F.scaled_dot_product_attention(*(x[None, None] for x in parts), mask, scale=1.0)
    return means[0, 0, :, :count]


def mean(device, data, dim, n, backward=False, dtype="float32"):
    """M = N queries and V = D values, with gradients for queries, data and values."""
    x, q = datasets.data_and_queries(data, n, None, dim, dtype, device)
    # Wide enough for many rows to count in any dimension.
    width = max(float(datasets.bandwidth(data, x).mean()), 0.25 * math.sqrt(dim) * (dim > 8))
    values, upstream = torch.randn_like(x), torch.randn_like(q)
    exact = _exact_mean(q[:100], x, values, width)
    leaves = [t.requires_grad_(backward) for t in (q, x, values)]

    def timed(form, **options):
        def run():
            result = form(*leaves, width, **options)
            if backward:
                torch.autograd.grad(result, leaves, upstream)
            return result.detach()

        return run

    peers = {"attention": lambda: Contender(timed(_attention, biased=False))}
    if not backward:
        peers["attention with a bias"] = lambda: Contender(timed(_attention, biased=True))
    return Job(
        timed(td.functional.kernel_mean),
        peers,
        lambda r: f"{(r[:100] - exact).abs().max():.0e}",
        n * n,
    )


def loss(device, n, dim, classes):
    """Forward and backward of the leave-one-out log loss of one batch of embeddings."""
    z, labels = torch.randn(n, dim, device=device), torch.arange(n, device=device) % classes
    rows, width = torch.arange(n, device=device), 0.4 * math.sqrt(dim)
    z.requires_grad_()

    def step(value):
        torch.autograd.grad(value, z)
        return value.item()

    def ours():
        logs = td.functional.class_log_posterior(
            z, z, labels, width, num_classes=classes, exclude=rows
        )
        return step(F.nll_loss(logs, labels))

    def logits():
        u = z / width
        return torch.addmm(-0.5 * u.square().sum(1), u, u.T).fill_diagonal_(-math.inf)

    def by_softmax():
        """Quick, but a faint class underflows."""
        shares = logits().softmax(1) @ F.one_hot(labels, classes).to(z.dtype)
        return step(F.nll_loss(shares.log(), labels))

    def in_log_space():
        logs = logits().log_softmax(1).masked_fill(labels[:, None] != labels, -math.inf)
        return step(-logs.logsumexp(1).mean())

    peers = {"softmax": lambda: Contender(by_softmax), "logsumexp": lambda: Contender(in_log_space)}
    return Job(ours, peers, lambda value: f"loss {value:.5f}", n * n)


def classes(device, n, dim, count, bandwidth):
    """Scoring with ``count`` classes, beside the same model with two."""
    x, q = datasets.data_and_queries("blob", n, n // 4, dim, "float32", device)
    many, two = (td.KernelDensityClassifier(bandwidth).fit(x, np.arange(n) % c) for c in (count, 2))
    peers = {"two classes": lambda: Contender(lambda: two.predict_log_proba(q))}
    return Job(lambda: many.predict_log_proba(q), peers, lambda logs: f"{logs.shape[1]} columns")


def _labelled(name):
    """Training rows and labels, then held-out ones: the published split, or a seeded quarter."""
    folder = Path(os.environ.get("TORCHDENSITY_DATA", "TORCHDENSITY_DATA"))
    if name == "intents":
        parts = np.load(folder / "intents.npz")
        return [x for p in ("train", "test") for x in (parts[p].astype("f4"), parts[f"{p}_label"])]
    if (folder / f"{name}_train.csv").exists():
        tables = [pd.read_csv(folder / f"{name}_{part}.csv") for part in ("train", "test")]
    else:
        table = pd.read_csv(folder / f"{name}.csv")
        order = np.random.default_rng(7).permutation(len(table))
        tables = [table.iloc[rows] for rows in np.split(order, [len(table) * 3 // 4])]
    return [x for t in tables for x in (t.iloc[:, :-1].to_numpy("f4"), t.label.to_numpy())]


def classify(device, data):
    """Fit and score, for the held-out accuracy and log loss."""
    x, y, q, truth = _labelled(data)
    truth = np.searchsorted(np.unique(y), truth)

    def describe(logs):
        return (
            f"{np.mean(logs.argmax(1) == truth):.2%}, {-logs[np.arange(len(q)), truth].mean():.3f}"
        )

    def once(model, rows=x):
        return lambda: Contender(lambda: model.fit(rows, y).predict_log_proba(q), warm_up=False)

    scaler = StandardScaler(with_mean=data != "intents", with_std=data != "intents")
    logistic = make_pipeline(scaler, LogisticRegression(C=100, max_iter=300))
    peers = {
        "scott": once(td.KernelDensityClassifier("scott")),
        "logistic": once(logistic, x.astype("f8")),
    }
    return Job(once(td.KernelDensityClassifier())().run, peers, describe)


def band(device, n):
    """The share of fresh rows in the 90% band, and its mean width over the true one's."""
    x = torch.rand(n + 4000, 2, dtype=torch.float64) * 4 - 2
    spread = 0.2 + 0.15 * x[:, 1].abs()
    y = (2 * x[:, 0]).sin() + x[:, 1] ** 2 / 2 + spread * torch.randn_like(spread)

    def ends(bandwidth):
        return (
            td.ConditionalKernelDensity(bandwidth).fit(x[:n], y[:n]).quantile(x[n:], [0.05, 0.95]).T
        )

    def describe(found):
        inside, width = (found[0] < y[n:]) & (y[n:] < found[1]), (found[1] - found[0]).mean()
        return f"{inside.double().mean():.1%}, {width / (3.29 * spread[n:].mean()):.2f} times"

    return Job(
        lambda: ends("auto"), {"plain kernels": lambda: Contender(lambda: ends("loo"))}, describe
    )


def _squared_error(x, y, degree, widths):
    shares = (
        (-0.5 * torch.cdist(x / widths, x / widths).square()).fill_diagonal_(-math.inf).softmax(1)
    )
    if degree == 0:
        return float((shares @ y - y).square().mean())
    design = F.pad(x, (1, 0), value=1.0)
    gram = (shares @ (design[:, :, None] * design[:, None]).flatten(1)).unflatten(
        1, (design.shape[1], -1)
    )
    slopes = torch.linalg.pinv(gram, hermitian=True) @ (shares @ (design * y[:, None]))[..., None]
    return float(((design * slopes[..., 0]).sum(1) - y).square().mean())


def _log_loss(x, y, widths):
    """The first width is y's."""
    logs = (-0.5 * torch.cdist(x / widths[1:], x / widths[1:]).square()).fill_diagonal_(-math.inf)
    joint = logs.log_softmax(1) - 0.5 * ((y[:, None] - y) / widths[0]).square()
    return float((widths[0] * math.sqrt(math.tau)).log() - joint.logsumexp(1).mean())


def learn(device, n, dim, model):
    """statsmodels takes minutes, so one evaluation of its objective is timed, and multiplied by the
    number that its optimiser needs from its own start."""
    x = torch.rand(n, dim, dtype=torch.float64) * 2 - 1
    y = (3 * x[:, 0]).sin() + x[:, 1] ** 2 + (0.3 + 0.15 * x[:, 0]) * torch.randn(n).double()
    conditional, degree = model in ("conditional", "centred"), int(model == "linear")

    def objective(widths):
        widths = torch.as_tensor(widths).abs()
        return _log_loss(x, y, widths) if conditional else _squared_error(x, y, degree, widths)

    def quick_objective(widths):
        """The same, by this package: what statsmodels' optimiser climbs here."""
        widths, rows = torch.as_tensor(widths).abs(), torch.arange(n)
        if not conditional:
            return float(
                (td.KernelRegressor(widths, degree).fit(x, y).loo_predict() - y).square().mean()
            )
        pairs = ((x, widths[1:]), (torch.column_stack([y, x]), widths))
        given, joint = (td.functional.kde_log_prob(z, z, h, exclude=rows) for z, h in pairs)
        return float((given - joint).mean())

    def ours():
        if not conditional:
            return td.KernelRegressor(degree=degree).fit(x.to(device), y).bandwidth_.cpu()
        fit = td.ConditionalKernelDensity("auto" if model == "centred" else "loo").fit(
            x.to(device), y
        )
        return None if model == "centred" else torch.cat([fit.y_bandwidth_, fit.bandwidth_]).cpu()

    def statsmodels():
        from scipy.optimize import fmin
        from statsmodels.nonparametric.api import KDEMultivariateConditional, KernelReg

        columns = torch.column_stack([y, x]) if conditional else x
        start = 1.06 * columns.numpy().std(0) * n ** (-1 / (4 + columns.shape[1]))
        scale, options = (n, {"xtol": 1e-3}) if conditional else (1, {})
        found, _, _, evaluations, _ = fmin(
            lambda h: scale * quick_objective(h),
            start,
            maxiter=1e3,
            maxfun=1e3,
            disp=0,
            full_output=True,
            **options,
        )
        if conditional:
            peer = KDEMultivariateConditional(y.numpy(), x.numpy(), "c", "c" * dim, bw=start)
            arguments, evaluate = (start, np.log), peer.loo_likelihood
        else:
            peer = KernelReg(y.numpy(), x.numpy(), "c" * dim, "ll" if degree else "lc", bw=start)
            arguments, evaluate = (start, peer.est[peer.reg_type]), peer.cv_loo
        return Contender(lambda: (evaluate(*arguments), found)[1], 1 / evaluations, warm_up=False)

    return Job(
        ours,
        {"statsmodels": statsmodels},
        lambda h: "" if h is None else f"objective {objective(h):.6f}",
    )
