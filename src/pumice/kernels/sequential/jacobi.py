"""One-sided Jacobi, from which singular values and the eigenvalues of symmetric matrices follow."""

import numpy as np

from pumice.ir import Size, ops
from pumice.ir.symbolic import ceil_div, hint
from pumice.kernels.registry import Problem, algorithm
from pumice.kernels.sequential.workspace import ByRows, OwnedRows
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.spirv import BOOL, Fault, Glsl, Register

_PAIRS = 4
"""Of columns, that are rotated at once to hide the latency of their sums."""
_USUAL_SWEEPS, _MOST_SWEEPS = 10, 40


@algorithm(ops.Jacobi)
class RoundRobinJacobi(ByRows[ops.Jacobi]):
    """In a sweep each column meets every other, as the players of a tournament do."""

    def emit(self, k: TensorKernel, problem: Problem[ops.Jacobi], config: None) -> None:
        a, epsilon = OwnedRows(k, problem), float(np.finfo(problem.value.dtype.numpy).eps)
        order, batches = hint(a.width), hint(ceil_div(a.width, 2 * _PAIRS))
        rounds = 2 * _PAIRS * batches - 1
        for row in a.own():
            with k.over(order) as column:
                a[row, order + column] = k.integer(row).eq(k.integer(column)).to(a.zero.type)
        sweeps, goes_on = k.variable(k.u32(0)), k.variable(k.constant(BOOL, True))
        with k.repeat(lambda: goes_on.get() & (sweeps.get() < _MOST_SWEEPS), trip_count=_USUAL_SWEEPS):
            sweeps.set(sweeps.get() + 1)
            goes_on.set(k.constant(BOOL, False))
            with k.over(rounds) as turn, k.over(batches) as batch:
                pairs = [_pair(k, turn, batch * _PAIRS + at, rounds, order) for at in range(_PAIRS)]
                sums = _products(k, a, [(p, q) for p, q, _ in pairs])
                for at, (p, q, exists) in enumerate(pairs):
                    pp, qq, pq = sums[3 * at : 3 * at + 3]
                    counts = (pp > 1e-4 * epsilon**2) & (qq > 1e-4 * epsilon**2)
                    is_skew = abs(pq) > a.sqrt(pp) * a.sqrt(qq) * (4 * epsilon)
                    with k.when(exists & counts & is_skew):
                        goes_on.set(k.constant(BOOL, True))
                        _rotate(a, p, q, (qq - pp) / (pq * 2))
        k.report(Fault.NOT_CONVERGED, goes_on.get())


def _pair(k: TensorKernel, turn: Size, seat: Size, rounds: int, order: int) -> tuple[Size, Size, Register]:
    """The two columns, and whether the matrix has both."""
    p = k.integer((turn + seat) % rounds)
    q = k.integer(seat).eq(0).select(k.u32(rounds), k.integer((turn + rounds - seat) % rounds))
    first, second = (k.bind(x.call(Glsl.UMin, order - 1), order) for x in (p, q))
    return first, second, (p < order) & (q < order)


def _products(k: TensorKernel, a: OwnedRows, pairs: list[tuple[Size, Size]]) -> list[Register]:
    sums = [k.variable(a.zero) for _ in range(3 * len(pairs))]
    for row in a.own():
        elements = [(a[row, p], a[row, q]) for p, q in pairs]
        for total, term in zip(sums, (z for x, y in elements for z in (x * x, y * y, x * y)), strict=True):
            total.set(total.get() + term)
    return a.combined([total.get() for total in sums])


def _rotate(a: OwnedRows, p: Size, q: Size, cotangent: Register) -> None:
    """The `cotangent` is of twice the angle. In Rutishauser's form, errors of the cosine do not add up."""
    size = 1 / (abs(cotangent) + a.sqrt(cotangent * cotangent + 1))
    tangent, secant = (cotangent < 0).select(-size, size), a.sqrt(size * size + 1)
    sine, half_tangent = tangent / secant, tangent / (secant + 1)
    for row in a.own():
        for offset in 0, a.width:
            x, y = a[row, offset + p], a[row, offset + q]
            a[row, offset + p] = x - sine * (y + half_tangent * x)
            a[row, offset + q] = y + sine * (x - half_tangent * y)
