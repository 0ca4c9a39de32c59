"""Each primitive's name in a file, and the kind of each of its settings. These names never change."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from pumice.archive import fields
from pumice.archive.sizes import SizeReader, SizeWriter
from pumice.ir import Graph, Scalar, TensorType, control, ops
from pumice.ir.weight_formats import FORMATS


class WeightNumbers(Protocol):
    """Gives each weight its place in a table."""

    def constant(self, weight: ops.Weight) -> int: ...

    def state(self, weight: ops.Weight) -> int: ...


class WeightTables(Protocol):
    constants: list[ops.Weight]
    states: list[ops.Weight]


class Writing(NamedTuple):
    sizes: SizeWriter
    weights: WeightNumbers
    graph: Callable[[Graph], Any] | None = None
    """Writes that of a branch or a loop."""


class Reading(NamedTuple):
    sizes: SizeReader
    weights: WeightTables
    type: TensorType
    """Of the value that is being read."""
    graph: Callable[[Any], Graph]


class _Kind(NamedTuple):
    write: Callable[[Writing, Any], Any]
    read: Callable[[Reading, Any], Any]


def _just(kind: type) -> _Kind:
    return _Kind(lambda _, x: kind(x), lambda _, x: fields.of(kind, x))


def _optional(kind: _Kind) -> _Kind:
    return _Kind(*(lambda side, x, f=f: None if x is None else f(side, x) for f in kind))


def _several(kind: _Kind) -> _Kind:
    return _Kind(
        lambda w, items: [kind.write(w, x) for x in items],
        lambda r, items: tuple(kind.read(r, x) for x in fields.of(list, items)),
    )


def _number(item: Any) -> float:
    number: float = fields.read_plain(item)
    return number if type(number) in (bool, float) else fields.of(int, number)


_SCALARS = {scalar.value: scalar for scalar in Scalar}
_WINDOW_PARTS = ("size", "stride", "dilation", "padding")
_TEXT, _FLAG, _INTEGER = _just(str), _just(bool), _just(int)
_SCALAR = _Kind(lambda _, x: x.value, lambda _, x: fields.choice(_SCALARS, x))
_FLOAT = _Kind(lambda _, x: fields.write_plain(float(x)), lambda _, x: float(_number(x)))
_ELEMENT = _Kind(lambda _, x: fields.write_plain(x), lambda r, x: r.type.dtype.convert(_number(x)))
_SIZE = _Kind(lambda w, x: w.sizes.size(x), lambda r, x: r.sizes.size(x))
_POSITION = _Kind(_SIZE.write, lambda r, x: r.sizes.size(x, r.type.shape))
_WEIGHT = _Kind(lambda w, x: w.weights.constant(x), lambda r, x: fields.numbered(r.weights.constants, x))
_STATE = _Kind(lambda w, x: w.weights.state(x), lambda r, x: fields.numbered(r.weights.states, x))
_WINDOW = _Kind(
    lambda _, x: {part: list(getattr(x, part)) for part in _WINDOW_PARTS},
    lambda _, x: ops.Window(*(fields.integers(x[part]) for part in _WINDOW_PARTS)),
)
_WEIGHT_FORMAT = _Kind(_TEXT.write, lambda _, x: fields.choice(FORMATS, x).name)
_LOOKUP = {"sources": _several(_optional(_INTEGER)), "wraps": _FLAG}
_GRAPH = _Kind(lambda w, x: w.graph and w.graph(x), lambda r, x: r.graph(x))
_CONTROL = {"graphs": _several(_GRAPH), "results": _INTEGER}
_ATTENTION_FLAGS = ("causal", "zeros_when_blind", "shifted", "has_sinks")
_CALL = {"operator": _TEXT, "arguments": _just(list), "keywords": _just(dict), "reason": _TEXT}

_PRIMITIVES: dict[str, tuple[type[ops.Op], dict[str, _Kind]]] = {
    "input": (ops.Input, {"name": _TEXT}),
    "constant": (ops.Constant, {"weight": _WEIGHT}),
    "state": (ops.State, {"weight": _STATE}),
    "assign": (ops.Assign, {"weight": _STATE}),
    "host_call": (ops.HostCall, _CALL | {"sizes": _several(_SIZE), "constants": _several(_WEIGHT)}),
    "read_size": (control.ReadSize, {"size": _SIZE}),
    "cond": (control.Cond, _CONTROL),
    "while_loop": (control.WhileLoop, _CONTROL),
    "for_loop": (control.ForLoop, _CONTROL | {"carried": _INTEGER, "count": _SIZE}),
    "unpack": (control.Unpack, {"position": _INTEGER}),
    "fill": (ops.Fill, {"number": _ELEMENT}),
    "iota": (ops.Iota, {"expression": _POSITION}),
    "elementwise": (ops.Elementwise, {"function": _SCALAR}),
    "cast": (ops.Cast, {}),
    "copy": (ops.Copy, {}),
    "view": (ops.View, {"index": _several(_POSITION)}),
    "pad": (ops.Pad, {"before": _several(_SIZE)}),
    "concat": (ops.Concat, {"axis": _INTEGER}),
    "gather": (ops.Gather, _LOOKUP),
    "scatter": (ops.Scatter, _LOOKUP | {"kind": _optional(_SCALAR), "distinct": _FLAG}),
    "scan": (ops.Scan, {"kind": _SCALAR, "axis": _INTEGER}),
    "sort": (ops.Sort, {"axis": _INTEGER, "descending": _FLAG}),
    "reduce": (ops.Reduce, {"kind": _SCALAR, "axes": _several(_INTEGER)}),
    "window_reduce": (ops.WindowReduce, {"kind": _SCALAR, "window": _WINDOW}),
    "matmul": (ops.Matmul, {}),
    "conv": (ops.Conv, {"window": _WINDOW, "groups": _INTEGER}),
    "indexed_matmul": (ops.IndexedMatmul, {}),
    "recurrence": (ops.Recurrence, {"delta_rule": _FLAG}),
    "lu_panel": (ops.LuPanel, {"pivots": _FLAG}),
    "qr_panel": (ops.QrPanel, {}),
    "triangular_solve": (ops.TriangularSolve, {"unit_diagonal": _FLAG}),
    "jacobi": (ops.Jacobi, {}),
    "attention": (ops.Attention, {"scale": _FLOAT, "cap": _FLOAT} | dict.fromkeys(_ATTENTION_FLAGS, _FLAG)),
    "dequantize": (ops.Dequantize, {"format": _WEIGHT_FORMAT, "unit": _FLOAT}),
}
_FIELDS = {"zeros_when_blind": "zero_fully_masked_rows"}
"""The settings whose field in the IR has another name than their key in a file."""
_NAMES = {kind: name for name, (kind, _) in _PRIMITIVES.items()}


def write_op(writing: Writing, op: ops.Op) -> dict[str, Any]:
    name = _NAMES[type(op)]
    return {"op": name} | {
        key: kind.write(writing, getattr(op, _FIELDS.get(key, key)))
        for key, kind in _PRIMITIVES[name][1].items()
    }


def read_op(reading: Reading, entry: Any) -> ops.Op:
    make, settings = fields.choice(_PRIMITIVES, entry["op"])
    return make(**{_FIELDS.get(key, key): kind.read(reading, entry[key]) for key, kind in settings.items()})
