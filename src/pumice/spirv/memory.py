"""Buffers in device memory, and arrays shared by a workgroup."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

from pumice.spirv.binary import Fault, Source
from pumice.spirv.formats import Format, pack, unpack
from pumice.spirv.kernel import ADDRESS, Kernel
from pumice.spirv.opcodes import Capability, MemoryAccess, Opcode, Scope, StorageClass
from pumice.spirv.types import I64, PAIR, U8, U16, U32, Opaque, Type
from pumice.spirv.value import Handle, Register, RegisterLike, composite

Combine: TypeAlias = Callable[[Register, Register], Register]
_RETRIES_WHEN_CONTENDED = 32


class Buffer:
    """The kernel's argument numbered `number`: elements at a 16-byte aligned address.

    It is accessed in vectors of a power of two elements, at most 16 bytes long. A position counts such
    vectors.
    """

    def __init__(
        self, k: Kernel, number: int, format: Format, indirect: bool = False, overwritten: bool = False
    ) -> None:
        """One that may be `overwritten` through another argument is not declared read-only."""
        self.k, self.number, self.format, self.indirect = k, number, format, indirect
        self._read_only = not overwritten

    def load(self, position: Register, count: int = 1) -> list[Register]:
        k, size = self.k, count * self.format.size
        k.reads.add(self.number)
        if (inside := self._check(position, size)) is not None:
            position = inside.select(position, 0)
        if size >= 4:
            words = k.read(self._address, U32.vector(size // 4), position, self._read_only).scalars()
        else:
            word, shift = _locate(position, size)
            words = [k.read(self._address, U32, word, self._read_only) >> shift]
        return unpack(self.format, words, count)

    def reload(self, position: Register) -> Register:
        """An element of 32 or 64 bits that this very thread has stored."""
        k, size = self.k, self.format.size
        if (inside := self._check(position, size)) is not None:
            position = inside.select(position, 0)
        words = k.read(self._address, U32.vector(size // 4), position, read_only=False)
        return unpack(self.format, words.scalars(), 1)[0]

    def store(self, position: Register, elements: Sequence[Register]) -> None:
        k, size = self.k, len(elements) * self.format.size
        k.writes.add(self.number)
        words = pack(self.format, elements)
        with k.when(self._check(position, size)):
            if size >= 4:
                k.write(self._address, position, composite(words))
            elif size == 2 and k.device.storage16:
                k.module.capabilities |= {Capability.StorageBuffer16BitAccess, Capability.Int16}
                k.write(self._address, position, words[0].to(U16))
            elif size == 1 and k.device.storage8:
                k.module.capabilities |= {Capability.StorageBuffer8BitAccess, Capability.Int8}
                k.write(self._address, position, words[0].to(U8))
            else:
                self._store_atomically(position, size, words[0])

    def merge(self, position: Register, value: Register, combine: Combine, neutral: bytes) -> None:
        """Combine `value` into one element of an `atomic` buffer. `neutral` is an element that changes none.

        A thread takes the element out, leaving `neutral`, and swaps the combination in. If that displaces
        another thread's, it goes on with that one. So values that collide join on the way, whereas with a
        compare-and-swap all but one would start again.
        """
        k, size = self.k, self.format.size
        assert self.atomic
        k.writes.add(self.number)
        unit = I64 if size == 8 else U32
        empty = k.constant(unit, int.from_bytes(neutral * (unit.size // size), "little"))
        if size >= 4:
            word, own = position, value.bitcast(unit)
        else:
            (word, shift), mask = _locate(position, size), (1 << 8 * size) - 1
            own = empty ^ ((empty ^ pack(self.format, [value])[0]) & mask) << shift
        with k.when(self._check(position, size)):
            held = k.variable(own)
            with k.repeat(lambda: held.get().ne(empty), trip_count=_RETRIES_WHEN_CONTENDED):
                taken = self._atomically(Opcode.AtomicExchange, word, empty)
                joined = _joined(self.format, taken, held.get(), combine)
                held.set(self._atomically(Opcode.AtomicExchange, word, joined))

    def apply(self, op: Opcode, position: Register, value: Register) -> None:
        """Like `merge`, by an atomic instruction that the device has for whole elements of this type."""
        k = self.k
        k.writes.add(self.number)
        if op is Opcode.AtomicFAddEXT:
            k.module.capabilities.add(Capability.AtomicFloat32AddEXT)
            k.module.extensions.add("SPV_EXT_shader_atomic_float_add")
        with k.when(self._check(position, self.format.size)):
            self._atomically(op, position, value)

    def merge_alone(self, position: Register, value: Register, combine: Combine) -> None:
        """Like `merge`, for a 64-bit element that no other thread touches."""
        k = self.k
        k.writes.add(self.number)
        with k.when(self._check(position, self.format.size)):
            old = k.read(self._address, PAIR, position, read_only=False).bitcast(self.format.type)
            k.write(self._address, position, combine(old, value).bitcast(PAIR))

    def add_by_words(self, position: Register, addend: Register) -> None:
        """Add to an int64 element. Whoever overflows its low word carries, so the sum is right in the end."""
        k, (low, high) = self.k, addend.bitcast(PAIR).scalars()
        k.writes.add(self.number)
        with k.when(self._check(position, self.format.size)):
            before = self._atomically(Opcode.AtomicIAdd, position * 2, low)
            self._atomically(Opcode.AtomicIAdd, position * 2 + 1, high + (before + low < low).to(U32))

    @property
    def atomic(self) -> bool:
        """Whether the device can change a whole element at once."""
        return self.format.size < 8 or self.k.device.atomics64

    @property
    def _scope(self) -> Register:
        vulkan_model = Capability.VulkanMemoryModel in self.k.module.capabilities
        return self.k.u32(Scope.QueueFamily if vulkan_model else Scope.Device)

    @property
    def _address(self) -> Register:
        k = self.k
        if not self.indirect:
            return k.parameter(Source.ADDRESS, self.number)
        return k.once(
            ("address", self.number), lambda: k.read(k.parameter(Source.SLOT, self.number), ADDRESS, 0)
        )

    def _check(self, position: Register, size: int) -> Register | None:
        if not self.k.device.check_bounds:
            return None
        inside = position < self.k.parameter(Source.BYTES, self.number) // size
        self.k.report(Fault.BOUNDS, ~inside)
        return inside

    def _store_atomically(self, position: Register, size: int, field: Register) -> None:
        """Stores part of a word with atomics, since other threads may be storing the rest."""
        k, mask = self.k, (1 << 8 * size) - 1
        word, shift = _locate(position, size)
        self._atomically(Opcode.AtomicAnd, word, ~(k.u32(mask) << shift))
        self._atomically(Opcode.AtomicOr, word, (field & mask) << shift)

    def _atomically(self, op: Opcode, word: Register, operand: Register) -> Register:
        """Returns what the word held. The instruction stays even if nothing uses that."""
        k, unit = self.k, operand.type
        if unit == I64:
            k.module.capabilities.add(Capability.Int64Atomics)
        before = Register(k, k.module.new_id(), unit)
        pointer = k.element(self._address, unit, word, read_only=False)
        k.effect(op, k.module.type_id(unit), before.id, pointer, self._scope, k.u32(0), operand)
        return before


def _joined(format: Format, a: Register, b: Register, combine: Combine) -> Register:
    """Two words, combined element by element."""
    if format.size >= 4:
        return combine(a.bitcast(format.type), b.bitcast(format.type)).bitcast(a.type)
    left, right = (unpack(format, [word], 4 // format.size) for word in (a, b))
    return pack(format, list(map(combine, left, right)))[0]


def _locate(position: Register, size: int) -> tuple[Register, Register]:
    """The word that holds a vector of fewer than four bytes, and the vector's first bit there."""
    return position // (4 // size), position % (4 // size) * (8 * size)


