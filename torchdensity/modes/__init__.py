"""Finding the modes of a kernel density, and which one each point belongs to."""
