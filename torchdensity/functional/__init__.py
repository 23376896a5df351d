"""Stateless, differentiable forms. Points are (..., N, D), and leading batch axes broadcast."""

from torchdensity.functional._density import kde_log_prob
from torchdensity.functional._histogram import soft_histogram
from torchdensity.functional._information import entropy, kl_divergence, mutual_information
from torchdensity.functional._mean_shift import mean_shift
from torchdensity.functional._neighbors import knn

__all__ = [
    "entropy",
    "kde_log_prob",
    "kl_divergence",
    "knn",
    "mean_shift",
    "mutual_information",
    "soft_histogram",
]
