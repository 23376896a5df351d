"""Stateless, differentiable forms. Points are (..., N, D), and leading batch axes broadcast."""

from torchdensity.functional.density import kde_log_prob

__all__ = ["kde_log_prob"]
