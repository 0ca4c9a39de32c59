"""Functions that make values, working out each result's type. Axes count from zero."""

import math
from collections.abc import Iterable, Sequence

from pumice.ir import ops
from pumice.ir.indexing import Index, axes, broadcast_index, flatten, unflatten
from pumice.ir.scalar import Scalar, identity
from pumice.ir.symbolic import Size, product
from pumice.ir.types import Array, DType, Number
from pumice.ir.value import Operand, Value, as_count, as_value, broadcast_shapes, elementwise, fill, where


def constant(name: str, array: Array) -> Value:
    dtype = DType.of(array.dtype)
    assert dtype is not None, f"{name} has the type {array.dtype}"
    return Value(ops.Constant(ops.Weight(name, array)), [], dtype, array.shape)


def iota(shape: Sequence[Size], axis: int, dtype: DType = DType.INT32) -> Value:
    """Each element's position along `axis`. The other axes have size one."""
    line = tuple(size if position == axis else 1 for position, size in enumerate(shape))
    return Value(ops.Iota(axes(line)[axis]), [], DType.INT32, line).to(dtype)


def view(x: Value, shape: Sequence[Size], index: Index) -> Value:
    if 0 in shape:
        return fill(0, x.dtype, shape)
    if tuple(shape) == x.shape and index == axes(x.shape):
        return x
    return Value(ops.View(index), [x], x.dtype, shape)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    shape = tuple(shape)
    if 0 in shape:
        return fill(0, x.dtype, shape)
    return view(x, shape, unflatten(flatten(axes(shape), shape), x.shape))


def permute(x: Value, order: Sequence[int]) -> Value:
    shape = tuple(x.shape[axis] for axis in order)
    return view(x, shape, tuple(axes(shape)[list(order).index(axis)] for axis in range(x.rank)))


def permute_leading(x: Value, order: Sequence[int]) -> Value:
    """The axes that `order` leaves out, such as that of a complex number's parts, stay last."""
    return permute(x, [*order, *range(len(order), x.rank)])


def flip(x: Value, flipped: Iterable[int]) -> Value:
    for axis in flipped:
        x = narrow(x, axis, x.shape[axis] - 1, x.shape[axis], step=-1)
    return x


