"""Seeded point sets, and public tables from the folder named by TORCHDENSITY_DATA."""

import os
from pathlib import Path

import numpy as np
import torch

CLUSTERS = 30


def table(name):
    """A NumPy file, or a CSV file's numeric columns without any label."""
    folder = os.environ.get("TORCHDENSITY_DATA")
    if folder is None:
        raise FileNotFoundError(f"set TORCHDENSITY_DATA to a folder that holds {name}.csv")
    if (array := Path(folder) / f"{name}.npy").exists():
        return np.load(array).astype(np.float64)
    with (Path(folder) / f"{name}.csv").open() as file:
        columns = [i for i, c in enumerate(next(file).strip().split(",")) if c != "label"]
        return np.loadtxt(file, delimiter=",", usecols=columns, ndmin=2)


def points(kind, count, dim):
    """float64 points. A table is resampled with a jitter of 1% of its spread if it is too short."""
    noise = torch.randn(count, dim, dtype=torch.float64)
    if kind == "blob":
        return noise
    if kind == "clustered":
        return noise + 10 * torch.randn(CLUSTERS, dim).double()[torch.randint(CLUSTERS, (count,))]
    if kind == "cauchy":
        return noise.cauchy_()
    if kind == "ties":
        return (2 * noise).round() / 2
    if kind == "sorted":
        return noise[noise[:, 0].argsort()]
    rows = torch.from_numpy(table(kind))[:, :dim]
    if count <= len(rows):
        return rows[torch.randperm(len(rows))[:count]]
    return rows[torch.randint(len(rows), (count,))] + 0.01 * rows.std(0) * noise


def data_and_queries(kind, n, m, dim, dtype, device):
    both = points(kind, n + (m or n), dim).to(device, getattr(torch, dtype))
    if kind == "sorted":
        is_query = torch.zeros(len(both), dtype=torch.bool, device=device)
        is_query[torch.randperm(len(both))[n:]] = True
        return both[~is_query], both[is_query]
    return both[:n], both[n:]


def bandwidth(kind, data, width=1.0):
    """Scott's rule per axis, on the scale of one cluster or of the Cauchy core; times ``width``."""
    count, dim = data.shape
    spread = torch.ones_like(data[0]) if kind in ("clustered", "cauchy") else data.std(0)
    return width * spread * (count / CLUSTERS if kind == "clustered" else count) ** (-1 / (dim + 4))
