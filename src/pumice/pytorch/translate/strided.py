"""`as_strided`, which addresses the memory behind a tensor instead of its elements."""

from collections.abc import Mapping
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from pumice.errors import UnsupportedError
from pumice.ir import DType, Order, Size, Value, build, ops
from pumice.ir.indexing import axes, inverse_order
from pumice.ir.size_classes import likely_at_most
from pumice.ir.symbolic import hint, product
from pumice.pytorch.translate.clones import storage_of
from pumice.pytorch.translate.complex_numbers import Complex
from pumice.pytorch.translate.registry import aten
from pumice.pytorch.translate.sizes import Symbols

STRIDED = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


class StridesLostError(UnsupportedError):
    """The CPU cannot stand in: it would be handed a dense copy, and so read other elements."""


def translate_strided(node: Node, known: Mapping[Node, Any], symbols: Symbols) -> Any:
    tensors = {x: known[x] for x in (*node.all_input_nodes, storage_of(node.all_input_nodes[0]))}
    if any(isinstance(x, Complex) for x in tensors.values()):
        parts = (
            {at: x.parts[part] if isinstance(x, Complex) else x for at, x in tensors.items()}
            for part in (0, 1)
        )
        return Complex(*(translate_strided(node, part, symbols) for part in parts))
    source, scatters = node.all_input_nodes[0], node.target is aten.as_strided_scatter.default
    base = source if scatters else storage_of(source)
    settings: Any = map_arg(node.args[1 + scatters :], known.__getitem__)
    shape, strides, *rest = settings
    named: Any = map_arg(node.kwargs, known.__getitem__)
    offset = rest[0] if rest else named.get("storage_offset")
    offset = symbols.size(source.meta["val"].storage_offset()) if offset is None else offset
    start = offset - symbols.size(base.meta["val"].storage_offset())
    whole, order = known[base], _dense_order(base.meta["val"], symbols)
    address: Size = start + sum(at * stride for at, stride in zip(axes(tuple(shape)), strides, strict=True))
    last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if not (likely_at_most(0, start) and likely_at_most(last, whole.numel - 1)):
        raise StridesLostError("as_strided reaches outside the tensor that it is given")
    in_order = build.permute(whole, order)
    memory = build.reshape(in_order, [whole.numel])
    if not scatters:
        return build.view(memory, shape, (address,))
    addresses = Value(ops.Iota(address), [], DType.INT32, shape)
    changed = build.reshape(build.scatter(memory, [addresses], known[node.args[1]]), in_order.shape)  # type: ignore[index]
    return build.permute(changed, inverse_order(order))


def _dense_order(example: Any, symbols: Symbols) -> Order:
    shape, strides = tuple(map(symbols.size, example.shape)), list(map(symbols.size, example.stride()))
    order = tuple(sorted(range(len(shape)), key=lambda axis: -hint(strides[axis])))
    for axis, size in enumerate(shape):
        dense = product(shape[faster] for faster in order[order.index(axis) + 1 :])
        is_dense = likely_at_most(dense, strides[axis]) and likely_at_most(strides[axis], dense)
        if not (is_dense or likely_at_most(size, 1)):
            raise StridesLostError("the memory that as_strided addresses has gaps or overlaps")
    return order
