"""Inner loops compiled for the CPU."""