class Shared:
    """An array that the threads of a workgroup share. `Kernel.barrier` orders their accesses."""

    def __init__(self, k: Kernel, type: Type, length: int) -> None:
        self.k, self.type, self.length = k, type, length
        k.shared_bytes += length * type.size
        array = k.module.declare(Opcode.TypeArray, k.module.type_id(type), k.u32(length).id)
        self._variable = k.module.global_variable(StorageClass.Workgroup, Opaque(array))

    def pointer(self, index: RegisterLike) -> Handle:
        k, index = self.k, self.k.u32(index)
        if k.device.check_bounds:
            inside = index < self.length
            k.report(Fault.BOUNDS, ~inside)
            index = inside.select(index, 0)
        return k.derive(
            Opcode.AccessChain, k.module.pointer(StorageClass.Workgroup, self.type), self._variable, index
        )

    def access(self, writes: bool) -> tuple[Handle | int, ...]:
        """The memory operands that make an access coherent in the workgroup, under either memory model."""
        if Capability.VulkanMemoryModel not in self.k.module.capabilities:
            return ()
        flag = MemoryAccess.MakePointerAvailable if writes else MemoryAccess.MakePointerVisible
        return flag | MemoryAccess.NonPrivatePointer, self.k.u32(Scope.Workgroup)

    def __getitem__(self, index: RegisterLike) -> Register:
        return cast(
            Register, self.k.fresh(Opcode.Load, self.type, self.pointer(index), *self.access(writes=False))
        )

    def __setitem__(self, index: RegisterLike, value: Register) -> None:
        self.k.effect(Opcode.Store, self.pointer(index), value, *self.access(writes=True))

    def set_word(self, index: RegisterLike, component: RegisterLike, word: Register) -> None:
        """One component of a vector."""
        k, pointer = self.k, self.k.module.pointer(StorageClass.Workgroup, word.type)
        place = k.derive(Opcode.AccessChain, pointer, self.pointer(index), k.u32(component))
        k.effect(Opcode.Store, place, word, *self.access(writes=True))
