"""One round of a merge sort, in which every element finds its own place by binary search."""

from dataclasses import replace

from pumice.ir import DType, Index, Value, build
from pumice.ir.indexing import row_major
from pumice.ir.ops import Sort
from pumice.ir.size_classes import surely_at_most
from pumice.ir.symbolic import ceil_div, minimum
from pumice.kernels.math import scalar
from pumice.kernels.operands import Loader, Storer
from pumice.kernels.pointwise import own_vector
from pumice.kernels.registry import FixedAlgorithm, Layouts, Problem, Stage, algorithm, expands
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.spirv import I32, U32, Capabilities, Glsl, Register

_FIRST_MERGE, _LATER_MERGES = 128, 16


@expands(Sort, Stage.SPLIT)
def _in_rounds(value: Value, _device: Capabilities) -> Value:
    (keys,), op = value.operands, value.op
    assert isinstance(op, Sort)
    order, run = build.broadcast(build.iota(keys.shape, op.axis), keys.shape), 1
    while run < 2**31 and not surely_at_most(keys.shape[op.axis], run):
        ways = _FIRST_MERGE if run == 1 else min(_LATER_MERGES, 2**31 // run)
        order = Value(replace(op, run=run, ways=ways), [keys, order], DType.INT32, keys.shape)
        run *= ways
    return order


@algorithm(Sort)
class MergeRound(FixedAlgorithm[Sort]):
    def layouts(self, value: Value) -> Layouts:
        return Layouts(row_major(value.rank))

    def emit(self, k: TensorKernel, problem: Problem[Sort], config: None) -> None:
        keys, order = problem.operands
        merge_runs(k, problem.op, keys, order, problem.store)


def merge_runs(k: TensorKernel, op: Sort, keys: Loader, order: Loader, store: Storer) -> None:
    assert op.run is not None and op.ways is not None
    length = keys.shape[op.axis]
    with own_vector(k, store, 1) as index:

        def at(position: Register) -> Index:
            return (*index[: op.axis], k.bind(position, length), *index[op.axis + 1 :])

        def entry(position: Register) -> tuple[Register, Register]:
            source = order(at(position), 1)[0].bitcast(U32)
            return keys(at(source), 1)[0], source

        position, end = k.integer(index[op.axis]), k.integer(length)
        key, source = entry(position)

        def comes_first(other_position: Register) -> Register:
            other, other_source = entry(other_position)
            a, b = (key, other) if op.descending else (other, key)
            return _is_less(a, b) | ~_is_less(b, a) & (other_source < source)

        first = position - position % (op.run * op.ways)
        place = k.variable(first)
        last, runs = (first + op.run * op.ways).call(Glsl.UMin, end), ceil_div(length, op.run)
        with k.loop(first, last, op.run, trip_count=minimum(runs, op.ways)) as start:
            if op.run == 1:
                place.set(place.get() + comes_first(start).to(U32))
            else:
                low, high = k.variable(start), k.variable((start + op.run).call(Glsl.UMin, end))
                with k.repeat(lambda: low.get() < high.get(), trip_count=op.run.bit_length()):
                    middle = low.get() + high.get() >> 1
                    is_earlier = comes_first(middle)
                    low.set(is_earlier.select(middle + 1, low.get()))
                    high.set(is_earlier.select(high.get(), middle))
                place.set(place.get() + (low.get() - start))
        store(at(place.get()), [source.bitcast(I32)])


def _is_less(a: Register, b: Register) -> Register:
    less = scalar.is_less(a, b)
    return less | ~a.is_nan() & b.is_nan() if a.type.kind == "float" else less
