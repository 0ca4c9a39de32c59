"""Quantised weights, turned into floats as they are read."""

from pumice.ir import Index
from pumice.ir.ops import Dequantize
from pumice.kernels.access import Loader, Run, at_lane, lanes_in
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.spirv import F32, U32, Register

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


def dequantize(k: TensorKernel, op: Dequantize, words: Loader, scales: Loader, index: Index) -> Run:
    (row, position), count, per_word = index, lanes_in(index), 32 // op.bits
    found = zip(
        words((row, position // per_word), count), scales((row, position // op.group), count), strict=True
    )
    run = []
    for number, (word, scale) in enumerate(found):
        shift, field = at_lane(position, number) % per_word * op.bits, word.bitcast(U32)
        if not isinstance(shift, int):
            field, shift = field >> k.integer(shift), 0
        run.append(_centred(k, field >> shift // 16 * 16, shift % 16, op.bits) * (scale * op.unit))
    return run


def _centred(k: TensorKernel, word: Register, shift: int, bits: int) -> Register:
    """The field becomes part of a float's mantissa, because converting an integer is several times slower."""
    exponent = _MANTISSA_BITS - shift
    number = (word & (1 << bits) - 1 << shift | _EXPONENT_BIAS + exponent << _MANTISSA_BITS).bitcast(F32)
    with k.exact():
        return number - ((1 << exponent) + (1 << bits - 1))
