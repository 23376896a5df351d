"""A density as a mixture of kernels in a space, and the questions it answers."""
