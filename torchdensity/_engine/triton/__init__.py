"""Inner loops compiled for GPUs."""
