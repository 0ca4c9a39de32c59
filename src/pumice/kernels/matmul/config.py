"""A GEMM's tile sizes and pipelining, and the shared memory that they take."""

import math
from dataclasses import dataclass

from pumice.ir import DType
from pumice.kernels.fragments import operand_dtype
from pumice.kernels.matmul.problem import Gemm, GemmOperand
from pumice.spirv import Capabilities, MatrixShape

_RUNS = 4, 8, 16, 32
_RUN_OVERHEAD = 24
"""Loading and unpacking a run's scales takes as long as decoding so many weights."""


@dataclass(frozen=True)
class GemmConfig:
    """A workgroup computes a `block_m` by `block_n` tile, advancing `block_k` at each step of the K loop.

    Its workers form a grid over M, N and K; more than one along K is split-K within the workgroup. With a
    `matrix` shape a worker is a subgroup with cooperative matrices. Without, it is one thread.
    """

    block_m: int
    block_n: int
    block_k: int
    workers: tuple[int, int, int]
    matrix: MatrixShape | None
    prefetch: int = 1
    """Steps whose loads are in flight."""
    buffers: int = 1
    """Copies of the tiles in shared memory. A second one saves a barrier at each step."""
    overlapped: bool = False
    """Subgroups keep multiplying while the tiles are replaced. For large tiles, with one to a core."""
    packed: bool = False
    """Threads take dot products of pairs of float16, which needs both operands to be K-major."""
    from_registers: bool = False
    """The epilogue does not pass through shared memory, which needs the accumulators' layout."""
    transposes: bool = False
    """K-major tiles are turned on their way to shared memory. Threads then take outer products, which need
    fewer registers, and are a tenth faster on NVIDIA."""

    @property
    def fragment(self) -> MatrixShape:
        return self.matrix or MatrixShape(4, 4, 8 if self.packed else 4)

    @property
    def fragments(self) -> tuple[int, int, int]:
        """How many fragments a worker has along M, N and K."""
        along_m, along_n, along_k = self.workers
        one = self.fragment
        return (
            self.block_m // (along_m * one.m),
            self.block_n // (along_n * one.n),
            self.block_k // (along_k * one.k),
        )

    @property
    def shared_dtype(self) -> DType:
        return operand_dtype(self.matrix) if self.matrix else DType.FLOAT16 if self.packed else DType.FLOAT32

    def threads(self, device: Capabilities) -> int:
        along_m, along_n, along_k = self.workers
        return along_m * along_n * along_k * ((device.subgroup_size or 0) if self.matrix else 1)

    def tile_vec4s(self, outer: int, k_major: bool) -> int:
        lines, width = (outer, self.block_k) if k_major else (self.block_k, outer)
        return lines * pitch(width * self.shared_dtype.itemsize // 16)

    def operand_vec4s(self, gemm: Gemm) -> int:
        """Shared memory for one buffer of the A and B tiles."""
        sides = (gemm.a, self.block_m), (gemm.b, self.block_n)
        return sum(self.tile_vec4s(outer, x.k_major and not self.turns(x, outer)) for x, outer in sides)

    def turns(self, operand: GemmOperand, outer: int) -> bool:
        """Whether that tile is transposed. A plain one must give each thread whole blocks of 4 by 4."""
        is_whole = outer * self.block_k % (16 * math.prod(self.workers)) == 0
        return self.transposes and operand.k_major and (is_whole or operand.is_decoded)

    def run(self, outer: int, device: Capabilities) -> int:
        """How many neighbours in a quantised tile a thread decodes together."""
        wanted = _RUNS if self.matrix else _RUNS[:2]  # beside FMAs, longer ones gain nothing
        runs = (x for x in wanted if self.block_k % x == 0 and x * self.shared_dtype.itemsize >= 16)
        return min(runs, key=lambda x: self.decoding(outer, x, device))

    def decoding(self, outer: int, run: int, device: Capabilities) -> int:
        """The time that a step spends on it, counted in weights."""
        threads = self.threads(device)
        return math.ceil(outer * self.block_k / (run * threads)) * threads * (run + _RUN_OVERHEAD)

    @property
    def strip_rows(self) -> int:
        """The epilogue stages the tile in strips, each one row of fragments from every worker."""
        return self.workers[0] * self.fragment.m

    @property
    def strip_vec4s(self) -> int:
        return self.strip_rows * pitch(self.block_n // 4) * self.workers[2]

    def shared_vec4s(self, gemm: Gemm) -> int:
        return max(self.operand_vec4s(gemm) * self.buffers, 0 if self.from_registers else self.strip_vec4s)

    def fits(self, gemm: Gemm, device: Capabilities) -> bool:
        threads = self.threads(device)
        return threads <= device.max_threads and self.shared_vec4s(gemm) * 16 <= device.shared_bytes


def pitch(vec4s: int) -> int:
    """Vec4s from one line of a shared tile to the next. An odd number avoids bank conflicts."""
    return vec4s | 1
