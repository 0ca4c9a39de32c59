"""What each primitive asks of its operands and type. Kernels check none of this, and count on all of it."""

from collections.abc import Iterator

from pumice.ir import control, ops
from pumice.ir.constraints import (
    ShapeConstraint,
    broadcasts,
    constraint,
    divides,
    fits,
    is_shape,
    same,
    slides,
    stays_inside,
)
from pumice.ir.indexing import Shape
from pumice.ir.scalar import COMPARISONS, Scalar, accepts, arity, combines
from pumice.ir.symbolic import Symbol, as_atom, hint
from pumice.ir.types import OPAQUE, DType, TensorType
from pumice.ir.value import Value, broadcast_shapes
from pumice.ir.weight_formats import FORMATS

Rules = Iterator[tuple[bool | ShapeConstraint, str]]
"""Each with what is wrong if it fails. A rule may count on the booleans before it."""
_MOST_DEPTH = 1024
"""Of a recurrence's state, which a few threads keep in registers."""


def rules(value: Value) -> Rules:
    op, operands = value.op, value.operands
    yield not any(isinstance(x.op, ops.Assign) for x in operands), "an assignment is read"
    if value.type != OPAQUE or not isinstance(
        op, ops.HostCall | ops.Input | control.Control | control.ReadSize
    ):
        yield constraint(is_shape, value.shape), "a size is negative or too large"
    if isinstance(op, ops.HostStep):
        yield from () if isinstance(op, ops.HostCall) else _controlling(value)
    else:
        yield all(x.type != OPAQUE for x in operands), "an operand exists only on the host"
        yield len(operands) in _operand_counts(op), "the number of operands is wrong"
        yield from _moving(value)
        yield from _computing(value)


def _operand_counts(op: ops.Op) -> range:
    match op:
        case ops.Input() | ops.Argument() | ops.Constant() | ops.State() | ops.Fill() | ops.Iota():
            least = most = 0
        case ops.Elementwise(function):
            least = most = arity(function)
        case ops.Pad() | ops.Matmul() | ops.Conv() | ops.TriangularSolve() | ops.ForwardAlgorithm():
            least = most = 2
        case ops.IndexedMatmul():
            least = most = 3
        case ops.Recurrence(delta_rule):
            least = most = 5 + delta_rule
        case ops.Dequantize(format):
            least = most = len(FORMATS[format].parts)
        case ops.Gather(sources) | ops.Scatter(sources):
            least = most = sources.count(None) + (1 if isinstance(op, ops.Gather) else 3)
        case ops.Concat():
            least, most = 1, 2**31
        case ops.Attention():
            least, most = 3 + op.shifted + op.has_sinks, 4 + op.shifted + op.has_sinks
        case ops.AttentionPass(products=products, entries=entries):
            least, most = 2 * products + len(entries), 2 * products + len(entries) + 1
        case _:
            least = most = 1
    return range(least, most + 1)


def _moving(value: Value) -> Rules:
    op, operands, shape = value.op, value.operands, value.shape
    if isinstance(op, ops.Persistent):
        yield (op.weight.dtype, op.weight.shape) == (value.dtype.numpy, shape), "the weight has another type"
    if isinstance(op, ops.View | ops.Copy | ops.Assign | ops.Scatter):
        yield operands[0].dtype == value.dtype, "the type changes"
    if isinstance(op, ops.Cast | ops.Copy | ops.Assign | ops.Scatter | ops.Scan | ops.Sort):
        yield _same(operands[0].shape, shape), "the shape changes"
    match op:
        case ops.Iota():
            yield value.dtype is DType.INT32, "positions are not int32"
        case ops.View(index):
            yield len(index) == operands[0].rank, "the index has the wrong rank"
            yield constraint(stays_inside, index, shape, operands[0].shape), "the index leaves the operand"
        case ops.Pad(before):
            yield len(before) == operands[0].rank == value.rank, "ranks differ"
            yield operands[1].rank == 0, "the filler is no scalar"
            yield _alike(value, *operands), "operands differ in type"
            room = tuple(whole - size for whole, size in zip(shape, operands[0].shape, strict=True))
            yield constraint(fits, before, room), "the operand does not fit"
        case ops.Concat(axis):
            yield 0 <= axis < value.rank and all(x.rank == value.rank for x in operands), "ranks differ"
            for x in operands:
                yield (
                    _same((*x.shape[:axis], shape[axis], *x.shape[axis + 1 :]), shape),
                    "parts differ in shape",
                )
            yield _same((sum(x.shape[axis] for x in operands),), (shape[axis],)), "the length is wrong"
            yield _alike(value, *operands), "parts differ in type"
        case ops.Gather(sources):
            yield _alike(value, operands[0]), "the type changes"
            yield from _looking_up(sources, operands[0], operands[1:], shape)
        case ops.Scatter(sources, _, kind):
            _, updates, enabled, *lookups = operands
            yield _alike(value, updates) and enabled.dtype is DType.BOOL, "an operand has the wrong type"
            yield kind is None or combines(kind, value.dtype), "updates cannot be combined that way"
            yield _broadcasts(enabled.shape, updates.shape), "the condition does not broadcast"
            yield from _looking_up(sources, operands[0], tuple(lookups), updates.shape)


