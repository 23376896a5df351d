"""Side-by-side timings; run them with scripts/benchmark."""
