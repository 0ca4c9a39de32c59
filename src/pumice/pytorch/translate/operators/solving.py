"""Linear systems: triangular ones, Cholesky, LU, and what follows from those."""

from functools import partial
from typing import Any

from pumice.errors import UnsupportedError
from pumice.ir import DType, Scalar, Size, Value, build, elementwise, where
from pumice.ir import factorizations as linalg
from pumice.ir.build import transpose
from pumice.ir.indexing import axes
from pumice.ir.size_classes import pinned
from pumice.ir.symbolic import hint
from pumice.pytorch.translate.registry import aten, translates

exactly = partial(translates, keeps_precision=True)


def static(x: Value, *from_the_end: int) -> Value:
    """Matrices whose sizes are numbers: by default both."""
    if x.dtype not in (DType.FLOAT32, DType.FLOAT64):
        raise UnsupportedError("PyTorch factorises only float32 and float64")
    shape: list[Size] = list(x.shape)
    for back in from_the_end or (1, 2):
        shape[-back] = pinned(shape[-back], "the size of its matrices")
    return build.view(x, shape, axes(tuple(shape)))


def checked(x: Value, check: Scalar, holds: Value) -> Value:
    """`holds` has one element for each matrix of the batch."""
    return where(build.reshape(elementwise(check, holds), (*holds.shape, *[1] * (x.rank - holds.rank))), x, 0)


def _first_bad(is_bad: Value) -> Value:
    """LAPACK's `info`: its place along the last axis, from one, or else zero."""
    last, count = is_bad.rank - 1, is_bad.shape[-1]
    first = build.reduce(Scalar.MIN, where(is_bad, build.iota(is_bad.shape, last), count), [last])
    return build.squeeze(where(first < count, first + 1, 0), [last])


@exactly(aten._linalg_check_errors.default)
def check_errors(info: Value, name: str, *, is_matrix: bool) -> Value:
    check = Scalar.REQUIRE_POSITIVE_DEFINITE if "cholesky" in name else Scalar.REQUIRE_INVERTIBLE
    return elementwise(check, info.eq(0))


