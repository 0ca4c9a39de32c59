"""The model's step over a paged cache, made from the captured step over a dense one.

The step for one sequence is mapped over the batch, so that each row has a length of its own.
"""

from collections.abc import Sequence

from pumice.archive import Entry
from pumice.ir import DType, Graph, Size, Value, as_value, build, fill, ops
from pumice.llm.cache import Shapes
from pumice.llm.engine.pages import pages_for
from pumice.llm.engine.paging import Pool, Rows, write_through
from pumice.llm.state import assign
from pumice.llm.steps import apply_model, finished
from pumice.passes.simplify import simplify
from pumice.passes.specialize import specialize
from pumice.passes.vmap import vmap


def paged_step(entry: Entry, pools: Sequence[Pool], logits: Value, rows: int, count: Size) -> Graph:
    """It takes tokens `[rows, count]`, and each row's length so far, slot and pages.

    The logits of each row's last token go to the state `logits`.
    """
    widths = {"tokens": count, "lengths": 1, "slots": 1, "pages": pages_for(Shapes.of(entry).capacity)}
    inputs = tuple(Value(ops.Input(name), [], DType.INT32, (rows, width)) for name, width in widths.items())
    tokens, lengths, slots, pages = inputs
    places, single = Rows(lengths + count, slots, pages), _for_one_sequence(entry, pools, count)
    # One row needs no batch axis, so even a model that `vmap` refuses can run one sequence at a time.
    batch = (rows,) if rows > 1 else ()
    given = [build.reshape(tokens, (*batch, 1, count)), build.reshape(lengths, batch)]
    given += [pool.read(places, batch) for pool in pools]
    last, *rest = vmap(single, given, rows) if batch else specialize(single, given, {})
    written = [
        x if pool.holds_keys else pool.with_rows(places, x) for pool, x in zip(pools, rest, strict=False)
    ]
    kept = assign(logits, build.scatter(logits, [0, 1], build.reshape(last, (rows, logits.shape[1]))))
    graph = write_through(Graph(inputs, (*written, kept, *rest[len(pools) :])))
    outputs = [*map(Pool.assigned, pools, graph.outputs), *graph.outputs[len(pools) :]]
    return finished(outputs, *graph.inputs)


def _for_one_sequence(entry: Entry, pools: Sequence[Pool], count: Size) -> Graph:
    tokens = Value(ops.Input("tokens"), [], DType.INT32, (1, count))
    length = Value(ops.Input("length"), [], DType.INT32, ())
    states = [Value(ops.Input(pool.kind), [], pool.state.dtype, pool.shape) for pool in pools]
    ids, positions, start = (x.to(DType.INT64) for x in (tokens, build.iota((1, count), 1) + length, length))
    valid = fill(True, DType.BOOL, (1, Shapes.of(entry).capacity))
    last = build.reshape(as_value(count - 1, DType.INT64), [1])
    outputs = apply_model(entry, [ids, positions, valid, start, last, *states])
    return simplify(Graph((tokens, length, *states), tuple(outputs)))
