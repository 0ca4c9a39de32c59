"""A matrix of the result, as the memory that a kernel works in.

Each element belongs to one thread, and threads tell each other things only through shared memory. So no
access to the result needs to be coherent.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from pumice.ir import Scalar, Size, Value
from pumice.ir.indexing import flatten
from pumice.ir.symbolic import ceil_div, hint
from pumice.kernels.math import scalar
from pumice.kernels.operands import Storer
from pumice.kernels.reduce import power_of_two
from pumice.kernels.registry import FixedAlgorithm, Layouts, Primitive, Problem
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.spirv import Register, Shared, all_reduce

_MOST_THREADS, _LOADS_IN_FLIGHT = 512, 8


class Workspace:
    def __init__(self, k: TensorKernel, result: Storer, batch: Size) -> None:
        self._k, self._result, self.batch, dtype = k, result, batch, result.type.dtype
        self.zero = scalar.literal(k, 0, dtype)
        self.divide, self.sqrt = (partial(scalar.apply, x, dtype) for x in (Scalar.DIV, Scalar.SQRT))
        self.greater = partial(scalar.apply, Scalar.MAX, dtype)

    def __getitem__(self, index: tuple[Size, Size]) -> Register:
        return self._result.target.reload(self._position(index))

    def __setitem__(self, index: tuple[Size, Size], element: Register) -> None:
        self._result.target.store(self._position(index), [element])

    def row(self, row: Size, length: int) -> list[Register]:
        """Its beginning, loaded at once. A load that followed a store would wait for that."""
        return [self[row, column] for column in range(length)]

    def _position(self, index: tuple[Size, Size]) -> Register:
        return self._k.integer(flatten((self.batch, *index), self._result.shape, self._result.order))


class OwnedRows(Workspace):
    """A workgroup takes a matrix, and deals its rows out to the threads. They begin as the operand's."""

    def __init__(self, k: TensorKernel, problem: Problem[Any]) -> None:
        (load,) = problem.operands
        count, self.height, self.width = load.shape
        self._threads = k.device.reduction_threads(min(power_of_two(hint(self.height)), _MOST_THREADS))
        batch, self._thread = k.launch(count, self._threads, subgroups=self._threads > 1)
        super().__init__(k, problem.store, batch)
        for row in self.own():
            with k.over(ceil_div(self.width, _LOADS_IN_FLIGHT)) as part:
                wanted = range(min(_LOADS_IN_FLIGHT, hint(self.width)))
                columns = [k.clamp(part * _LOADS_IN_FLIGHT + at, self.width) for at in wanted]
                for column, (x,) in zip(columns, [load((batch, row, at), 1) for at in columns], strict=True):
                    self[row, column] = x

    def own(self, first: Register | None = None) -> Iterator[Size]:
        """For a `for` statement: this thread's rows, from the `first` on."""
        k = self._k
        for step in k.each(ceil_div(self.height, self._threads), unroll=1):
            inside, row = k.guard(step * self._threads + self._thread, self.height)
            with k.when(inside), k.when(None if first is None else k.integer(row) >= first):
                yield row

    def publish(self, rows: Sequence[tuple[Register, Shared]]) -> None:
        """Shows the beginning of each of those rows to all threads."""
        k = self._k
        k.barrier()
        for number, shared in rows:
            with k.when((number % self._threads).eq(k.integer(self._thread))):
                for column, x in enumerate(self.row(k.bind(number, self.height), shared.length)):
                    shared[k.u32(column)] = x
        k.barrier()

    def combined(self, parts: Sequence[Register], combine: Any = Register.__add__) -> list[Register]:
        """All threads get the very same bits, and so decide alike. A contracted product would break that."""
        with self._k.exact():
            return all_reduce(self._k, parts, combine, self._threads)


class ByRows(FixedAlgorithm[Primitive]):
    def layouts(self, value: Value) -> Layouts:
        return Layouts((0, 2, 1))  # neighbouring threads have neighbouring rows

    def rereads(self, value: Value, position: int) -> bool:
        return False