def _looking_up(
    sources: tuple[int | None, ...], table: Value, lookups: tuple[Value, ...], shape: Shape
) -> Rules:
    yield len(sources) == table.rank, "not one source for each axis"
    for axis, size in zip(sources, table.shape, strict=True):
        if axis is not None:
            yield 0 <= axis < len(shape), "a source is no axis"
            yield shape[axis] == size or constraint(fits, (shape[axis],), (size,)), "an axis is too long"
    for lookup in lookups:
        yield lookup.dtype.is_integer, "positions are not integers"
        yield _broadcasts(lookup.shape, shape), "positions do not broadcast"


def _computing(value: Value) -> Rules:
    op, operands, shape = value.op, value.operands, value.shape
    if isinstance(op, ops.Reduce | ops.Scan | ops.WindowReduce):
        yield _alike(value, operands[0]) and combines(op.kind, value.dtype), "the type is wrong"
    if isinstance(op, ops.Scan | ops.Sort):
        yield 0 <= op.axis < value.rank, "there is no such axis"
    if isinstance(op, ops.Matmul | ops.Conv | ops.Attention):
        yield len({x.dtype for x in operands[:3]}) == 1 and _alike(value, operands[0]), "types differ"
        yield value.rank == operands[0].rank >= 2, "the rank is wrong"
    match op:
        case ops.Elementwise(function):
            data = operands[1:] if function is Scalar.WHERE else operands
            result = DType.BOOL if function in COMPARISONS else data[0].dtype.arithmetic
            yield _alike(*data), "operands differ in type"
            yield accepts(function, data[0].dtype), "the function does not take this type"
            yield value.dtype.arithmetic == result, "the result has the wrong type"
            yield function is not Scalar.WHERE or operands[0].dtype is DType.BOOL, "the condition is no bool"
            for x in operands:
                yield _broadcasts(x.shape, shape), "operands do not broadcast"
            yield _same(broadcast_shapes(*(x.shape for x in operands)), shape), "the shape is wrong"
        case ops.Sort():
            yield value.dtype is DType.INT32, "positions are not int32"
        case ops.Reduce(_, axes):
            yield len(set(axes) & set(range(value.rank))) == len(axes) > 0, "the axes are wrong"
            yield all(shape[axis] == 1 for axis in axes), "a reduced axis is left"
            kept = tuple(1 if axis in axes else size for axis, size in enumerate(operands[0].shape))
            yield _same(kept, shape), "the shape is wrong"
        case ops.WindowReduce(_, window):
            yield from _sliding(window, operands[0], value)
            leading = value.rank - len(window.size)
            yield _same(operands[0].shape[:leading], shape[:leading]), "the leading axes change"
        case ops.Matmul():
            a, b = operands
            yield b.rank in (2, a.rank), "the rank is wrong"
            yield _same(a.shape[-1:], b.shape[-2:-1]), "inner sizes differ"
            yield b.rank == 2 or _same(a.shape[:-2], b.shape[:-2]), "batches differ"
            yield _same((*a.shape[:-1], b.shape[-1]), shape), "the shape is wrong"
        case ops.Conv(window, groups):
            x, weight = operands
            yield from _sliding(window, x, value)
            yield weight.rank == x.rank and weight.shape[2:] == window.size, "the window is not the weight's"
            yield groups > 0 and constraint(divides, groups, weight.shape[0]), "the groups are uneven"
            yield _same(x.shape[1:2], (weight.shape[1] * groups,)), "channels differ"
            yield _same((x.shape[0], weight.shape[0]), shape[:2]), "the shape is wrong"
        case ops.IndexedMatmul():
            yield from _choosing_matrices(value)
        case ops.Recurrence():
            yield from _recurring(value)
        case ops.Sequential():
            yield from _in_sequence(value)
        case ops.Attention():
            yield from _attending(op, value)
        case ops.AttentionPass():
            pairs, entries, summed = op.split(operands)
            scores = (*shape[:-1], pairs[0][1].shape[-2])
            for a, b in pairs:
                yield _same((*a.shape[:-1], b.shape[-2]), scores), "the scores differ in shape"
                yield _same((*a.shape[:-2], a.shape[-1]), (*b.shape[:-2], b.shape[-1])), "widths differ"
            yield (
                summed is None or _same(summed.shape, (*scores[:-2], scores[-1], shape[-1])),
                "the shape is wrong",
            )
            for x in entries.values():
                yield _broadcasts(x.shape, scores), "an entry does not broadcast"
        case ops.Dequantize(format):
            yield value.dtype.arithmetic is DType.FLOAT32 and value.rank == 2, "the result is no float matrix"
            for part, wanted in zip(operands, FORMATS[format].part_types(shape), strict=True):
                yield part.dtype is wanted.dtype, "an operand has the wrong type"
                yield _same(part.shape, wanted.shape), "an operand has the wrong shape"


