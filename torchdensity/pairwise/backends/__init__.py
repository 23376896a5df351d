"""Inner loops only: torch (any device; the reference), Numba (CPU) and Triton (CUDA)."""
