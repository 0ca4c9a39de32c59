"""A copy that converts, broadcasts and permutes. Its sizes are symbols, so few pipelines serve all shapes."""

from collections.abc import Sequence
from functools import cache

from pumice.ir import DType, Value, ops
from pumice.ir.indexing import axes, row_major
from pumice.ir.size_classes import unguarded
from pumice.ir.symbolic import Sizes, symbol
from pumice.lowering.codegen import Codegen
from pumice.lowering.fusion import Group
from pumice.runtime import ExecuteNode, GraphValue, Role
from pumice.spirv import Capabilities


def strided_copy(
    device: Capabilities,
    source: DType,
    count: int,
    strides: Sequence[int],
    target: DType,
    shape: Sequence[int],
) -> tuple[ExecuteNode, Sizes]:
    """Fills a row-major `shape` from `count` elements that are read with `strides`."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size != 1:
            merged.append((size, stride))
    *outer, (width, step) = merged or [(1, 1)]
    vector_width = (
        8 if step == 1 and all(number % 8 == 0 for number in (width, *(x for _, x in outer))) else 1
    )
    sizes = {"count": count, "width": width // vector_width, "step": step}
    for axis, (size, stride) in enumerate(outer):
        sizes |= {f"size{axis}": size, f"stride{axis}": stride // vector_width}
    return _node(device, source, target, len(outer), vector_width), sizes


def row_major_strides(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return strides


@cache
@unguarded()
def _node(device: Capabilities, source: DType, target: DType, outer: int, vector_width: int) -> ExecuteNode:
    elements = Value(ops.Input("source"), [], source, [symbol("count")])
    shape = (*(symbol(f"size{axis}") for axis in range(outer)), symbol("width", hint=1 << 24) * vector_width)
    strides = (
        *(symbol(f"stride{axis}") * vector_width for axis in range(outer)),
        1 if vector_width > 1 else symbol("step"),
    )
    position = sum(index * stride for index, stride in zip(axes(shape), strides, strict=True))
    viewed = Value(ops.View((position,)), [elements], source, shape)
    result = viewed.to(target)
    orders = {value: row_major(value.rank) for value in (elements, viewed, result)}
    read, written = GraphValue(elements.type, Role.ACTIVATION), GraphValue(result.type, Role.ACTIVATION)
    return Codegen(device, orders).node(Group((), (result,)), {elements: read}, written, orders[result])
