"""How a product is cut up, and the shared memory that takes."""

from dataclasses import dataclass

from pumice.ir import DType
from pumice.kernels.matmul.problem import Problem
from pumice.spirv import Capabilities, MatrixShape

REGISTER_FRAGMENT = MatrixShape(4, 4, 4)


@dataclass(frozen=True)
class GemmConfig:
    """A workgroup computes `rows` by `columns` results, taking `inner` of the sum at each step.

    Its workers form a grid over the rows, the columns and the step's part of the sum. With a `matrix`
    shape, a worker is a subgroup that multiplies cooperative matrices; without, a thread and its registers.
    """

    rows: int
    columns: int
    inner: int
    workers: tuple[int, int, int]
    matrix: MatrixShape | None
    prefetch: int = 1
    """Steps whose loads are in flight."""
    buffers: int = 1
    """Copies of the tiles in shared memory. A second one saves a barrier at each step."""
    overlapped: bool = False
    """Subgroups keep multiplying while the tiles are replaced. For large tiles, with one to a core."""

    @property
    def fragment(self) -> MatrixShape:
        return self.matrix or REGISTER_FRAGMENT

    @property
    def fragments(self) -> tuple[int, int, int]:
        """How many of them a worker has along the rows, the columns and the sum."""
        down, across, deep = self.workers
        one = self.fragment
        return self.rows // (down * one.m), self.columns // (across * one.n), self.inner // (deep * one.k)

    @property
    def shared_dtype(self) -> DType:
        return DType.FLOAT16 if self.matrix else DType.FLOAT32

    def threads(self, device: Capabilities) -> int:
        down, across, deep = self.workers
        return down * across * deep * ((device.subgroup_size or 0) if self.matrix else 1)

    def tile_quads(self, outer: int, along_inner: bool) -> int:
        lines, width = (outer, self.inner) if along_inner else (self.inner, outer)
        return lines * pitch(width * self.shared_dtype.itemsize // 16)

    def operand_quads(self, problem: Problem) -> int:
        """For one copy of both tiles."""
        left = self.tile_quads(self.rows, problem.left.along_inner)
        return left + self.tile_quads(self.columns, problem.right.along_inner)

    @property
    def strip_rows(self) -> int:
        """Results leave through shared memory in strips: one row of fragments from each worker."""
        return self.workers[0] * self.fragment.m

    @property
    def strip_quads(self) -> int:
        return self.strip_rows * pitch(self.columns // 4) * self.workers[2]

    def shared_quads(self, problem: Problem) -> int:
        return max(self.operand_quads(problem) * self.buffers, self.strip_quads)

    def fits(self, problem: Problem, device: Capabilities) -> bool:
        threads = self.threads(device)
        return threads <= device.max_threads and self.shared_quads(problem) * 16 <= device.shared_bytes


def pitch(quads: int) -> int:
    """An odd pitch spreads a column over all the banks."""
    return quads | 1
