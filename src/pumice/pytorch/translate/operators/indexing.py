"""Reading at positions that tensors hold."""

from collections.abc import Sequence

from pumice.errors import UnsupportedError
from pumice.ir import DType, Scalar, Shape, TensorType, Value, build, ops
from pumice.ir.value import broadcast_shapes
from pumice.pytorch.translate.registry import aten, axis_of, translates

_DEEPEST_SINKING = 2


@translates(aten.embedding.default)
def embedding(table: Value, ids: Value, *_for_gradients: object, out: TensorType) -> Value:
    return build.gather(table, [build.unsqueeze(ids, ids.rank), ids.rank], out.shape)


@translates(aten.gather.default)
def gather(x: Value, dim: int, positions: Value, *, sparse_grad: bool = False) -> Value:
    x, lookup = at_least_1d(x), at_least_1d(positions)
    sources: list[int | Value] = [lookup if axis == axis_of(x, dim) else axis for axis in range(x.rank)]
    depth = _DEEPEST_SINKING if lookup.shape[axis_of(x, dim)] == 1 else 0
    return build.reshape(_sunk_gather(x, sources, lookup.shape, depth), positions.shape)


def _sunk_gather(x: Value, sources: Sequence[int | Value], shape: Shape, depth: int) -> Value:
    """Picks before subtracting, so that cross entropy computes one log-probability a row, and stores none."""
    if not (depth and x.op == ops.Elementwise(Scalar.SUB)):
        return build.gather(x, sources, shape)
    picked = [_sunk_gather(build.broadcast(y, x.shape), sources, shape, depth - 1) for y in x.operands]
    return Value(x.op, picked, x.dtype, shape)


@translates(aten.index_select.default)
def index_select(x: Value, dim: int, positions: Value, *, out: TensorType) -> Value:
    x, chosen = at_least_1d(x), axis_of(x, dim)
    lookup = build.reshape(positions, (positions.numel, *[1] * (x.rank - chosen - 1)))
    sources: list[int | Value] = [lookup if axis == chosen else axis for axis in range(x.rank)]
    shape = (*x.shape[:chosen], positions.numel, *x.shape[chosen + 1 :])
    return build.reshape(build.gather(x, sources, shape), out.shape)


@translates(aten.take.default)
def take(x: Value, positions: Value) -> Value:
    return build.gather(build.reshape(x, [x.numel]), [positions], positions.shape, wraps=True)


@translates(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Value, indices: Sequence[Value | None]) -> Value:
    return build.gather(x, *advanced_sources(x, indices), wraps=True)


def advanced_sources(x: Value, indices: Sequence[Value | None]) -> tuple[list[int | Value], Shape]:
    """For `x[indices]`: where the position along each axis of `x` comes from, and the result's shape."""
    lookups = {axis: lookup for axis, lookup in enumerate(indices) if lookup is not None}
    if any(lookup.dtype in (DType.BOOL, DType.UINT8) for lookup in lookups.values()):
        raise UnsupportedError("a mask selects a number of elements that depends on the data")
    block = broadcast_shapes(*(lookup.shape for lookup in lookups.values()))
    kept = [axis for axis in range(x.rank) if axis not in lookups]
    # The looked-up axes stay in place if they are neighbours, and go to the front if not.
    first = min(lookups) if max(lookups) - min(lookups) < len(lookups) else 0
    shape = (*(x.shape[axis] for axis in kept[:first]), *block, *(x.shape[axis] for axis in kept[first:]))
    sources: dict[int, int | Value] = {axis: at + len(block) * (at >= first) for at, axis in enumerate(kept)}
    for axis, lookup in lookups.items():
        sources[axis] = build.reshape(lookup, (*lookup.shape, *[1] * len(kept[first:])))
    return [sources[axis] for axis in range(x.rank)], shape


def at_least_1d(x: Value) -> Value:
    return x if x.rank else build.reshape(x, [1])
