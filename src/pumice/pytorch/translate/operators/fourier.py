"""The FFT of any length: Stockham's passes if its prime factors are small, or else Bluestein's convolution.

Each pass is elementwise work on views, which fusion makes one kernel.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from pumice.ir import Array, DType, Size, TensorType, Value, build, where
from pumice.ir.indexing import axes, inverse_order
from pumice.ir.size_classes import pinned
from pumice.ir.symbolic import hint, product
from pumice.pytorch.translate.complex_numbers import Complex
from pumice.pytorch.translate.registry import aten, axis_of, translates_complex

_RADICES = (8, 10, 9, 6, 7, 5, 4, 3, 2, 11, 13)
"""In the order of preference. A pass of radix r reads each element r times, though from the cache."""


def _radices(length: int) -> list[int] | None:
    """None if a prime factor is too large."""
    found = []
    for radix in _RADICES:
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


def _table(numbers: Array, dtype: DType) -> Complex:
    return Complex.from_pairs(
        build.constant("FFT", np.stack([numbers.real, numbers.imag], -1).astype(dtype.numpy))
    )


def _smooth_above(least: int) -> int:
    return min(x << max(math.ceil(math.log2(least / x)), 0) for x in (1, 3, 5, 9, 15))


def _stockham(z: Complex, radices: Sequence[int]) -> Complex:
    """Of `[rows, length]`. Between passes a row is `[done, rest]`: the transforms of `rest` subsequences."""
    (rows, length), done = z.shape, 1
    turns = np.exp(-2j * np.pi * np.arange(hint(length)) / hint(length))
    roots = _table(np.round(turns, 15), z.dtype)
    for radix in radices:
        rest = length // (done * radix)
        row, k, m = axes(shape := (rows, done * radix, rest))
        terms = []
        for j in range(radix):
            term = z.map(partial(build.view, shape=shape, index=(row, (k % done * radix + j) * rest + m)))
            place = axes((done * radix,))[0] * j % (done * radix) * rest
            terms.append(
                term * roots.map(partial(build.view, shape=(done * radix, 1), index=(place,))) if j else term
            )
        z, done = (
            reduce(Complex.__add__, terms).map(partial(build.reshape, shape=(rows, length))),
            done * radix,
        )
    return z


def _bluestein(z: Complex) -> Complex:
    length = hint(z.shape[1])
    padded = _smooth_above(2 * length - 1)
    chirp = np.exp(-1j * np.pi * (np.arange(length, dtype=np.int64) ** 2 % (2 * length)) / length)
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    factors = _table(chirp, z.dtype)
    spectrum = _forward((z * factors).map(lambda x: build.pad(x, (0, 0), (0, padded - length))))
    convolved = _inverse(spectrum * _table(np.fft.fft(kernel) / padded, z.dtype))
    return convolved.map(lambda x: build.narrow(x, 1, 0, length)) * factors


def _forward(z: Complex) -> Complex:
    radices = _radices(hint(z.shape[1]))
    return _bluestein(z) if radices is None else _stockham(z, radices)


def _inverse(z: Complex) -> Complex:
    """Unscaled. Swapping the parts before and after turns the direction."""
    found = _forward(Complex(z.imag, z.real))
    return Complex(found.imag, found.real)


def _along(z: Complex, dim: int, change: Callable[[Complex], Complex]) -> Complex:
    """Applies `change` to that axis, as rows of a static length."""
    axis = axis_of(len(z.shape), dim)
    order = [*(other for other in range(len(z.shape)) if other != axis), axis]
    others, length = [z.shape[at] for at in order[:-1]], pinned(z.shape[axis], "the length of its transform")

    def as_rows(x: Value) -> Value:
        x = build.view(build.permute(x, order), (*others, length), axes((*others, length)))
        return build.reshape(x, (product(others), length))

    found = change(z.map(as_rows))
    return found.map(lambda x: build.permute(build.reshape(x, (*others, x.shape[1])), inverse_order(order)))


def _scaled(z: Complex, lengths: Sequence[Size], normalization: int) -> Complex:
    """By nothing, the root of the count of elements, or that count."""
    return z.map(lambda x: x * math.prod(map(hint, lengths)) ** (-normalization / 2))


@translates_complex(aten._fft_c2c.default)
def complex_transform(z: Complex, dims: Sequence[int], normalization: int, forward: bool) -> Complex:
    for dim in dims:
        z = _along(z, dim, _forward if forward else _inverse)
    return _scaled(z, [z.shape[dim] for dim in dims], normalization)


@translates_complex(aten._fft_r2c.default)
def real_transform(
    x: Value, dims: Sequence[int], normalization: int, _half: bool, *, out: TensorType
) -> Complex:
    def forward(z: Complex) -> Complex:
        kept = pinned(out.shape[dims[-1]], "the length of its transform")
        found = _forward(z).map(lambda part: build.narrow(part, 1, 0, kept))
        # These are real by symmetry. A rounding error's sign would turn their phase from pi to -pi.
        frequency = build.iota([kept], 0)
        return Complex(found.real, where(frequency.eq(0) | (frequency * 2).eq(z.shape[1]), 0, found.imag))

    z = complex_transform(_along(Complex.of(x, out.dtype), dims[-1], forward), dims[:-1], 0, True)
    return _scaled(z, [x.shape[dim] for dim in dims], normalization)


@translates_complex(aten._fft_c2r.default)
def inverse_real_transform(z: Complex, dims: Sequence[int], normalization: int, last_length: Size) -> Value:
    length = pinned(last_length, "the length of its transform")

    def inverse(half: Complex) -> Complex:
        """Each element that has a mirror image counts twice towards the real part."""
        frequency = build.iota([kept := length // 2 + 1], 0)
        is_alone = frequency.eq(0) | (frequency * 2).eq(length)
        real, imag = (build.narrow(part, 1, 0, kept) for part in half.parts)
        doubled = Complex(where(is_alone, real, real * 2), where(is_alone, 0, imag * 2))
        return _inverse(doubled.map(lambda part: build.pad(part, (0, 0), (0, length - kept))))

    z = _along(complex_transform(z, dims[:-1], 0, False), dims[-1], inverse)
    return _scaled(z, [z.shape[dim] for dim in dims], normalization).real
