"""Histogram grids: their axes, the rules that choose them, and the counts in their cells."""
