"""Writing at positions that tensors hold, and the check on such positions that reading shares."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from pumice.ir import DType, Index, Order, Scalar, Shape, TensorType
from pumice.ir.indexing import broadcast_index, flatten, unflatten
from pumice.ir.ops import Gather, Scatter
from pumice.ir.scalar import identity
from pumice.kernels.access import Loader, run_length, store_run
from pumice.kernels.math import scalar
from pumice.kernels.pointwise import own_run
from pumice.kernels.tensor_kernel import Condition, TensorKernel, all_of
from pumice.spirv import I32, U32, Buffer, Fault, Opcode, Register

_INTEGER_ATOMICS = {
    Scalar.ADD: Opcode.AtomicIAdd,
    Scalar.MIN: Opcode.AtomicSMin,
    Scalar.MAX: Opcode.AtomicSMax,
}


def scatter(
    k: TensorKernel, op: Scatter, operands: Sequence[Loader], target: Buffer, type: TensorType, order: Order
) -> None:
    """Change `target` in place. `operands` are the updates, where they apply, and the positions."""
    updates, enabled, *lookups = operands
    fastest = updates.order[-1] - len(updates.shape) if updates.shape else 0
    uniform = all(len(x.shape) < -fastest or x.shape[fastest] == 1 for x in operands[1:] if x.shape)
    in_runs = op.kind is None and updates.shape and uniform
    count = run_length(updates.shape[fastest], type.dtype.itemsize) if in_runs else 1
    adds_integers = op.kind is Scalar.ADD and type.dtype is DType.INT64

    def write(index: Index) -> None:
        valid, place = look_up(k, op, lookups, index, type.shape)
        with k.when(all_of(valid, enabled(broadcast_index(index, enabled.shape), 1)[0])):
            run, address = updates(index, count), flatten(place, type.shape, order)
            if op.kind is None:
                store_run(k, target, address, run)
            elif adds_integers and not target.atomic:
                target.add_by_words(k.integer(address), run[0])
            else:
                _accumulate(target, k.integer(address), run[0], op.kind, type.dtype)

    if op.kind is None or target.atomic or adds_integers:
        with own_run(k, updates, count) as index:
            write(index)
    else:  # no thread could change an element safely beside others, so one makes every update
        k.launch(groups=1, threads=1)
        for number in k.each(updates.type.numel, unroll=1):
            write(unflatten(number, updates.shape, updates.order))


def _accumulate(target: Buffer, position: Register, value: Register, kind: Scalar, dtype: DType) -> None:
    combine = partial(scalar.apply, kind, dtype)
    if not target.atomic:
        target.merge_alone(position, value, combine)
    elif dtype in (DType.INT32, DType.INT64) and kind in _INTEGER_ATOMICS:
        target.apply(_INTEGER_ATOMICS[kind], position, value)
    elif (kind, dtype) == (Scalar.ADD, DType.FLOAT32) and target.k.device.atomic_float_add:
        target.apply(Opcode.AtomicFAddEXT, position, value)
    else:
        nothing = -0.0 if kind is Scalar.ADD and dtype.is_float else identity(kind, dtype)  # 0.0 changes -0.0
        target.merge(position, value, combine, np.array(nothing, dtype.numpy).tobytes())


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