def _sliding(window: ops.Window, source: Value, result: Value) -> Rules:
    settings = window.size, window.stride, window.dilation
    ranks = {len(setting) for setting in (*settings, window.padding)}
    yield len(ranks) == 1 and 0 < len(window.size) <= source.rank == result.rank, "the window's rank is wrong"
    yield min(map(min, settings)) > 0, "the window is empty or does not move"
    yield (
        constraint(slides, window, source.shape, result.shape),
        "the window has nothing to read, or goes too far",
    )


def _choosing_matrices(result: Value) -> Rules:
    vectors, matrices, positions = result.operands
    yield (vectors.rank, matrices.rank, positions.rank, result.rank) == (3, 3, 2, 3), "a rank is wrong"
    yield vectors.dtype == matrices.dtype and _alike(result, vectors), "types differ"
    yield result.dtype.arithmetic is DType.FLOAT32 and positions.dtype.is_integer, "a type is wrong"
    yield all(isinstance(n, int) and n > 0 for n in matrices.shape), "the matrices are empty or dynamic"
    yield _same(vectors.shape[::2], (result.shape[0], matrices.shape[1])), "the vectors do not fit"
    yield vectors.shape[1] == 1 or _same(vectors.shape[1:2], result.shape[1:2]), "the slots differ"
    yield _same((*positions.shape, matrices.shape[2]), result.shape), "the shape is wrong"


def _recurring(result: Value) -> Rules:
    state, query, key, value, log_decay, *rate = result.operands
    yield result.dtype is DType.FLOAT32 and _alike(result, *result.operands), "a type is wrong"
    yield state.rank == query.rank == 4, "a rank is wrong"
    (batch, heads, width, depth), tokens = state.shape, query.shape[2]
    yield isinstance(depth, int) and 0 < depth <= _MOST_DEPTH, "the state's depth is dynamic or too large"
    for x, last in (query, depth), (key, depth), (value, width):
        yield _same(x.shape, (batch, heads, tokens, last)), "an operand has the wrong shape"
    yield _broadcasts(log_decay.shape, (*value.shape, depth)), "the decay does not broadcast"
    for x in rate:
        yield _broadcasts(x.shape, value.shape), "the rate does not broadcast"
    yield _same((batch, heads, width * (depth + tokens)), result.shape), "the shape is wrong"


def _in_sequence(result: Value) -> Rules:
    op, (first, *others), last = result.op, result.operands, result.operands[-1]
    yield result.dtype in (DType.FLOAT32, DType.FLOAT64) and _alike(result, first), "a type is wrong"
    yield first.rank == result.rank == 3, "a rank is wrong"
    batch, rows, columns = first.shape
    if isinstance(op, ops.ForwardAlgorithm):
        yield last.dtype is DType.BOOL and _same(last.shape, (batch, columns)), "the skips do not fit"
        yield _same(first.shape, result.shape), "the shape is wrong"
        return
    most = ops.MOST_JACOBI_ORDER if isinstance(op, ops.Jacobi) else ops.PANEL_WIDTH
    yield isinstance(rows, int) and isinstance(columns, int), "the matrices are dynamic"
    yield 0 < hint(columns) <= min(hint(rows), most) and hint(rows) <= ops.MOST_PANEL_ROWS, "a size is wrong"
    yield isinstance(op, ops.LuPanel | ops.QrPanel) or rows == columns, "the matrices are not square"
    for x in others:
        yield (
            x.rank == 3 and _alike(result, x) and _same(x.shape, result.shape),
            "the right-hand sides do not fit",
        )
    added = {ops.LuPanel: 2, ops.QrPanel: 1, ops.Jacobi: columns}.get(type(op), 0)
    yield _same((batch, rows, last.shape[2] + added), result.shape), "the shape is wrong"


