"""Matrix products, with either operand in either orientation."""

from pumice.ir import Index, Size
from pumice.ir.indexing import unflatten
from pumice.ir.symbolic import product
from pumice.kernels.access import Loader, Storer
from pumice.kernels.matmul.problem import Factor, Problem


def matmul(a: Loader, b: Loader, store: Storer) -> Problem:
    # When every batch has the same right side, the batches are just more rows.
    split = len(b.shape) - 2
    batches, rows = a.shape[:split], a.shape[split:-1]
    inner, columns = b.shape[-2:]

    def in_rows(batch: Size, row: Size, last: Size) -> Index:
        return (*unflatten(batch, batches), *unflatten(row, rows), last)

    def in_b(batch: Size, column: Size, position: Size) -> Index:
        return (*unflatten(batch, batches), position, column)

    a_along_inner, b_along_inner = is_faster(a, -1, than=-2), is_faster(b, -2, than=-1)
    return Problem(
        product(batches),
        product(rows),
        columns,
        inner,
        Factor(a, lambda *at: (None, in_rows(*at)), a_along_inner, inner if a_along_inner else rows[-1]),
        Factor(b, lambda *at: (None, in_b(*at)), b_along_inner, inner if b_along_inner else columns),
        store,
        in_rows,
    )


def is_faster(load: Loader, axis: int, than: int) -> bool:
    rank = len(load.shape)
    return load.order.index(rank + axis) > load.order.index(rank + than)
