"""Decodes block-quantised weights to float16 two at a time, as Marlin does, for cooperative matrices.

One mask takes two integers that lie 16 bits apart in a word. So the weights come in an order of their own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from pumice.ir import Index
from pumice.ir.indexing import compose
from pumice.ir.weight_formats import Bits
from pumice.kernels.operands import Quantized
from pumice.kernels.quant.decoding import Run, runs
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.spirv import F16, U32, Format, Glsl, Register, pack, unpack

_MANTISSA_BITS, _EXPONENT_BIAS = 10, 15
_BOTH = 0x10001
_PAIR = F16.vector(2)


def decode_halves(k: TensorKernel, source: Quantized, index: Index) -> dict[int, Register]:
    """The operand's vector at `index`, by place in that. Each two in a row share a register."""
    found: dict[int, Register] = {}
    for run in _paired_runs(k, source, index):
        found |= {len(found) + at: x for at, x in run.halves().items()}
    return found


def start_loads(k: TensorKernel, source: Quantized, index: Index) -> None:
    """Of what `decode_halves` will need."""
    with k.loads_only():
        for run in _paired_runs(k, source, index):
            run.load()


def _paired_runs(k: TensorKernel, source: Quantized, index: Index) -> Iterator["_PairedRun"]:
    return runs(_PairedRun, k, source.format, source.unit, source.parts, compose(source.index, index))


@dataclass(frozen=True)
class _Affine:
    """What a format's description makes of a weight's integer, kept as its terms."""

    fields: tuple[Bits, ...]
    zero: int
    signed: bool
    scale: Register | None = None
    offset: Register | None = None

    def __mul__(self, scale: Register) -> "_Affine":
        assert self.scale is None and self.offset is None
        return replace(self, scale=scale)

    def __add__(self, offset: Register) -> "_Affine":
        assert self.offset is None
        return replace(self, offset=offset)

    def __sub__(self, offset: Register) -> "_Affine":
        return self + -offset


class _PairedRun(Run):
    def number(self, *fields: Bits | Register, zero: int = 0, signed: bool = False) -> Any:
        own = tuple(x for x in fields if isinstance(x, Bits) and x.per == 1)
        if own and self._length % 8 == 0:
            return _Affine(own, zero, signed)
        return super().number(*fields, zero=zero, signed=signed)

    def load(self) -> None:
        if isinstance(affine := self._format.decode(self), _Affine):
            for field in affine.fields:
                self._locate(field, 0)

    def halves(self) -> dict[int, Register]:
        if not isinstance(affine := self._format.decode(self), _Affine):  # a table's entries, for example
            return dict(enumerate(self.weights()))
        first = affine.fields[0]
        apart = 16 // first.width if first.run == 1 else 2
        pairs = [(at, at + apart) for at in range(self._length) if at // apart % 2 == 0]
        halves = unpack(Format.FLOAT16, [self._pair(affine, pair) for pair in pairs], self._length)
        return dict(zip((at for pair in pairs for at in pair), halves, strict=True))

    def _pair(self, affine: _Affine, offsets: tuple[int, int]) -> Register:
        """The integers become fractions, so that the scale is as large as the weights and loses no bits."""
        assert affine.scale is not None
        k, bits = self._k, sum(x.width for x in affine.fields)
        half_range = 1 << bits - 1
        # Integers may stay some way up in the mantissa, under a lower exponent, which saves a shift.
        up = self._locate(affine.fields[0], offsets[0])[1] % 8 if len(affine.fields) == 1 else 0
        up *= up + bits <= _MANTISSA_BITS
        sign, above = (
            half_range * affine.signed,
            _EXPONENT_BIAS + _MANTISSA_BITS + 1 - bits - up << _MANTISSA_BITS,
        )
        numbers = self._integers(affine.fields, offsets, up) ^ self._in_register((above | sign << up) * _BOTH)
        with k.exact():
            fractions = numbers.bitcast(_PAIR) - k.u32((above | affine.zero + sign << up) * _BOTH).bitcast(
                _PAIR
            )
        scale = _twice(affine.scale * half_range)
        if affine.offset is None:
            return (fractions * scale).bitcast(U32)
        return fractions.call(Glsl.Fma, scale, _twice(affine.offset)).bitcast(U32)

    def _in_register(self, constant: int) -> Register:
        """One instruction can mask a word and set bits in it, but holds only one literal."""
        return self._k.once(("in register", constant), lambda: self._k.unknown_zero | constant)

    def _integers(self, fields: tuple[Bits, ...], offsets: tuple[int, int], place: int) -> Register:
        """Of two weights, from bit `place` of each half of a word."""
        placed = []
        for field in fields:
            (low, shift), (high, later) = (self._locate(field, at) for at in offsets)
            mask = (1 << field.width) - 1 << place
            if low is high and later == shift + 16:
                placed.append(self._moved(low, shift, place) & mask * _BOTH)
            else:
                placed += [
                    self._moved(low, shift, place) & mask,
                    self._moved(high, later, place + 16) & mask << 16,
                ]
            place += field.width
        return reduce(Register.__or__, placed)


def _twice(number: Register) -> Register:
    return pack(Format.FLOAT16, [number, number])[0].bitcast(_PAIR)
