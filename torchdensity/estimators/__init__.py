"""One file per estimator, and their base."""
