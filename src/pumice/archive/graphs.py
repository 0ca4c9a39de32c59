"""A graph and its signature as JSON. Reading one verifies it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from pumice.archive import fields
from pumice.archive.primitives import Reading, WeightTables, Writing, read_op, write_op
from pumice.archive.signatures import read_signature, write_signature
from pumice.archive.sizes import SizeReader, SizeWriter
from pumice.archive.weights import DTYPES, WeightReader, WeightWriter
from pumice.errors import FormatError
from pumice.ir import DType, Graph, Origin, TensorType, Value, build, control, ops
from pumice.ir.constraints import constraint, stays_inside
from pumice.ir.signature import Signature
from pumice.ir.symbolic import as_atom
from pumice.ir.verify import InvalidGraphError, ShapeConstraints, typical_sizes


@dataclass(frozen=True)
class Entry:
    """One of a file's programs."""

    graph: Graph
    signature: Signature

    @cached_property
    def constraints(self) -> ShapeConstraints:
        return ShapeConstraints(self.graph)


def write_entry(entry: Entry, weights: WeightWriter) -> dict[str, Any]:
    writing = Writing(SizeWriter(), weights)
    origins: dict[tuple[str, str], int] = {}

    def number_of(origin: Origin | None) -> int:
        origin = origin or Origin("unknown")  # less its line, which would give away the author's source
        return origins.setdefault((origin.operator, origin.module), len(origins))

    return write_graph(_provable(entry.graph), writing, number_of) | {
        "origins": list(map(list, origins)),
        "signature": write_signature(entry.signature, writing.sizes),
        "symbols": writing.sizes.symbols,
    }


def write_graph(graph: Graph, writing: Writing, number_of: Callable[[Origin | None], int]) -> dict[str, Any]:
    writing = writing._replace(graph=lambda inner: write_graph(inner, writing, number_of))
    numbers = {value: number for number, value in enumerate(graph.values)}
    values = [
        write_op(writing, value.op)
        | {
            "operands": [numbers[x] for x in value.operands],
            "dtype": value.dtype.value,
            "shape": writing.sizes.sizes(value.shape),
            "origin": number_of(value.origin),
        }
        for value in graph.values
    ]
    return {
        "values": values,
        "inputs": [numbers[x] for x in graph.inputs],
        "outputs": [numbers[x] for x in graph.outputs],
    }


def read_graph(
    document: Any, sizes: SizeReader, weights: WeightTables, origins: Sequence[Origin | None]
) -> Graph:
    """It is not yet verified."""
    values: list[Value] = []
    read_inner = partial(read_graph, sizes=sizes, weights=weights, origins=origins)
    for number, item in enumerate(fields.of(list, document["values"])):
        with fields.reading(f"value {number} of its graph"):
            type = TensorType(fields.choice(DTYPES, item["dtype"]), sizes.shape(item["shape"]))
            operands = [fields.numbered(values, x) for x in fields.of(list, item["operands"])]
            values.append(
                Value(
                    read_op(Reading(sizes, weights, type, read_inner), item), operands, type.dtype, type.shape
                )
            )
            values[-1].origin = fields.numbered(origins, item["origin"])
    inputs, outputs = ([fields.numbered(values, x) for x in document[side]] for side in ("inputs", "outputs"))
    return Graph(tuple(inputs), tuple(outputs))


def read_entry(document: Any, weights: WeightReader) -> Entry:
    with fields.reading("its graph"):
        sizes = SizeReader(document["symbols"])
        origins = [
            Origin(fields.of(str, x), fields.of(str, y)) for x, y in fields.of(list, document["origins"])
        ]
        graph = read_graph(document, sizes, weights, origins)
    with fields.reading("its signature"):
        entry = Entry(graph, read_signature(document["signature"], sizes, graph))
        read = {x for x in sizes.symbols.values() if x.name.startswith(control.READ_PREFIX)}
        bound = {as_atom(x.op.size) for x in control.every_value(graph) if isinstance(x.op, control.ReadSize)}
        if unbound := set(sizes.symbols.values()) - (entry.signature.symbols ^ (read & bound)):
            raise ValueError(f"no argument gives the size {unbound.pop()}")
    try:
        entry.constraints.check(entry.signature.typical_sizes)
    except InvalidGraphError as error:
        raise FormatError(f"its graph is not valid: {str(error)[:600]}") from error
    return entry


def _provable(graph: Graph) -> Graph:
    """A reader refuses a view that it cannot show to stay inside its operand, so those become lookups."""

    def is_doubtful(value: Value) -> bool:
        if not isinstance(value.op, ops.View):
            return False
        needed = constraint(stays_inside, value.op.index, value.shape, value.operands[0].shape)
        return not needed.holds(typical_sizes(needed))

    def rule(_: Value, value: Value) -> Value:
        if isinstance(value.op, control.Control):
            return Value(control.with_graphs(value.op, _provable), value.operands, value.dtype, value.shape)
        if not (isinstance(value.op, ops.View) and is_doubtful(value)):
            return value
        positions = [Value(ops.Iota(position), [], DType.INT32, value.shape) for position in value.op.index]
        return build.gather(value.operands[0], positions, value.shape)

    return graph.rewrite(rule) if any(map(is_doubtful, control.every_value(graph))) else graph
