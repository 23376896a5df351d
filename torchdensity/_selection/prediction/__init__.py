"""Choosing bandwidths for what they predict: a mean, a conditional density or a class."""
