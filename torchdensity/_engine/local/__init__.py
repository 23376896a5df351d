"""Sums of Gaussian kernels that each have a covariance of their own."""
