"""Decodes block-quantised weights, by their format's description, for GEMV, GEMM and gather alike."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Protocol, TypeVar

from pumice.ir import Index, Size, ops
from pumice.ir.symbolic import content, hint
from pumice.ir.weight_formats import FORMATS, Bits, WeightFormat
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.kernels.vectors import Vector, at_element, element, vector_width
from pumice.spirv import F32, U32, Register
from pumice.spirv.formats import exact_float16

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
R = TypeVar("R", bound="Run")


class PartLoader(Protocol):
    """Loads from one of the tensors that hold a quantised weight."""

    def __call__(self, index: Index, count: int) -> Vector: ...


def decode(k: TensorKernel, op: ops.Dequantize, parts: Sequence[PartLoader], index: Index) -> Vector:
    """The weights at `index`, a row and a vector of columns, as float32."""
    return [x for run in runs(Run, k, FORMATS[op.format], op.unit, parts, index) for x in run.weights()]


def runs(
    kind: type[R],
    k: TensorKernel,
    format: WeightFormat,
    unit: float,
    parts: Sequence[PartLoader],
    index: Index,
) -> Iterator[R]:
    count, (row, column) = vector_width(index), index
    first, named = at_element(column, 0), dict(zip(format.parts, parts, strict=True))
    is_along_row = vector_width([row]) == 1 and column == first + element(count)
    length = math.gcd(count, content(first), format.group) if is_along_row else 1
    for start in range(0, count, length):
        yield kind(k, format, unit, named, at_element(row, start), at_element(column, start), length)


class Run:
    """A `Block` for `length` neighbours within one group. The first column is a multiple of `length`."""

    def __init__(
        self,
        k: TensorKernel,
        format: WeightFormat,
        unit: float,
        parts: Mapping[str, PartLoader],
        row: Size,
        first: Size,
        length: int,
    ) -> None:
        self._k, self._format, self._unit, self._parts = k, format, unit, parts
        self._row, self._first, self._length = row, first, length
        self._offset = 0
        """Of the weight that is being decoded."""
        self._words: dict[str | Bits, Vector] = {}
        self._halves: dict[tuple[str, int], Register] = {}

    def weights(self) -> Vector:
        weights = []
        for offset in range(self._length):
            self._offset = offset
            weights.append(self._format.decode(self))
        return weights

    def words(self, part: str) -> Vector:
        if part not in self._words:
            count = self._format.parts[part][1]
            self._words[part] = self._load(part, self._first // self._format.block * count, count)
        return self._words[part]

    def element(self, part: str) -> Register:
        if part not in self._words:
            self._words[part] = self._load(part, self._first, self._length)
        return self._words[part][self._offset]

    def half(self, part: str, position: int = 0) -> Register:
        if (part, position) not in self._halves:
            word = self.words(part)[position // 2]
            number = word if word.type == F32 else exact_float16(word >> position % 2 * 16)
            self._halves[part, position] = number * self._unit
        return self._halves[part, position]

    def group(self) -> Register:
        return self._k.integer(self._first % self._format.block // self._format.group)

    def integer(self, *fields: Bits) -> Register:
        placed, place = [], 0
        for field in fields:
            placed.append(
                self._moved(*self._locate(field, self._offset), place) & (1 << field.width) - 1 << place
            )
            place += field.width
        return reduce(Register.__or__, placed)

    def number(self, *fields: Bits | Register, zero: int = 0, signed: bool = False) -> Register:
        packed = [x for x in fields if isinstance(x, Bits)]
        sign = 1 << sum(x.width for x in packed) - 1 if signed else 0
        if isinstance(fields[0], Register):
            return self._as_float(fields[0], 0, 0, zero)
        if len(packed) > 1 or self._k.device.exact_is_slow:
            return self._as_float(self.integer(*packed), 0, sign, zero + sign)
        word, shift = self._locate(packed[0], self._offset)
        masked = word >> shift // 16 * 16 & (1 << packed[0].width) - 1 << shift % 16
        return self._as_float(masked, shift % 16, sign, zero + sign)

    def entry(self, table: Sequence[int], field: Bits) -> Register:
        """The table is four literal words, so it needs no memory."""
        words = [sum(x + 128 << 8 * n for n, x in enumerate(table[at : at + 4])) for at in range(0, 16, 4)]
        index = self.integer(field)
        low, high = ((index & 4).eq(0).select(self._k.u32(words[at]), words[at + 1]) for at in (0, 2))
        return self.number((index < 8).select(low, high) >> (index & 3) * 8 & 255, zero=128)

    def power_of_two(self, exponent: Register) -> Register:
        subnormal = exponent.like(1 << _MANTISSA_BITS - 2) << (exponent & 1)
        return (exponent < 2).select(subnormal, exponent - 1 << _MANTISSA_BITS).bitcast(F32)

    def _as_float(self, word: Register, shift: int, flipped: int, zero: int) -> Register:
        """Puts an integer into a float's mantissa, because converting one is several times slower."""
        if self._k.device.exact_is_slow:
            return (word ^ flipped if flipped else word).to(F32) - zero
        exponent = _MANTISSA_BITS - shift
        above = _EXPONENT_BIAS + exponent << _MANTISSA_BITS
        number = (word ^ (above | flipped << shift) if flipped else word | above).bitcast(F32)
        with self._k.exact():
            return number - ((1 << exponent) + zero)

    @staticmethod
    def _moved(word: Register, bit: int, to: int) -> Register:
        return word >> bit - to if bit >= to else word << to - bit

    def _locate(self, field: Bits, offset: int) -> tuple[Register, int]:
        """The word that holds the weight's field, and the field's lowest bit in it.

        A field's place only reorders the bits of its column, so the run's start and an offset just add up.
        """
        if field not in self._words:
            word, shift = _place(field, self._first)
            count = 1 + max(hint(_place(field, at)[0]) for at in range(self._length))
            loaded = self._load(field.part, word, count)
            self._words[field] = [x >> self._k.integer(shift) for x in loaded]
        word, shift = _place(field, offset)
        return self._words[field][hint(word)], hint(shift)

    def _load(self, part: str, start: Size, count: int) -> Vector:
        loaded = self._parts[part]((self._row, start + element(count)), count)
        return [x if x.type == F32 else x.bitcast(U32) for x in loaded]


def _place(field: Bits, column: Size) -> tuple[Size, Size]:
    """Of a weight's field among its row's words: the word and the lowest bit."""
    number, per_byte = column // field.per, 8 // field.width
    if field.run == 1 or per_byte == 1:
        return number // (4 * per_byte), number % (4 * per_byte) * field.width
    word = number // (field.run * per_byte) * (field.run // 4) + number % field.run // 4
    return word, number % 4 * 8 + number // field.run % per_byte * field.width
