"""Tiled GEMM through shared memory, on cooperative matrices or in registers, for operands in any layout."""

from pumice.ir import DType, Index, Size, Value, ops
from pumice.ir.indexing import axes, row_major, unflatten
from pumice.ir.symbolic import product
from pumice.kernels.matmul import heuristics
from pumice.kernels.matmul.config import GemmConfig
from pumice.kernels.matmul.mainloop import emit_gemm
from pumice.kernels.matmul.problem import Gemm, GemmOperand
from pumice.kernels.registry import Algorithm, Layouts, Primitive, Problem, algorithm
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.spirv import Capabilities


class GemmAlgorithm(Algorithm[Primitive, GemmConfig]):
    """For any primitive that can be described as a `Gemm`."""

    def gemm(self, problem: Problem[Primitive]) -> Gemm:
        raise NotImplementedError

    def supports(self, value: Value, device: Capabilities) -> bool:
        return value.dtype.arithmetic is DType.FLOAT32

    def wants_fragment_layouts(self, value: Value, device: Capabilities) -> bool:
        """For the epilogue. On a CPU it would gain nothing, and take longer to compile."""
        has_matrices = bool(heuristics.matrix_shapes(device, value.operands[0].dtype))
        return has_matrices and device.many_registers and not device.software

    def configs(self, problem: Problem[Primitive], device: Capabilities) -> list[GemmConfig]:
        if len(problem.core) > 1:
            return []
        fitting = heuristics.configs(self.gemm(problem), device)
        return fitting[::-1] if device.software else fitting  # a CPU compiles the least code soonest

    def cost(self, problem: Problem[Primitive], config: GemmConfig, device: Capabilities) -> float:
        return 0 if device.software else heuristics.estimate(config, self.gemm(problem), device)

    def emit(self, k: TensorKernel, problem: Problem[Primitive], config: GemmConfig) -> None:
        emit_gemm(k, self.gemm(problem), config)


@algorithm(ops.Matmul)
class TiledGemm(GemmAlgorithm[ops.Matmul]):
    def layouts(self, value: Value) -> Layouts:
        return matmul_layouts(value)

    def gemm(self, problem: Problem[ops.Matmul]) -> Gemm:
        a, b = problem.operands
        # When every batch has the same B, the batches are just more rows.
        split = len(b.shape) - 2
        batches, rows = a.shape[:split], a.shape[split:-1]
        k, n = b.shape[-2:]

        def in_rows(batch: Size, row: Size, last: Size) -> Index:
            return (*unflatten(batch, batches), *unflatten(row, rows), last)

        def in_b(batch: Size, column: Size, position: Size) -> Index:
            return (*unflatten(batch, batches), position, column)

        a_k_major, b_k_major = a.is_faster(-1, than=-2), b.is_faster(-2, than=-1)
        return Gemm(
            product(batches),
            product(rows),
            n,
            k,
            GemmOperand(a, lambda _, *at: (None, in_rows(*at)), a_k_major, k if a_k_major else rows[-1]),
            GemmOperand(b, lambda _, *at: (None, in_b(*at)), b_k_major, k if b_k_major else n),
            problem.store,
            in_rows,
        )


def matmul_layouts(matmul: Value) -> Layouts:
    """A weight is prepacked K-major, which GEMV needs. So prefill and decode can share one copy of it."""
    b = matmul.operands[1]
    if b.rank == 3 and isinstance(b.op, ops.View) and _is_sliced_along_k(b, b.op.index):
        return Layouts(row_major(matmul.rank), viewed={1: (1, 0)})
    is_weight = isinstance(b.op, ops.Constant) and b.rank == 2
    return Layouts(row_major(matmul.rank), {1: (1, 0)} if is_weight else {})


def _is_sliced_along_k(view: Value, index: Index) -> bool:
    """Whether it is a weight as split-K views it."""
    (split, position, column), weight = axes(view.shape), view.operands[0]
    return isinstance(weight.op, ops.Constant) and index == (split * view.shape[1] + position, column)
