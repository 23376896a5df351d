"""Gaussian sums in linear time, in one to three dimensions.

A Gaussian of variance 1 is the convolution of three, of variances a, 1 - 2a and a. So each point is
spread onto a lattice with the first, the lattice is smoothed with the second, and each query
gathers with the third. Every term is positive, so the error is relative, tails included.
"""
