"""Kernels whose steps depend on each other: the panels of linear algebra, and CTC's forward algorithm."""
