"""Tables with known outliers: nine of the ODDS collection, and more made in its manner.

A made table takes some classes of a labelled set as inliers, and a few rows of others as outliers.
"""

import os
from pathlib import Path

import numpy as np
from sklearn import datasets

MOST_ROWS = 3000
# The detector's constants were chosen on these tables alone.
TUNING = ["cardio", "letter", "pima", "shuttle", "musk"]
TUNING += ["digits: 0", "digits: not 3 8", "pendigits: 0", "pendigits: not 2 7", "wine: 0"]
TUNING += ["magic_gamma: 1", "oil_flow: 0"]
# "SET: a" has class a as its outliers; "SET: not a b" has all classes but a and b.
SET_ASIDE = ["glass", "vertebral", "wbc", "satimage-2"]
SET_ASIDE += ["digits: 4", "digits: not 0 6", "digits: not 1", "pendigits: 4", "pendigits: 8"]
SET_ASIDE += ["pendigits: not 3 5 9", "wine: 2", "iris: 2", "breast_cancer: 0", "oil_flow: 2"]
SET_ASIDE += ["letter: 12", "letter: not 0 1 2"]


def _labelled(name):
    if hasattr(datasets, f"load_{name}"):
        return getattr(datasets, f"load_{name}")(return_X_y=True)
    suffix = "_train" if name in ("pendigits", "oil_flow") else ""
    cells = np.loadtxt(data_folder() / f"{name}{suffix}.csv", str, delimiter=",", skiprows=1)
    return cells[:, :-1].astype(float), np.unique(cells[:, -1], return_inverse=True)[1]


def data_folder():
    return Path(os.environ["TORCHDENSITY_DATA"])


def table(name):
    """Rows, and True for the outliers, which are 4% of a made table."""
    if ":" not in name:
        archive = np.load(data_folder() / "outliers.npz")
        return archive[name], archive[f"{name}_label"] == 1
    source, words = name.split(": ")
    X, labels = _labelled(source)
    odd = np.isin(labels, [int(w) for w in words.removeprefix("not ").split()]) != ("not" in words)
    random = np.random.default_rng(0)
    inliers = random.permutation(np.flatnonzero(~odd))[: MOST_ROWS * 24 // 25]
    rows = np.concatenate([inliers, random.permutation(np.flatnonzero(odd))[: len(inliers) // 24]])
    rows = random.permutation(rows)
    return X[rows].astype(np.float32), odd[rows]


def clean_split(odd):
    """True for the training rows: half of the inliers."""
    inliers = np.random.default_rng(0).permutation(np.flatnonzero(~odd))
    return np.isin(np.arange(len(odd)), inliers[: len(inliers) // 2])
