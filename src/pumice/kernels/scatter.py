"""Writing at positions that tensors hold, and the check on such positions that reading shares."""

from collections.abc import Sequence

from pumice.ir import Index, Order, Shape, TensorType
from pumice.ir.indexing import broadcast_index, flatten
from pumice.ir.ops import Gather, Scatter
from pumice.kernels import scalar
from pumice.kernels.access import Loader, run_length, store_run
from pumice.kernels.pointwise import own_run
from pumice.kernels.tensor_kernel import Condition, TensorKernel, all_of
from pumice.spirv import I32, U32, Buffer, Fault


def scatter(
    k: TensorKernel, op: Scatter, operands: Sequence[Loader], target: Buffer, type: TensorType, order: Order
) -> None:
    """Change `target` in place. `operands` are the updates, where they apply, and the positions."""
    updates, enabled, *lookups = operands
    fastest = updates.order[-1] - len(updates.shape) if updates.shape else 0
    uniform = all(len(x.shape) < -fastest or x.shape[fastest] == 1 for x in operands[1:] if x.shape)
    in_runs = op.kind is None and updates.shape and uniform
    count = run_length(updates.shape[fastest], type.dtype.itemsize) if in_runs else 1
    with own_run(k, updates, count) as index:
        valid, place = look_up(k, op, lookups, index, type.shape)
        with k.when(all_of(valid, enabled(broadcast_index(index, enabled.shape), 1)[0])):
            run, address = updates(index, count), flatten(place, type.shape, order)
            if (kind := op.kind) is None:
                store_run(k, target, address, run)
            else:
                target.update(k.integer(address), lambda old: scalar.apply(kind, type.dtype, old, run[0]))


def look_up(
    k: TensorKernel, op: Gather | Scatter, lookups: Sequence[Loader], index: Index, shape: Shape
) -> tuple[Condition, Index]:
    """Whether the positions for `index` lie within `shape`, and the place. A bad one is reported."""
    pending, conditions, place = iter(lookups), [], []
    for axis, size in zip(op.sources, shape, strict=True):
        if axis is not None:
            place.append(index[axis])
            continue
        lookup = next(pending)
        (position,) = lookup(broadcast_index(index, lookup.shape), 1)
        limit = k.integer(size).bitcast(I32).to(position.type)
        if op.wraps:
            position = (position < 0).select(position + limit, position)
        conditions.append((position >= 0) & (position < limit))
        k.report(Fault.INDEX, ~conditions[-1])
        place.append(k.bind(conditions[-1].select(position.to(I32).bitcast(U32), 0), size))
    return all_of(*conditions), tuple(place)
