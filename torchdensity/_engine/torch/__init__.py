"""Inner loops in plain torch, for any device."""
