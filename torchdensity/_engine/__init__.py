"""The engine: reductions over (query, point) pairs that never store the pairs."""
