"""Cooperative matrices: fragments that a subgroup holds and multiplies on the tensor cores."""

from pumice.spirv.capabilities import MatrixShape
from pumice.spirv.kernel import Kernel
from pumice.spirv.memory import Shared
from pumice.spirv.opcodes import Capability, CooperativeMatrixLayout, CooperativeMatrixUse, Opcode, Scope
from pumice.spirv.types import F16, F32, Opaque, Type
from pumice.spirv.value import Handle, Register


class Matrices:
    """Fragments of one shape. Make this before any access to memory: it changes the memory model.

    Offsets and pitches count elements of the shared array, whatever the fragment's type.
    """

    def __init__(self, k: Kernel, shape: MatrixShape) -> None:
        assert k.subgroup_size is not None, "cooperative matrices need full subgroups"
        k.module.capabilities |= {Capability.CooperativeMatrixKHR, Capability.VulkanMemoryModel}
        k.module.extensions.add("SPV_KHR_cooperative_matrix")
        self.k = k
        self._left = self._type(F16, shape.m, shape.k, CooperativeMatrixUse.MatrixAKHR)
        self._right = self._type(F16, shape.k, shape.n, CooperativeMatrixUse.MatrixBKHR)
        self._sums = self._type(F32, shape.m, shape.n, CooperativeMatrixUse.MatrixAccumulatorKHR)

    def zeros(self) -> Handle:
        return self.k.derive(Opcode.CompositeConstruct, self._sums, self.k.constant(F32, 0))

    def load_left(self, shared: Shared, offset: Register, pitch: int, row_major: bool) -> Handle:
        return self._load(self._left, shared, offset, pitch, row_major)

    def load_right(self, shared: Shared, offset: Register, pitch: int, row_major: bool) -> Handle:
        return self._load(self._right, shared, offset, pitch, row_major)

    def load_sums(self, shared: Shared, offset: Register, pitch: int) -> Handle:
        return self._load(self._sums, shared, offset, pitch, row_major=True)

    def scale(self, sums: Handle, factors: Handle) -> Handle:
        """Element by element."""
        return self.k.fresh(Opcode.FMul, self._sums, sums, factors)

    def multiply_add(self, left: Handle, right: Handle, sums: Handle) -> Handle:
        return self.k.fresh(Opcode.CooperativeMatrixMulAddKHR, self._sums, left, right, sums)

    def store(self, sums: Handle, shared: Shared, offset: Register, pitch: int) -> None:
        """Write `sums` in row-major order."""
        k = self.k
        operands = (sums, k.u32(CooperativeMatrixLayout.RowMajorKHR), k.u32(pitch))
        k.effect(
            Opcode.CooperativeMatrixStoreKHR, shared.pointer(offset), *operands, *shared.access(writes=True)
        )

    def _load(self, type: Opaque, shared: Shared, offset: Register, pitch: int, row_major: bool) -> Handle:
        k = self.k
        layout = CooperativeMatrixLayout.RowMajorKHR if row_major else CooperativeMatrixLayout.ColumnMajorKHR
        operands = (shared.pointer(offset), k.u32(layout), k.u32(pitch), *shared.access(writes=False))
        return k.fresh(Opcode.CooperativeMatrixLoadKHR, type, *operands)

    def _type(self, element: Type, rows: int, columns: int, use: CooperativeMatrixUse) -> Opaque:
        module = self.k.module
        settings = (self.k.u32(number).id for number in (Scope.Subgroup, rows, columns, use))
        return Opaque(module.declare(Opcode.TypeCooperativeMatrixKHR, module.type_id(element), *settings))
