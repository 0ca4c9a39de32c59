"""Local rewrites that change no result, and the merging of equal values."""

from collections.abc import Hashable

from pumice.ir import DType, Graph, Scalar, Value, build, fill, ops
from pumice.ir.build import number_in
from pumice.ir.indexing import affine_strides, axes, compose, flatten
from pumice.ir.symbolic import at_most, bounds


def simplify(graph: Graph) -> Graph:
    seen: dict[Hashable, Value] = {}

    def rule(_: Value, value: Value) -> Value:
        value = _simplified(value)
        if isinstance(value.op, ops.Input | ops.Copy | ops.HostStep):
            return value
        return seen.setdefault((value.op, value.operands, value.type), value)

    return graph.rewrite(rule)


def _simplified(value: Value) -> Value:
    operands = value.operands
    if 0 in value.shape and not isinstance(value.op, ops.HostStep):
        return fill(0, value.dtype, value.shape)
    match value.op:
        case ops.View() if (number := number_in(operands[0])) is not None:
            return fill(number, value.dtype, value.shape)
        case ops.View():
            return _within_one_part(_merged_view(value))
        case ops.Cast() if _undoes_widening(value):
            return operands[0].operands[0]
        case ops.Elementwise(function):
            kept = _kept_operand(function, operands)
            return value if kept is None or kept.dtype != value.dtype else build.broadcast(kept, value.shape)
        case ops.Attention() if (mask := value.op.split(operands)[3]) is not None and _hides_nothing(mask):
            return Value(value.op, operands[:3] + operands[4:], value.dtype, value.shape)
        case ops.Matmul() if operands[0].shape[-1] == 1:
            # No sum, so no tiles; and rotary embeddings, which are written so, keep their precision.
            wide = value.dtype.arithmetic
            return (operands[0].to(wide) * operands[1].to(wide)).to(value.dtype)
        case ops.Gather(sources, _) if sources.count(None) == 1 and number_in(operands[1]) == 0:
            index = tuple(0 if axis is None else axes(value.shape)[axis] for axis in sources)
            is_plain = bounds(operands[0].numel)[0] > 0 and operands[0].dtype == value.dtype
            return build.view(operands[0], value.shape, index) if is_plain else value
    return value


def _merged_view(view: Value) -> Value:
    """Two views become one if that is linear. Otherwise each alone can still be inverted, and is kept."""
    inner = view.operands[0]
    if not (isinstance(view.op, ops.View) and isinstance(inner.op, ops.View)):
        return view
    source, index = inner.operands[0], compose(inner.op.index, view.op.index)
    is_linear = affine_strides(flatten(index, source.shape), view.shape) is not None
    return build.view(source, view.shape, index) if is_linear else view


def _within_one_part(view: Value) -> Value:
    """A view that stays within one part of a concatenation reads that part, so the whole may not be made."""
    if not (isinstance(view.op, ops.View) and isinstance(whole := view.operands[0].op, ops.Concat)):
        return view
    index = list(view.op.index)
    for part in view.operands[0].operands:
        position, length = index[whole.axis], part.shape[whole.axis]
        if part.dtype == view.dtype and at_most(0, position) and at_most(position, length - 1):
            inner = build.view(part, view.shape, tuple(index))
            return inner if inner is part else _simplified(inner)
        index[whole.axis] = position - length
    return view


def _undoes_widening(cast: Value) -> bool:
    wide = cast.operands[0]
    return (
        isinstance(wide.op, ops.Cast)
        and wide.operands[0].dtype == cast.dtype
        and (wide.dtype == cast.dtype.arithmetic or (cast.dtype, wide.dtype) == (DType.INT32, DType.INT64))
    )


def _kept_operand(function: Scalar, operands: tuple[Value, ...]) -> Value | None:
    """The operand that the result equals, where another is a neutral number."""
    numbers = [number_in(operand) for operand in operands]
    if function is Scalar.WHERE:
        return None if numbers[0] is None else operands[1 if numbers[0] else 2]
    dtype = operands[0].dtype
    neutral = {
        Scalar.MUL: 1,
        Scalar.ADD: None if dtype.is_float else 0,  # adding zero changes a negative zero
        Scalar.AND: True if dtype is DType.BOOL else None,
        Scalar.OR: 0,
    }.get(function)
    if neutral is not None and neutral in numbers:
        return operands[1 - numbers.index(neutral)]
    return None


def _hides_nothing(mask: Value) -> bool:
    return number_in(mask) == (mask.dtype is DType.BOOL)
