"""Cooperative matrices: fragments that a subgroup holds and multiplies on the tensor cores."""

from collections.abc import Iterable, Sequence

from pumice.spirv.capabilities import MatrixShape
from pumice.spirv.fragment_layout import Position
from pumice.spirv.kernel import Kernel
from pumice.spirv.memory import Shared
from pumice.spirv.opcodes import Capability, CooperativeMatrixLayout, CooperativeMatrixUse, Opcode, Scope
from pumice.spirv.types import BF16, F16, F32, U32, Opaque, Type
from pumice.spirv.value import Handle, Register, RegisterLike


class Matrices:
    """Fragments of one shape. Make this before any access to memory: it changes the memory model.

    Offsets and pitches count elements of the shared array, whatever the fragment's type.
    """

    def __init__(self, k: Kernel, shape: MatrixShape) -> None:
        assert k.subgroup_size is not None, "cooperative matrices need full subgroups"
        k.module.capabilities |= {Capability.CooperativeMatrixKHR, Capability.VulkanMemoryModel}
        k.module.extensions.add("SPV_KHR_cooperative_matrix")
        self.k, half = k, BF16 if shape.bfloat16 else F16
        self._a = self._type(half, shape.m, shape.k, CooperativeMatrixUse.MatrixAKHR)
        self._b = self._type(half, shape.k, shape.n, CooperativeMatrixUse.MatrixBKHR)
        self._accumulator = self._type(F32, shape.m, shape.n, CooperativeMatrixUse.MatrixAccumulatorKHR)
        self._scalars: dict[Type | Opaque, Type] = {self._a: half, self._b: half, self._accumulator: F32}

    def zeros(self) -> Handle:
        return self._filled(self._accumulator)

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

    def length(self, fragment: Handle) -> Register:
        """How many components of it each lane holds."""
        return self.k.compute(Opcode.CooperativeMatrixLengthKHR, U32, self.k.module.type_id(fragment.type))

    def components(self, fragment: Handle, numbers: Iterable[RegisterLike]) -> list[Register]:
        """This lane's, as float32. Only a `FragmentLayout` says which elements they are."""
        held, type = self.k.variable(fragment), self._scalars[fragment.type]
        return [held.component(number, type).get().to(F32) for number in numbers]

    def elements(self, fragment: Handle, positions: Sequence[Position]) -> dict[Position, Register]:
        """All of this lane's components, by the `positions` that a layout gives them."""
        return dict(zip(positions, self.components(fragment, range(len(positions))), strict=True))

    def make_a(self, components: Sequence[Register]) -> Handle:
        return self._make(self._a, components)

    def make_b(self, components: Sequence[Register]) -> Handle:
        return self._make(self._b, components)

    def make_accumulator(self, components: Sequence[Register]) -> Handle:
        return self._make(self._accumulator, components)

    def _make(self, type: Opaque, components: Sequence[Register]) -> Handle:
        scalar = self._scalars[type]
        held = self.k.variable(self._filled(type))
        for number, component in enumerate(components):
            held.component(number, scalar).set(component.to(scalar))
        return held.get()

    def _filled(self, type: Opaque) -> Handle:
        zero = self.k.constant(F32, 0).to(self._scalars[type])
        return self.k.derive(Opcode.CompositeConstruct, type, zero)

    def _load(self, type: Opaque, shared: Shared, offset: Register, pitch: int, row_major: bool) -> Handle:
        k = self.k
        layout = CooperativeMatrixLayout.RowMajorKHR if row_major else CooperativeMatrixLayout.ColumnMajorKHR
        operands = (shared.pointer(offset), k.u32(layout), k.u32(pitch), *shared.access(writes=False))
        return k.fresh(Opcode.CooperativeMatrixLoadKHR, type, *operands)

    def _type(self, element: Type, rows: int, columns: int, use: CooperativeMatrixUse) -> Opaque:
        module = self.k.module
        settings = (self.k.u32(number).id for number in (Scope.Subgroup, rows, columns, use))
        return Opaque(module.declare(Opcode.TypeCooperativeMatrixKHR, module.type_id(element), *settings))
