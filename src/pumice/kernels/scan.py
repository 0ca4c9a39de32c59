"""Inclusive scans: running sums, products and extremes."""

from collections.abc import Iterator
from functools import partial

from pumice.ir import Index, Size, Value, build, elementwise, ops
from pumice.ir.indexing import inverse_order, unflatten
from pumice.ir.scalar import identity
from pumice.ir.size_classes import likely_at_most, typical
from pumice.ir.symbolic import ceil_div, product
from pumice.kernels.loop_limits import short_chunks
from pumice.kernels.math import scalar
from pumice.kernels.reduce import power_of_two
from pumice.kernels.registry import FixedAlgorithm, Problem, Stage, algorithm, expands
from pumice.kernels.tensor_kernel import TensorKernel, all_of
from pumice.spirv import Capabilities, exclusive_scan

_LEAST_PER_THREAD = 8
_LONG_ROW, _CHUNK = 1 << 14, 512


@algorithm(ops.Scan)
class ReduceThenScan(FixedAlgorithm[ops.Scan]):
    """Each thread reduces a chunk of a row, learns the prefix before it, and then scans its chunk."""

    def rereads(self, value: Value, position: int) -> bool:
        return False

    def emit(self, k: TensorKernel, problem: Problem[ops.Scan], config: None) -> None:
        (load,), kind, axis = problem.operands, problem.op.kind, problem.op.axis
        shape, dtype = load.shape, load.type.dtype.arithmetic
        kept = [other for other in load.order if other != axis]
        rows, width = product(shape[other] for other in kept), shape[axis]
        threads = k.device.reduction_threads(256)
        busy = likely_at_most(k.device.cores * threads, rows)
        per_row = (
            1 if busy else min(power_of_two(ceil_div(typical(width, [2048]), _LEAST_PER_THREAD)), threads)
        )
        group, thread = k.launch(ceil_div(rows, threads // per_row), threads, subgroups=per_row > 1)
        has_row, row = k.guard(group * (threads // per_row) + thread // per_row, rows)
        start, chunk = unflatten(row, shape, kept), ceil_div(width, per_row)
        combine, neutral = partial(scalar.apply, kind, dtype), scalar.literal(k, identity(kind, dtype), dtype)
        running = k.variable(neutral)

        def advance() -> Iterator[Index]:
            for step in k.each(chunk, unroll=0):
                inside, position = k.guard(thread % per_row * chunk + step, width)
                with k.when(all_of(has_row, inside)):
                    index = (*start[:axis], position, *start[axis + 1 :])
                    running.set(combine(running.get(), load(index, 1)[0]))
                    yield index

        if per_row > 1:
            for _ in advance():
                pass
            running.set(exclusive_scan(k, running.get(), neutral, combine, per_row))
        for index in advance():
            problem.store(index, [running.get()])


@expands(ops.Scan, Stage.SPLIT)
def _split_long_rows(value: Value, device: Capabilities) -> Value:
    """Scans a few very long rows in chunks, since each row would otherwise have one workgroup."""
    assert isinstance(value.op, ops.Scan)
    width = value.shape[value.op.axis]
    if likely_at_most(width, _LONG_ROW - 1) or likely_at_most(width * device.cores, value.numel):
        return value
    return _scan_then_propagate(value, value.op, ceil_div(width, _CHUNK), _CHUNK)


@expands(ops.Scan, Stage.SHORTEN_LOOPS)
def _split_dynamic_rows(value: Value, device: Capabilities) -> Value:
    assert isinstance(value.op, ops.Scan)
    chunks = short_chunks(value.shape[value.op.axis], device)
    return value if chunks is None else _scan_then_propagate(value, value.op, *chunks)


def _scan_then_propagate(value: Value, op: ops.Scan, chunks: Size, length: Size) -> Value:
    (x,), neutral = value.operands, identity(op.kind, value.operands[0].dtype)
    order = [*(axis for axis in range(x.rank) if axis != op.axis), op.axis]
    rows, width = product(x.shape[axis] for axis in order[:-1]), x.shape[op.axis]
    lines = build.reshape(build.permute(x, order), (rows, width)).to(x.dtype.arithmetic)
    padded = build.pad(lines, (0, 0), (0, chunks * length - width), neutral)
    within = build.scan(op.kind, build.reshape(padded, (rows, chunks, length)), 2)
    totals = build.pad(build.narrow(within, 2, length - 1, 1), (0, 1, 0), (0, 0, 0), neutral)
    whole = elementwise(op.kind, build.narrow(build.scan(op.kind, totals, 1), 1, 0, chunks), within)
    trimmed = build.narrow(build.reshape(whole, padded.shape), 1, 0, width)
    restored = build.reshape(trimmed, [x.shape[axis] for axis in order])
    return build.permute(restored, inverse_order(order)).to(value.dtype)
