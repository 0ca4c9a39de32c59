"""Buffers in device memory, and arrays shared by a workgroup."""

from collections.abc import Callable, Sequence
from typing import cast

from pumice.spirv.binary import Fault, Source
from pumice.spirv.formats import Format, pack, unpack
from pumice.spirv.kernel import ADDRESS, Kernel
from pumice.spirv.opcodes import Capability, MemoryAccess, Op, Scope, StorageClass
from pumice.spirv.types import BOOL, I64, PAIR, U8, U16, U32, Opaque, Type
from pumice.spirv.value import Handle, Operand, Value, vector


class Buffer:
    """The kernel's argument numbered `number`: elements at a 16-byte aligned address.

    It is accessed in runs of a power of two elements, at most 16 bytes long. A position counts such runs.
    """

    def __init__(self, k: Kernel, number: int, format: Format, indirect: bool = False) -> None:
        self.k, self.number, self.format, self.indirect = k, number, format, indirect

    def load(self, position: Value, count: int = 1) -> list[Value]:
        k, size = self.k, count * self.format.size
        k.reads.add(self.number)
        if (inside := self._check(position, size)) is not None:
            position = inside.select(position, 0)
        if size >= 4:
            words = k.read(self._address, U32.vector(size // 4), position).scalars()
        else:
            word, shift = _locate(position, size)
            words = [k.read(self._address, U32, word) >> shift]
        return unpack(self.format, words, count)

    def store(self, position: Value, elements: Sequence[Value]) -> None:
        k, size = self.k, len(elements) * self.format.size
        k.writes.add(self.number)
        words = pack(self.format, elements)
        with k.when(self._check(position, size)):
            if size >= 4:
                k.write(self._address, position, vector(words))
            elif size == 2 and k.device.storage16:
                k.module.capabilities |= {Capability.StorageBuffer16BitAccess, Capability.Int16}
                k.write(self._address, position, words[0].to(U16))
            elif size == 1 and k.device.storage8:
                k.module.capabilities |= {Capability.StorageBuffer8BitAccess, Capability.Int8}
                k.write(self._address, position, words[0].to(U8))
            else:
                self._store_atomically(position, size, words[0])

    def update(self, position: Value, change: Callable[[Value], Value]) -> None:
        """Replace one element by `change` of it, atomically. The buffer must be `atomic`."""
        k, format = self.k, self.format
        assert self.atomic
        k.writes.add(self.number)
        word, shift = _locate(position, format.size) if format.size < 4 else (position, k.u32(0))
        unit, mask = I64 if format.size == 8 else U32, (1 << 8 * min(format.size, 4)) - 1
        if format.size == 8:
            k.module.capabilities.add(Capability.Int64Atomics)
        with k.when(self._check(position, format.size)):
            pointer, relaxed = k.element(self._address, unit, word, read_only=False), k.u32(0)
            seen = k.variable(cast(Value, k.fresh(Op.AtomicLoad, unit, pointer, self._scope, relaxed)))
            pending = k.variable(k.constant(BOOL, True))
            with k.repeat(pending.get, turns=32):
                old = seen.get()
                if format.size == 8:
                    new = change(old.bitcast(format.type)).bitcast(unit)
                else:
                    (field,) = pack(format, [change(unpack(format, [old >> shift], 1)[0])])
                    new = old & ~(k.u32(mask) << shift) | (field & mask) << shift
                swap = (pointer, self._scope, relaxed, relaxed, new, old)
                seen.set(cast(Value, k.fresh(Op.AtomicCompareExchange, unit, *swap)))
                pending.set(seen.get().ne(old))

    def update_alone(self, position: Value, change: Callable[[Value], Value]) -> None:
        """Like `update`, for a 64-bit element that no other thread touches."""
        k = self.k
        k.writes.add(self.number)
        with k.when(self._check(position, self.format.size)):
            old = k.read(self._address, PAIR, position, read_only=False).bitcast(self.format.type)
            k.write(self._address, position, change(old).bitcast(PAIR))

    def add_by_words(self, position: Value, addend: Value) -> None:
        """Add to an int64 element. Whoever overflows its low word carries, so the sum is right in the end."""
        k, (low, high) = self.k, addend.bitcast(PAIR).scalars()
        k.writes.add(self.number)
        with k.when(self._check(position, self.format.size)):
            before = self._atomically(Op.AtomicIAdd, position * 2, low)
            self._atomically(Op.AtomicIAdd, position * 2 + 1, high + (before + low < low).to(U32))

    @property
    def atomic(self) -> bool:
        """Whether the device can change a whole element at once."""
        return self.format.size < 8 or self.k.device.atomics64

    @property
    def _scope(self) -> Value:
        vulkan_model = Capability.VulkanMemoryModel in self.k.module.capabilities
        return self.k.u32(Scope.QueueFamily if vulkan_model else Scope.Device)

    @property
    def _address(self) -> Value:
        k = self.k
        if not self.indirect:
            return k.parameter(Source.ADDRESS, self.number)
        return k.once(
            ("address", self.number), lambda: k.read(k.parameter(Source.SLOT, self.number), ADDRESS, 0)
        )

    def _check(self, position: Value, size: int) -> Value | None:
        if not self.k.device.check_bounds:
            return None
        inside = position < self.k.parameter(Source.BYTES, self.number) // size
        self.k.report(Fault.BOUNDS, ~inside)
        return inside

    def _store_atomically(self, position: Value, size: int, field: Value) -> None:
        """Other threads own the rest of the word."""
        k, mask = self.k, (1 << 8 * size) - 1
        word, shift = _locate(position, size)
        self._atomically(Op.AtomicAnd, word, ~(k.u32(mask) << shift))
        self._atomically(Op.AtomicOr, word, (field & mask) << shift)

    def _atomically(self, op: Op, word: Value, operand: Value) -> Value:
        """Returns what the word held. The instruction stays even if nothing uses that."""
        k = self.k
        before = Value(k, k.module.new_id(), U32)
        pointer = k.element(self._address, U32, word, read_only=False)
        k.effect(op, k.module.type_id(U32), before.id, pointer, self._scope, k.u32(0), operand)
        return before


def _locate(position: Value, size: int) -> tuple[Value, Value]:
    """The word that holds a run of fewer than four bytes, and the run's first bit there."""
    return position // (4 // size), position % (4 // size) * (8 * size)


class Shared:
    """An array that the threads of a workgroup share. `Kernel.barrier` orders their accesses."""

    def __init__(self, k: Kernel, type: Type, length: int) -> None:
        self.k, self.type, self.length = k, type, length
        k.shared_bytes += length * type.size
        array = k.module.declare(Op.TypeArray, k.module.type_id(type), k.u32(length).id)
        self._variable = k.module.global_variable(StorageClass.Workgroup, Opaque(array))

    def pointer(self, index: Operand) -> Handle:
        k, index = self.k, self.k.u32(index)
        if k.device.check_bounds:
            inside = index < self.length
            k.report(Fault.BOUNDS, ~inside)
            index = inside.select(index, 0)
        return k.derive(
            Op.AccessChain, k.module.pointer(StorageClass.Workgroup, self.type), self._variable, index
        )

    def access(self, writes: bool) -> tuple[Handle | int, ...]:
        """The memory operands that make an access coherent in the workgroup, under either memory model."""
        if Capability.VulkanMemoryModel not in self.k.module.capabilities:
            return ()
        flag = MemoryAccess.MakePointerAvailable if writes else MemoryAccess.MakePointerVisible
        return flag | MemoryAccess.NonPrivatePointer, self.k.u32(Scope.Workgroup)

    def __getitem__(self, index: Operand) -> Value:
        return cast(Value, self.k.fresh(Op.Load, self.type, self.pointer(index), *self.access(writes=False)))

    def __setitem__(self, index: Operand, value: Value) -> None:
        self.k.effect(Op.Store, self.pointer(index), value, *self.access(writes=True))
