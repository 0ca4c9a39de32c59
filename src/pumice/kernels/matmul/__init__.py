"""Matmul: tiled GEMM, and GEMV for a few rows."""
