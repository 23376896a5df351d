"""The information estimates beside their peers, each with its error."""

import numpy as np
import torch
from scipy.stats import differential_entropy
from sklearn.feature_selection import mutual_info_classif, mutual_info_regression

from benchmarks import information_laws as laws
from benchmarks import information_peers as peers
from benchmarks.harness import Contender, Job
from torchdensity import functional


def _error(answer):
    return lambda value: f"error {np.abs(np.asarray(value) - answer).min():.3f}"


def pair(device, family, n, dim=1):
    (x, y), answer = laws.INFORMATION[family][0](np.random.default_rng(0), n, dim)
    tool = mutual_info_classif if y.dtype.kind == "i" else mutual_info_regression
    rivals = {"scikit-learn": lambda: Contender(lambda: tool(x, y[:, 0], random_state=0))}
    if dim > 1:
        rivals = {"Kraskov": lambda: Contender(lambda: peers.kraskov(x, y, [3]))}
    x_here, y_here = (torch.as_tensor(v, device=device) for v in (x, y))
    return Job(lambda: functional.mutual_information(x_here, y_here).item(), rivals, _error(answer))


def features(device, family, n, columns):
    """Each of many columns against one target, as in feature selection."""
    random = np.random.default_rng(0)
    (x, y), answer = laws.INFORMATION[family][0](random, n, 1)
    x = np.hstack([x, random.permuted(x.repeat(columns - 1, 1), axis=0)])
    answers = np.eye(columns)[0] * answer
    tool = mutual_info_classif if y.dtype.kind == "i" else mutual_info_regression
    rivals = {
        f"scikit-learn, {jobs} jobs": lambda jobs=jobs: Contender(
            lambda: tool(x, y[:, 0], random_state=0, n_jobs=jobs)
        )
        for jobs in (1, torch.get_num_threads())
    }
    x_here, y_here = (torch.as_tensor(v, device=device) for v in (x.T[..., None], y))
    return Job(
        lambda: functional.mutual_information(x_here, y_here).cpu().numpy(),
        rivals,
        lambda values: f"mean error {np.abs(values - answers).mean():.3f}",
    )


def entropy(device, family, n, dim=1):
    (x,), answer = laws.ENTROPY[family][0](np.random.default_rng(0), n, dim)
    rivals = {"Kozachenko-Leonenko": lambda: Contender(lambda: peers.kozachenko_leonenko(x, [3]))}
    if dim == 1:
        rivals["SciPy"] = lambda: Contender(lambda: differential_entropy(x))
    here = torch.as_tensor(x, device=device)
    return Job(lambda: functional.entropy(here).item(), rivals, _error(answer))


def loss(device, name, n, dim):
    """Forward and backward by default, beside the same function with a bandwidth given."""
    x, y = torch.randn(2, n, dim, device=device)
    samples = [x.requires_grad_()] + [y] * (name != "entropy")

    def run(*bandwidth):
        value = getattr(functional, name)(*samples, *bandwidth)
        return torch.autograd.grad(value, x) and value.item()

    answer = dim * laws.NORMAL * (name == "entropy")
    return Job(run, {"a given bandwidth": lambda: Contender(lambda: run(0.5))}, _error(answer))
