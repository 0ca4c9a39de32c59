"""QR, singular values, the eigenvalues of symmetric matrices, and the pseudoinverse."""

import math

import numpy as np

from pumice.errors import UnsupportedError
from pumice.ir import Scalar, Value, as_value, build, elementwise, ops, where
from pumice.ir import factorizations as linalg
from pumice.ir.build import transpose
from pumice.ir.symbolic import hint
from pumice.pytorch.translate.operators.arithmetic import sqrt
from pumice.pytorch.translate.operators.solving import exactly, static
from pumice.pytorch.translate.registry import aten

_SHIFT = 1.25
"""In units of a bound on the eigenvalues. The margin keeps the least of them clear of zero."""


@exactly(aten.geqrf.default)
def packed_qr(a: Value) -> list[Value]:
    return list(linalg.qr(static(a)))


def _reflectors(packed: Value, tau: Value) -> linalg.Qr:
    return linalg.Qr(static(packed), build.squeeze(static(build.unsqueeze(tau, tau.rank)), [tau.rank]))


def _q(factors: linalg.Qr, width: int) -> Value:
    return linalg.reflected(factors, linalg.identity(factors.packed, factors.packed.shape[-2], width))


@exactly(aten.linalg_householder_product.default)
def householder_product(packed: Value, tau: Value) -> Value:
    return _q(_reflectors(packed, tau), hint(packed.shape[-1]))


@exactly(aten.ormqr.default)
def times_q(packed: Value, tau: Value, x: Value, left: bool = True, transposed: bool = False) -> Value:
    if not left:
        return transpose(times_q(packed, tau, transpose(x), transposed=not transposed))
    return linalg.reflected(_reflectors(packed, tau), static(x, 2), transposed)


@exactly(aten.linalg_qr.default)
def qr(a: Value, mode: str = "reduced") -> list[Value]:
    factors = linalg.qr(static(a))
    inner = hint(a.shape[-2] if mode == "complete" else factors.tau.shape[-1])
    return [_q(factors, inner), linalg.triangle(linalg.rows(factors.packed, 0, inner), True)]


def _normalized(a: Value) -> tuple[Value, Value]:
    """Each matrix over its greatest element, and that."""
    if (order := min(map(hint, a.shape[-2:]))) > ops.MOST_JACOBI_ORDER:
        raise UnsupportedError(f"its order of {order} is over {ops.MOST_JACOBI_ORDER}")
    greatest = build.reduce(Scalar.MAX, abs(a), [a.rank - 2, a.rank - 1])
    scale = where(elementwise(Scalar.REQUIRE_CONVERGED, greatest < math.inf) & (greatest > 0), greatest, 1)
    return a / scale, scale


def _column_sums(x: Value) -> Value:
    return build.reduce(Scalar.ADD, x, [x.rank - 2])


def _rotated(a: Value) -> tuple[Value, Value]:
    """A square matrix times the rotation that makes its columns orthogonal, and that rotation."""
    order = a.shape[-1]
    both = linalg.sequential(ops.Jacobi(), 2 * order, a)
    vectors = linalg.columns(both, order)
    lengths = sqrt(_column_sums(vectors * vectors))  # rounding has moved both parts' alike
    return linalg.columns(both, 0, order) / lengths, vectors / lengths


def _in_order(values: Value, vectors: Value, descending: bool) -> tuple[Value, Value]:
    """`values` is a row, with one for each column of the `vectors`."""
    values = build.squeeze(values, [values.rank - 2])
    order = build.sort(values, values.rank - 1, descending)
    return linalg.take(values, order), transpose(linalg.take_rows(transpose(vectors), order))


@exactly(aten._linalg_eigh.default)
def eigh(a: Value, triangle: str = "L", _with_vectors: bool = True) -> list[Value]:
    """Shifted to be positive, a matrix has its eigenvectors as singular vectors, even for opposite values."""
    a, scale = _normalized(linalg.symmetric(static(a), triangle.upper() == "U"))
    bound = sqrt(build.reduce(Scalar.ADD, a * a, [a.rank - 2, a.rank - 1]))
    _, vectors = _rotated(a / where(bound > 0, bound, 1) + linalg.identity(a, *a.shape[-2:]) * _SHIFT)
    return list(_in_order(_column_sums(vectors * build.matmul(a, vectors)) * scale, vectors, False))


@exactly(aten._linalg_svd.default)
def svd(
    a: Value, full: bool = False, _with_vectors: bool = True, *, driver: str | None = None
) -> list[Value]:
    height, width = map(hint, a.shape[-2:])
    if height < width:
        u, values, vh = svd(transpose(a), full)
        return [transpose(vh), values, transpose(u)]
    a, scale = _normalized(static(a))
    rotated, v = _rotated(a if height == width else qr(a)[1])
    values, v = _in_order(sqrt(_column_sums(rotated * rotated)) * scale, v, True)
    # Dividing by the values would not do where some are zero.
    factors = linalg.qr(build.matmul(a, v))
    is_negative = build.unsqueeze(linalg.diagonal_of(factors.packed) < 0, a.rank - 1)
    return [_q(factors, height if full else width), values, where(is_negative, -transpose(v), transpose(v))]


@exactly(aten.linalg_pinv.atol_rtol_tensor)
def pseudoinverse(
    a: Value, *, atol: Value | None = None, rtol: Value | None = None, hermitian: bool = False
) -> Value:
    if hermitian:
        values, u = eigh(a)
        vh = transpose(u)
    else:
        u, values, vh = svd(a)
    usual = float(np.finfo(a.dtype.numpy).eps) * max(map(hint, a.shape[-2:]))
    least, share = (
        as_value(0, a.dtype) if x is None else build.unsqueeze(x.to(a.dtype), x.rank) for x in (atol, rtol)
    )
    share = where(least > 0, share, usual) if rtol is None else share
    least = elementwise(Scalar.MAX, least, share * build.reduce(Scalar.MAX, abs(values), [values.rank - 1]))
    inverses = where(abs(values) > least, 1 / values, 0)
    return build.matmul(transpose(vh) * build.unsqueeze(inverses, inverses.rank - 1), transpose(u))
