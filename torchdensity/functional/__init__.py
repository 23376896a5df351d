"""Stateless, differentiable forms. Points are (..., N, D), and leading batch axes broadcast."""

from torchdensity.functional._density import kde_log_prob
from torchdensity.functional._histogram import soft_histogram
from torchdensity.functional._information import entropy, kl_divergence, mutual_information
from torchdensity.functional._mean_shift import mean_shift
from torchdensity.functional._neighbors import knn, radius_neighbors
from torchdensity.functional._prediction import class_log_posterior, kernel_mean
from torchdensity.functional._segment import segment

__all__ = [
    "class_log_posterior",
    "entropy",
    "kde_log_prob",
    "kernel_mean",
    "kl_divergence",
    "knn",
    "mean_shift",
    "mutual_information",
    "radius_neighbors",
    "segment",
    "soft_histogram",
]