@exactly(aten.linalg_solve_triangular.default)
def solve_triangular(
    a: Value, b: Value, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    if not left:
        return transpose(
            solve_triangular(transpose(a), transpose(b), upper=not upper, unitriangular=unitriangular)
        )
    return linalg.solve_triangular(static(a), static(b, 2), upper, unitriangular)


@exactly(aten.triangular_solve.default)
def solve_and_copy(
    b: Value, a: Value, upper: bool = True, transposed: bool = False, unit: bool = False, *, outs: Any
) -> list[Value]:
    x = solve_triangular(transpose(a) if transposed else a, b, upper=upper != transposed, unitriangular=unit)
    return [x, build.copy(build.broadcast(a, outs[1].shape))]


@exactly(aten.linalg_cholesky_ex.default)
def cholesky_with_info(a: Value, *, upper: bool = False, check_errors: bool = False) -> list[Value]:
    lower = linalg.cholesky(static(transpose(a) if upper else a))
    info = _first_bad(~(linalg.diagonal_of(lower) > 0))
    lower = checked(lower, Scalar.REQUIRE_POSITIVE_DEFINITE, info.eq(0)) if check_errors else lower
    return [transpose(lower) if upper else lower, info]


@exactly(aten.linalg_cholesky.default, aten.cholesky.default)
def cholesky(a: Value, upper: bool = False) -> Value:
    """Some PyTorch versions decompose it without its check, and `lu_factor`, `solve` and `inv` too."""
    return cholesky_with_info(a, upper=upper, check_errors=True)[0]


@exactly(aten.cholesky_solve.default)
def cholesky_solve(b: Value, factor: Value, upper: bool = False) -> Value:
    lower = transpose(factor) if upper else factor
    return solve_triangular(transpose(lower), solve_triangular(lower, b, upper=False), upper=True)


@exactly(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Value, upper: bool = False) -> Value:
    factor = static(factor)
    inverse = cholesky_solve(linalg.identity(factor, *factor.shape[-2:]), factor, upper)
    return checked(inverse, Scalar.REQUIRE_INVERTIBLE, _info(factor).eq(0))


def _info(packed: Value) -> Value:
    return _first_bad(linalg.diagonal_of(packed).eq(0))


def _factored(a: Value, pivots: bool = True, check_errors: bool = False) -> tuple[linalg.Lu, Value]:
    factors = linalg.lu(static(a), pivots)
    packed, info = factors.packed, _info(factors.packed)
    packed = checked(packed, Scalar.REQUIRE_INVERTIBLE, info.eq(0)) if check_errors else packed
    return factors._replace(packed=packed), info


@exactly(aten.linalg_lu_factor_ex.default)
def lu_factor_with_info(a: Value, *, pivot: bool = True, check_errors: bool = False) -> list[Value]:
    factors, info = _factored(a, pivot, check_errors)
    return [factors.packed, factors.swaps + 1, info]


@exactly(aten.linalg_lu_factor.default)
def lu_factor(a: Value, *, pivot: bool = True) -> list[Value]:
    return lu_factor_with_info(a, pivot=pivot, check_errors=True)[:2]


def _unpacked(packed: Value, order: Value) -> list[Value]:
    inner, height = min(map(hint, packed.shape[-2:])), packed.shape[-2]
    permutation = build.iota((height, 1), 0).eq(build.unsqueeze(order, order.rank - 1))
    lower, upper = linalg.columns(packed, 0, inner), linalg.rows(packed, 0, inner)
    return [permutation, linalg.triangle(lower, False, 1), linalg.triangle(upper, True)]


@exactly(aten.linalg_lu.default)
def lu(a: Value, *, pivot: bool = True) -> list[Value]:
    return _unpacked(*linalg.lu(static(a), pivot)[:2])


def _order(packed: Value, pivots: Value) -> Value:
    shape = (*pivots.shape[:-1], pinned(pivots.shape[-1], "the number of its pivots"))
    return linalg.order_after(build.view(pivots, shape, axes(shape)) - 1, hint(packed.shape[-2]))


@exactly(aten.lu_unpack.default)
def lu_unpack(packed: Value, pivots: Value, *_wanted: bool) -> list[Value]:
    return _unpacked(static(packed), _order(packed, pivots))


def _solved(packed: Value, order: Value, b: Value, left: bool = True, adjoint: bool = False) -> Value:
    if not left:
        return transpose(_solved(packed, order, transpose(b), adjoint=not adjoint))
    b = static(b, 2)
    if not adjoint:
        return linalg.solve_triangular(
            packed, linalg.solve_triangular(packed, linalg.take_rows(b, order), False, True), True
        )
    x = linalg.solve_triangular(
        transpose(packed), linalg.solve_triangular(transpose(packed), b, False), True, True
    )
    return linalg.take_rows(x, build.sort(order, order.rank - 1))


@exactly(aten.linalg_lu_solve.default)
def lu_solve(packed: Value, pivots: Value, b: Value, *, left: bool = True, adjoint: bool = False) -> Value:
    return _solved(static(packed), _order(packed, pivots), b, left, adjoint)


@exactly(aten._linalg_solve_ex.default)
def solve_with_factors(a: Value, b: Value, *, left: bool = True, check_errors: bool = False) -> list[Value]:
    factors, info = _factored(a, check_errors=check_errors)
    is_vector = b.rank == 1 or list(map(hint, b.shape)) == list(map(hint, a.shape[:-1]))
    x = _solved(factors.packed, factors.order, build.unsqueeze(b, b.rank) if is_vector else b, left)
    return [build.squeeze(x, [x.rank - 1]) if is_vector else x, factors.packed, factors.swaps + 1, info]


@exactly(aten.linalg_solve.default)
def solve(a: Value, b: Value, *, left: bool = True) -> Value:
    return solve_with_factors(a, b, left=left, check_errors=True)[0]


@exactly(aten.linalg_inv_ex.default)
def inverse_with_info(a: Value, *, check_errors: bool = False) -> list[Value]:
    (packed, order, _), info = _factored(a, check_errors=check_errors)
    return [_solved(packed, order, linalg.identity(packed, *packed.shape[-2:])), info]


@exactly(aten.linalg_inv.default)
def inverse(a: Value) -> Value:
    return inverse_with_info(a, check_errors=True)[0]