def _controlling(value: Value) -> Rules:
    op, given = value.op, [x.type for x in value.operands]
    if isinstance(op, control.Unpack):
        yield (
            len(given) == 1 and isinstance(source := value.operands[0].op, control.Control),
            "nothing to unpack",
        )
        assert isinstance(source, control.Control)
        yield 0 <= op.position < source.results, "there is no such result"
        yield from _same_types([value.type], [_results_of(source)[op.position]])
        return
    yield value.type == OPAQUE and OPAQUE not in given, "a type is wrong"
    if isinstance(op, control.ReadSize):
        is_own = isinstance(atom := as_atom(op.size), Symbol) and atom.name.startswith(control.READ_PREFIX)
        yield is_own and [(x.dtype.is_integer, x.shape) for x in given] == [(True, ())], "it reads no size"
        return
    assert isinstance(op, control.Control)
    yield len(op.graphs) == 1 + (not isinstance(op, control.ForLoop)), "the number of graphs is wrong"
    yield 0 <= op.results <= len(op.graphs[-1].outputs), "results are missing"
    inner = [x.op for graph in op.graphs for x in graph.values]
    yield not any(isinstance(x, ops.HostCall | ops.State | ops.Assign) for x in inner), "a graph has effects"
    first, last = ([x.type for x in graph.outputs] for graph in (op.graphs[0], op.graphs[-1]))
    yield OPAQUE not in last[: op.results], "a result is no tensor"
    is_cond, truth = isinstance(op, control.Cond), [TensorType(DType.BOOL, ())]
    for graph in op.graphs:
        yield from _same_types([x.type for x in graph.inputs], given[is_cond:])
    if isinstance(op, control.ForLoop):
        yield 0 <= op.carried <= op.results, "results are missing"
        yield constraint(is_shape, (op.count,)), "the count is negative or too large"
        yield from _same_types(last[: op.carried], given[: op.carried])
    else:
        yield (given if is_cond else first)[:1] == truth, "the condition is no boolean"
        yield from _same_types(last[: op.results], (first if is_cond else given)[: op.results])


def _results_of(op: control.Control) -> list[TensorType]:
    types = [x.type for x in op.graphs[-1].outputs[: op.results]]
    if not isinstance(op, control.ForLoop):
        return types
    return [*types[: op.carried], *(TensorType(x.dtype, (op.count, *x.shape)) for x in types[op.carried :])]


def _same_types(left: list[TensorType], right: list[TensorType]) -> Rules:
    yield [x.dtype for x in left] == [x.dtype for x in right], "a graph's tensors have other types"
    for a, b in zip(left, right, strict=True):
        yield _same(a.shape, b.shape), "a graph's tensors have other shapes"


def _attending(op: ops.Attention, result: Value) -> Rules:
    query, key, value, mask, start = op.split(result.operands)
    masks = [] if mask is None else [mask]
    if start is not None:
        yield op.causal and start.dtype is DType.INT32, "the position is wrong"
        yield _broadcasts(start.shape, (*query.shape[:-2], 1, 1)), "the position is wrong"
    yield query.rank == key.rank == value.rank, "ranks differ"
    yield result.dtype.is_float and not any(x.dtype.is_integer for x in masks), "a type is wrong"
    yield _same(query.shape[-1:], key.shape[-1:]), "query and key differ in width"
    yield _same(key.shape[:-1], value.shape[:-1]), "key and value differ in length"
    yield _same(query.shape[:-3], key.shape[:-3]), "batches differ"
    yield (
        query.rank == 2 or constraint(divides, key.shape[-3], query.shape[-3]),
        "the heads do not form groups",
    )
    yield _same((*query.shape[:-1], value.shape[-1]), result.shape), "the shape is wrong"
    for mask in masks:
        yield _broadcasts(mask.shape, (*query.shape[:-1], key.shape[-2])), "the mask does not broadcast"
    if (sinks := op.sinks(result.operands)) is not None:
        yield sinks.dtype.arithmetic is result.dtype.arithmetic, "the sinks have the wrong type"
        yield query.rank > 2 and _same(sinks.shape, (query.shape[-3], 1, 1)), "not one sink for each head"


def _alike(*values: Value) -> bool:
    return len({x.dtype.arithmetic for x in values}) == 1


def _same(left: Shape, right: Shape) -> bool | ShapeConstraint:
    # PyTorch proves some sizes equal by guards that the expressions do not show.
    return left == right or (len(left) == len(right) and constraint(same, left, right))


def _broadcasts(shape: Shape, to: Shape) -> bool | ShapeConstraint:
    return not shape or shape == to or (len(shape) <= len(to) and constraint(broadcasts, shape, to))
