"""LU and QR of narrow matrices, column by column, and forward substitution."""

from itertools import pairwise

from pumice.ir import Scalar, Value, ops
from pumice.ir.indexing import row_major, unflatten
from pumice.ir.symbolic import ceil_div, hint
from pumice.kernels.math import scalar
from pumice.kernels.registry import FixedAlgorithm, Layouts, Problem, algorithm
from pumice.kernels.sequential.workspace import ByRows, OwnedRows
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.spirv import Glsl, Register, Shared

_THREADS = 64


@algorithm(ops.LuPanel)
class RightLookingLu(ByRows[ops.LuPanel]):
    def emit(self, k: TensorKernel, problem: Problem[ops.LuPanel], config: None) -> None:
        a = OwnedRows(k, problem)
        width, type = hint(a.width), a.zero.type
        pivot_row, displaced_row = (Shared(k, type, width + 1) for _ in range(2))
        for row in a.own():
            a[row, width] = a[row, width + 1] = k.integer(row).to(type)
        with k.over(width) as step:
            j = k.integer(step)
            chosen = _pivot(k, a, j) if problem.op.pivots else j
            a.publish([(chosen, pivot_row), (j, displaced_row)])
            for row in a.own(j):
                is_pivot, is_displaced = k.integer(row).eq(j), k.integer(row).eq(chosen)
                first, pivot = is_displaced.select(displaced_row[j], a[row, step]), pivot_row[j]
                factor = pivot.eq(0).select(first, a.divide(first, pivot))
                for at, own in enumerate(a.row(row, width + 1)):
                    other = pivot_row[k.u32(at)]
                    old = is_displaced.select(displaced_row[k.u32(at)], own)
                    new = (j < at).select(old - factor * other, old) if at < width else old
                    a[row, at] = is_pivot.select(other, j.eq(at).select(factor, new))
                with k.when(is_pivot):
                    a[row, width + 1] = chosen.to(type)


def _pivot(k: TensorKernel, a: OwnedRows, j: Register) -> Register:
    """The first row from the diagonal on whose element is the greatest."""
    greatest, place, column = k.variable(a.zero), k.variable(j), k.bind(j, a.width)
    for row in a.own(j):
        size = abs(a[row, column])
        with k.when(size > greatest.get()):
            greatest.set(size)
            place.set(k.integer(row))
    (overall,) = a.combined([greatest.get()], a.greater)
    offer = greatest.get().eq(overall).select(place.get(), k.integer(a.height - 1))
    return a.combined([offer], lambda x, y: x.call(Glsl.UMin, y))[0]


@algorithm(ops.QrPanel)
class HouseholderQr(ByRows[ops.QrPanel]):
    def emit(self, k: TensorKernel, problem: Problem[ops.QrPanel], config: None) -> None:
        a = OwnedRows(k, problem)
        head = Shared(k, a.zero.type, hint(a.width))
        for row in a.own():
            a[row, a.width] = a.zero
        with k.over(a.width) as step:
            j = k.integer(step)
            a.publish([(j, head)])
            tau = _reflector(k, a, j, head[j])
            with k.over(a.width) as column, k.when(k.integer(column) > j):
                dot = k.variable(a.zero)
                for row in a.own(j + 1):
                    dot.set(dot.get() + a[row, step] * a[row, column])
                change = (a.combined([dot.get()])[0] + head[k.integer(column)]) * tau
                for row in a.own(j):
                    a[row, column] -= k.integer(row).eq(j).select(change, change * a[row, step])


def _reflector(k: TensorKernel, a: OwnedRows, j: Register, alpha: Register) -> Register:
    """Replaces column `j` by R's diagonal element and the reflector below it. Gives tau."""
    column, greatest, squares = k.bind(j, a.width), k.variable(a.zero), k.variable(a.zero)
    for row in a.own(j + 1):
        greatest.set(a.greater(greatest.get(), abs(a[row, column])))
    (below,) = a.combined([greatest.get()], a.greater)
    is_done, scale = below.eq(0), a.greater(below, abs(alpha))  # unscaled squares could overflow or vanish
    for row in a.own(j + 1):
        scaled = a.divide(a[row, column], scale)
        squares.set(squares.get() + scaled * scaled)
    scaled = a.divide(alpha, scale)
    norm = a.sqrt(a.combined([squares.get()])[0] + scaled * scaled) * scale
    beta = alpha.sign_bit().select(norm, -norm)
    tau = is_done.select(a.zero, a.divide(beta - alpha, beta))
    with k.when(~is_done):
        for row in a.own(j):
            is_diagonal = k.integer(row).eq(j)
            a[row, column] = is_diagonal.select(beta, a.divide(a[row, column], alpha - beta))
            with k.when(is_diagonal):
                a[row, a.width] = tau
    return tau


@algorithm(ops.TriangularSolve)
class ForwardSubstitution(FixedAlgorithm[ops.TriangularSolve]):
    """A thread takes a column of the right-hand side."""

    def layouts(self, value: Value) -> Layouts:
        return Layouts(row_major(3))

    def rereads(self, value: Value, position: int) -> bool:
        return position == 0

    def emit(self, k: TensorKernel, problem: Problem[ops.TriangularSolve], config: None) -> None:
        matrix, side = problem.operands
        count, order, columns = side.shape
        group, thread = k.launch(ceil_div(count * columns, _THREADS), _THREADS)
        inside, number = k.guard(group * _THREADS + thread, count * columns)
        with k.when(inside):
            batch, column = unflatten(number, (count, columns))
            # The rows that are left move up at each step, so that a loop can keep them in registers.
            rest = [k.variable(side((batch, row, column), 1)[0]) for row in range(hint(order))]
            with k.over(order) as row:
                x = rest[0].get()
                if not problem.op.unit_diagonal:
                    x = scalar.apply(Scalar.DIV, side.type.dtype, x, matrix((batch, row, row), 1)[0])
                for below, (upper, lower) in enumerate(pairwise(rest), 1):
                    factor = matrix((batch, k.clamp(row + below, order), row), 1)[0]
                    upper.set(lower.get() - factor * x)
                problem.store((batch, row, column), [x])
