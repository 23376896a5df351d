"""The kernels, as formulas that every back end compiles."""
