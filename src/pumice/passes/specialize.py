"""A graph applied to other inputs, which may settle some of its sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pumice.ir import Graph, Origin, Shape, Size, Value, build, control, ops
from pumice.ir.graph import attribute
from pumice.ir.indexing import axes
from pumice.ir.symbolic import Symbol, as_atom, substitute


def sizes_for(graph: Graph, inputs: Sequence[Value]) -> dict[str, Size]:
    """What the graph's symbols are, if its inputs are those values."""
    pairs = [
        pair for x, y in zip(graph.inputs, inputs, strict=True) for pair in zip(x.shape, y.shape, strict=True)
    ]
    return {atom.name: size for own, size in pairs if isinstance(atom := as_atom(own), Symbol)}


def specialize(graph: Graph, inputs: Sequence[Value], sizes: Mapping[str, Size] | None = None) -> list[Value]:
    """What the graph's outputs are for those inputs. Without `sizes`, the inputs settle the symbols."""
    sizes = sizes_for(graph, inputs) if sizes is None else sizes
    made = dict(zip(graph.inputs, inputs, strict=True))
    for value in graph.values:
        if value not in made:
            made[value] = _remade(value, [made[x] for x in value.operands], sizes)
            attribute(made[value], value.origin or Origin("unknown"))
    return [made[x] for x in graph.outputs]


def _settled(graph: Graph, sizes: Mapping[str, Size]) -> Graph:
    inputs = tuple(_remade(x, [], sizes) for x in graph.inputs)
    return Graph(inputs, tuple(specialize(graph, inputs, sizes)))


def _remade(value: Value, operands: list[Value], sizes: Mapping[str, Size]) -> Value:
    shape: Shape = tuple(substitute(size, sizes) for size in value.shape)
    known = {**sizes, **{f"i{axis}": position for axis, position in enumerate(axes(shape))}}
    op = value.op
    match op:
        case ops.View(index):
            return build.view(operands[0], shape, tuple(substitute(position, known) for position in index))
        case ops.Reduce(kind, over):
            return build.reduce(kind, operands[0], over).to(value.dtype)
        case ops.Scan(kind, axis):
            return build.scan(kind, operands[0], axis).to(value.dtype)
        case ops.Iota(expression):
            op = ops.Iota(substitute(expression, known))
        case ops.Pad(before):
            op = ops.Pad(tuple(substitute(size, sizes) for size in before))
        case control.Control():
            op = control.with_graphs(op, lambda graph: _settled(graph, sizes))
            op = replace(op, count=substitute(op.count, sizes)) if isinstance(op, control.ForLoop) else op
        case ops.HostCall():
            op = replace(op, sizes=tuple(substitute(size, sizes) for size in op.sizes))
    return Value(op, operands, value.dtype, shape)