def transpose(x: Value) -> Value:
    """Swap the last two axes."""
    return permute(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def broadcast(x: Value, shape: Sequence[Size]) -> Value:
    return view(x, shape, broadcast_index(axes(tuple(shape)), x.shape))


def narrow(x: Value, axis: int, start: Size, length: Size, step: int = 1) -> Value:
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    index = list(axes(shape))
    index[axis] = start + index[axis] * step
    return view(x, shape, tuple(index))


def select(x: Value, axis: int, position: Size) -> Value:
    return squeeze(narrow(x, axis, position, 1), [axis])


def squeeze(x: Value, dropped: Iterable[int]) -> Value:
    gone = set(dropped)
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


def unsqueeze(x: Value, axis: int) -> Value:
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def pad(x: Value, before: Sequence[Size], after: Sequence[Size], number: Operand = 0) -> Value:
    shape = tuple(size + low + high for size, low, high in zip(x.shape, before, after, strict=True))
    if shape == x.shape:
        return x
    filler = as_value(number, x.dtype)
    if 0 in x.shape:
        return broadcast(filler, shape)
    return Value(ops.Pad(tuple(before)), [x, filler], x.dtype, shape)


def concat(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    first = parts[0]
    shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
    return first if len(parts) == 1 else Value(ops.Concat(axis), parts, first.dtype, shape)


def gather(x: Value, sources: Sequence[int | Value], shape: Sequence[Size], wraps: bool = False) -> Value:
    """For each axis of `x`, `sources` has an axis of the result or a tensor of positions."""
    op = ops.Gather(tuple(None if isinstance(source, Value) else source for source in sources), wraps)
    return Value(op, [x, *(source for source in sources if isinstance(source, Value))], x.dtype, shape)


def scatter(
    x: Value,
    sources: Sequence[int | Value],
    updates: Value,
    kind: Scalar | None = None,
    *,
    wraps: bool = False,
    distinct: bool = False,
    enabled: Value | None = None,
) -> Value:
    """The reverse of `gather`, on a copy of `x`. Only the updates that are `enabled` are made."""
    if 0 in updates.shape:
        return x
    axes_or_none = tuple(None if isinstance(source, Value) else source for source in sources)
    lookups = [source for source in sources if isinstance(source, Value)]
    op = ops.Scatter(axes_or_none, wraps, kind, distinct or all(lookup.numel == 1 for lookup in lookups))
    enabled = fill(True, DType.BOOL) if enabled is None else enabled
    return Value(op, [x, updates.to(x.dtype), enabled, *lookups], x.dtype, x.shape)


def scan(kind: Scalar, x: Value, axis: int) -> Value:
    return x if x.shape[axis] == 1 else Value(ops.Scan(kind, axis), [x], x.dtype, x.shape)


def sort(x: Value, axis: int, descending: bool = False) -> Value:
    if x.shape[axis] == 1:
        return fill(0, DType.INT32, x.shape)
    return Value(ops.Sort(axis, descending), [x], DType.INT32, x.shape)


def along(x: Value, axis: int, positions: Value) -> list[int | Value]:
    """Sources for `gather` or `scatter` that take `positions` along one axis and keep the others."""
    return [positions if other == axis else other for other in range(x.rank)]


def take_along(x: Value, axis: int, positions: Value) -> Value:
    return gather(x, along(x, axis, positions), positions.shape)


def reduce(kind: Scalar, x: Value, over: Iterable[int]) -> Value:
    reduced = tuple(sorted(axis for axis in set(over) if x.shape[axis] != 1))
    shape = tuple(1 if axis in reduced else size for axis, size in enumerate(x.shape))
    if 0 in x.shape:
        return fill(identity(kind, x.dtype), x.dtype, shape)
    return Value(ops.Reduce(kind, reduced), [x], x.dtype, shape) if reduced else x


def mean(x: Value, over: Sequence[int]) -> Value:
    return reduce(Scalar.ADD, x, over) / as_count(product(x.shape[axis] for axis in over), x.dtype.arithmetic)


def matmul(a: Value, b: Value) -> Value:
    """Batch axes broadcast. The result has the type of the sums."""
    if product(b.shape[:-2]) == 1 and b.rank <= a.rank:
        b = reshape(b, b.shape[-2:])
    else:
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = broadcast(a, batch + a.shape[-2:]), broadcast(b, batch + b.shape[-2:])
    return _summed(ops.Matmul(), [a, b], (*a.shape[:-1], b.shape[-1]))


def indexed_matmul(vectors: Value, matrices: Value, positions: Value) -> Value:
    return _summed(ops.IndexedMatmul(), [vectors, matrices, positions], (*positions.shape, matrices.shape[2]))


def recurrence(
    state: Value, query: Value, key: Value, value: Value, log_decay: Value, rate: Value | None
) -> tuple[Value, Value]:
    """The outputs, shaped like `value`, and the last state."""
    (batch, heads, width, depth), tokens = state.shape, query.shape[2]
    operands = [x for x in (state, query, key, value, log_decay, rate) if x is not None]
    shape = (batch, heads, width * (depth + tokens))
    both = Value(ops.Recurrence(rate is not None), operands, DType.FLOAT32, shape)
    outputs, last = narrow(both, 2, width * depth, width * tokens), narrow(both, 2, 0, width * depth)
    return reshape(outputs, value.shape), reshape(last, state.shape)


def conv(x: Value, weight: Value, window: ops.Window, groups: int, space: Sequence[Size]) -> Value:
    return _summed(ops.Conv(window, groups), [x, weight], (x.shape[0], weight.shape[0], *space))


def window_reduce(kind: Scalar, x: Value, window: ops.Window, space: Sequence[Size]) -> Value:
    return Value(ops.WindowReduce(kind, window), [x], x.dtype, (*x.shape[: -len(space)], *space))


def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    op: ops.Attention,
    start: Value | None = None,
    sinks: Value | None = None,
) -> Value:
    operands = [x for x in (query, key, value, mask, sinks, start) if x is not None]
    return _summed(op, operands, (*query.shape[:-1], value.shape[-1]))


def attention_scores(
    query: Value, key: Value, mask: Value | None, op: ops.Attention, start: Value | None = None
) -> Value:
    """What attention takes the softmax of."""
    scores = matmul(query, transpose(share_heads(key, query))) * op.scale
    if op.cap:
        scores = elementwise(Scalar.TANH, scores / op.cap) * op.cap
    if op.causal:
        keys, queries = (iota(scores.shape, scores.rank - back) for back in (1, 2))
        scores = where(keys <= (queries if start is None else queries + start), scores, -math.inf)
    if mask is None:
        return scores
    return where(mask, scores, -math.inf) if mask.dtype is DType.BOOL else scores + mask.to(scores.dtype)


def share_heads(x: Value, query: Value) -> Value:
    """Repeat each of the heads of `x` for its group of query heads."""
    if x.rank < 3 or x.shape[-3] in (1, query.shape[-3]):
        return x
    *batch, heads, length, width = x.shape
    grouped = broadcast(unsqueeze(x, x.rank - 2), (*batch, heads, query.shape[-3] // heads, length, width))
    return reshape(grouped, (*batch, query.shape[-3], length, width))


def copy(x: Value) -> Value:
    return Value(ops.Copy(), [x], x.dtype, x.shape)


def computed(x: Value) -> Value:
    """The same elements as a kernel's result, which has a layout of its own, as a view does not."""
    return Value(ops.Cast(), [x], x.dtype, x.shape) if isinstance(x.op, ops.View) else x


def number_in(x: Value) -> Number | None:
    """The number that fills `x`, if one is known to."""
    return x.op.number if isinstance(x.op, ops.Fill) else None


def _summed(op: ops.Op, operands: Sequence[Value], shape: Sequence[Size]) -> Value:
    dtype = operands[0].dtype.arithmetic
    empty = any(0 in operand.shape for operand in operands)
    return fill(0, dtype, shape) if empty else Value(op, operands, dtype, shape)
