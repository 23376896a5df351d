"""Gaussian sums in linear time, in one to three dimensions.

A Gaussian of variance 1 is the convolution of three, of variances a, 1 - 2a and a. So each point is
spread onto a lattice with the first, the lattice is smoothed with the second, and each query
gathers with the third. Every term is positive, so the error is relative, tails included.

Kernels of different widths are sorted into *bands*, which span a factor of two and have a lattice
each, and a band into *levels*, which are smoothed alike. What a kernel's variance exceeds its
level's by is added to the window that spreads it, so no width is rounded.
"""
