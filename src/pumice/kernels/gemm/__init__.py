"""The tiled matrix product that `matmul` and `conv` share."""

from pumice.kernels.gemm.problem import Factor, Problem
from pumice.kernels.gemm.product import tiled_product
from pumice.kernels.gemm.tiling import Tiling

__all__ = ["Factor", "Problem", "Tiling", "tiled_product"]
