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
        self._a = self._type(F16, shape.m, shape.k, CooperativeMatrixUse.MatrixAKHR)
        self._b = self._type(F16, shape.k, shape.n, CooperativeMatrixUse.MatrixBKHR)
        self._accumulator = self._type(F32, shape.m, shape.n, CooperativeMatrixUse.MatrixAccumulatorKHR)

    def zeros(self) -> Handle:
        return self.k.derive(Opcode.CompositeConstruct, self._accumulator, self.k.constant(F32, 0))

    def load_a(self, shared: Shared, offset: Register, pitch: int, row_major: bool) -> Handle:
        return self._load(self._a, shared, offset, pitch, row_major)

    def load_b(self, shared: Shared, offset: Register, pitch: int, row_major: bool) -> Handle:
        return self._load(self._b, shared, offset, pitch, row_major)

    def load_accumulator(self, shared: Shared, offset: Register, pitch: int) -> Handle:
        return self._load(self._accumulator, shared, offset, pitch, row_major=True)

    def scale(self, acc: Handle, factors: Handle) -> Handle:
        """Multiplies an accumulator by `factors`, element by element."""
        return self.k.fresh(Opcode.FMul, self._accumulator, acc, factors)

    def multiply_add(self, a: Handle, b: Handle, acc: Handle) -> Handle:
        return self.k.fresh(Opcode.CooperativeMatrixMulAddKHR, self._accumulator, a, b, acc)

    def store(self, acc: Handle, shared: Shared, offset: Register, pitch: int) -> None:
        """Write `acc` in row-major order."""
        k = self.k
        operands = (acc, k.u32(CooperativeMatrixLayout.RowMajorKHR), k.u32(pitch))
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
