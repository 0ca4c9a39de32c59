"""A GEMM's tile sizes and pipelining, and the shared memory that they take."""

from dataclasses import dataclass

from pumice.ir import DType
from pumice.kernels.fragments import operand_dtype
from pumice.kernels.matmul.problem import Gemm
from pumice.spirv import Capabilities, MatrixShape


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
        a = self.tile_vec4s(self.block_m, gemm.a.k_major)
        return a + self.tile_vec4s(self.block_n, gemm.b.k_major)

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
