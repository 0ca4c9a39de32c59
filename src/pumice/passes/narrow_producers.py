"""Computes only the part of a result that slices read, such as the last token's row in the last layer."""

from collections.abc import Mapping
from dataclasses import replace

from pumice.ir import Graph, Value, ops
from pumice.ir.scalar import CHECKS
from pumice.ir.symbolic import hint, product
from pumice.passes.sharding.boxes import Box, hull, narrowed, shape_of, whole, with_axis
from pumice.passes.sharding.rules import rule_for
from pumice.passes.simplify import simplify

_COSTLY = ops.Matmul | ops.Attention
_NARROWABLE = _COSTLY | ops.Reduce | ops.Elementwise | ops.Cast | ops.View
_MOST_ELEMENTS = 1 << 31


def narrow_producers(graph: Graph) -> Graph:
    boxes = _needed(graph)
    if not any(isinstance(x.op, _COSTLY) for x in boxes):  # fusion already skips the rest
        return graph

    def rule(old: Value, value: Value) -> Value:
        if boxes.keys().isdisjoint((old, *old.operands)):
            return value
        own = rule_for(old)
        box = boxes.get(old, whole(own.space))
        reads = zip(value.operands, own.reads(box), strict=True)
        return own.make(box, [narrowed(new, part, _part_of(x, boxes)) for new, (x, part) in reads])

    kept = {name: x for name, x in graph.names.items() if x not in boxes}
    return simplify(replace(graph, names=kept).rewrite(rule))


def _part_of(value: Value, boxes: Mapping[Value, Box]) -> Box | None:
    return boxes[value][: value.rank] if value in boxes else None


def _needed(graph: Graph) -> dict[Value, Box]:
    """For the values of which a part is enough, that part, in the space of their rules."""
    read: dict[Value, Box] = {x: whole(x.shape) for x in graph.outputs}
    boxes: dict[Value, Box] = {}
    for value in reversed(graph.values):
        parts = [(x, whole(x.shape)) for x in value.operands]
        if _can_narrow(value):
            if any(read[value]) and (box := _worthwhile(value, read[value])) is not None:
                parts, boxes[value] = rule_for(value).reads(box), box
            elif isinstance(value.op, ops.View) and hint(value.numel) < hint(value.operands[0].numel):
                parts = rule_for(value).reads(whole(value.shape))
        for x, part in parts:
            read[x] = hull(read.get(x, part), part)
    return boxes


def _can_narrow(value: Value) -> bool:
    """Not what may raise for an element that is left out, nor what sharding must keep within 32 bits."""
    is_check = isinstance(value.op, ops.Elementwise) and value.op.function in CHECKS
    if is_check or not isinstance(value.op, _NARROWABLE):
        return False
    return all(hint(x.numel) < _MOST_ELEMENTS for x in (value, *value.operands))


def _worthwhile(value: Value, box: Box) -> Box | None:
    """A part that is over half gains little, and may lose the alignment of the whole."""
    if isinstance(value.op, ops.Matmul):  # its weight stays whole, as it may be quantised or shared
        box = with_axis(box, value.rank - 1, None)
    rule = rule_for(value)
    box = rule.widened((*box, *whole(rule.inner())))
    return box if 2 * hint(product(shape_of(box[: value.rank], value.shape))) <= hint(value.numel) else None
