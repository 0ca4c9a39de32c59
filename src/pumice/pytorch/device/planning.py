"""Makes a plan: applies a trace to strided memory, and lowers it for one size class."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from pumice.errors import DeviceError, UnsupportedError
from pumice.ir import DType, Graph, Shape, Size, Value, build, ops
from pumice.ir.indexing import affine_strides, axes
from pumice.ir.size_classes import guarded, likely_at_most
from pumice.ir.symbolic import (
    Remainder,
    Sizes,
    Symbol,
    as_atom,
    at_most,
    content,
    leaves,
    product,
    substitute,
    symbol,
)
from pumice.ir.weight import LazyWeight, Weight
from pumice.lowering import Lowering, Resident
from pumice.lowering.dtypes import supported_dtypes
from pumice.passes import optimize
from pumice.passes.specialize import specialize
from pumice.pytorch.device import memory
from pumice.pytorch.device.layouts import Extent, Layout, vector_width
from pumice.pytorch.device.numbers import carrier_of
from pumice.pytorch.device.plans import Plan, RefusedCallError, Result, hold
from pumice.pytorch.device.signatures import ELEMENTS, Description, Form, Generality, Number, Signature
from pumice.pytorch.device.tracing import LARGEST_SIZE, Trace, leaves_of, trace_call
from pumice.pytorch.tensors import dtype_of
from pumice.runtime.immediate import DirectGraph

_MOST_TRACES = 8
"""For one form. An operator that needs more is tied to its sizes, and is traced faster with fixed ones."""
_traces: defaultdict[tuple[Any, Form], list[Trace]] = defaultdict(list)


def make_plan(operator: Any, description: Description) -> Plan:
    """Raises UnsupportedError if there is no plan as general as the description."""
    memory.device().require()
    signature, variables, _ = description
    try:
        trace = _trace_for(operator, signature.form, variables)
        with guarded() as choices:
            plan = _lowered(trace, signature, variables)
    except (UnsupportedError, DeviceError):
        raise
    except Exception as error:
        if signature.form.generality is Generality.EXACT:
            raise
        raise UnsupportedError(f"it cannot be compiled for any sizes: {error!r}") from error
    return replace(plan, guards=[x for x in dict.fromkeys([*plan.guards, *choices]) if not at_most(0, x)])


def _trace_for(operator: Any, form: Form, variables: Sizes) -> Trace:
    dtypes = supported_dtypes(memory.device())
    if form.generality is Generality.EXACT:
        return trace_call(operator, form, variables, dtypes)
    if is_elementwise := form.generality is Generality.ELEMENTWISE:
        variables = {ELEMENTS: 16}
    traces = _traces[operator, form]
    if (trace := next((x for x in traces if hold(x.guards, variables)), None)) is not None:
        return trace
    if len(traces) >= _MOST_TRACES:
        raise UnsupportedError("its graph depends on its sizes")
    trace = trace_call(operator, form, variables, dtypes)
    if is_elementwise and (
        trace.guards or any(x.shape != (trace.variables[ELEMENTS],) for x in trace.results)
    ):
        raise UnsupportedError("it is not elementwise")
    if not hold(trace.guards, variables):
        raise RefusedCallError("it fails its own guards")
    traces.append(trace)
    return trace


def _lowered(trace: Trace, signature: Signature, variables: Sizes) -> Plan:
    form, layouts = signature.form, signature.layouts
    is_elementwise = form.generality is Generality.ELEMENTWISE
    units, unvectorized = _units(trace, signature, variables)
    sizes = {
        name: _symbol(name, value, units.get(name, 1), is_elementwise) for name, value in variables.items()
    }

    def size_of(extent: Extent) -> Size:
        if isinstance(extent, int):
            return extent
        return (
            _substituted([trace.variables[extent]], sizes)[0] if extent in trace.variables else sizes[extent]
        )

    operands = [_Operand(at, layout, size_of) for at, layout in enumerate(layouts)]
    if is_elementwise:
        sizes[ELEMENTS] = product(next(x.shape for x in operands if x.shape))
    results = [x._replace(shape=_substituted(x.shape, sizes)) for x in trace.results]
    guards = list(_substituted([*trace.guards, *unvectorized], sizes))
    changed, made = results[: len(form.written)], results[len(form.written) :]
    targets = [operands[at] for at in form.written]
    if not (is_elementwise or all(_is_same(x.shape, y.shape) for x, y in zip(changed, targets, strict=True))):
        return Plan(units, guards, None, changed, False, False)
    views = [
        build.reshape(x.view, _substituted(traced.shape, sizes))
        for x, traced in zip(operands, trace.graph.inputs, strict=False)
    ]
    numbers, words = _numbers(form, trace.seeded)
    values = specialize(
        _without_copies(trace.graph) if is_elementwise else trace.graph, [*views, *numbers], sizes
    )
    # Tracing's decompositions may end in another type than the operator does.
    typed: Iterator[Value] = (value.to(dtype_of(x.dtype)) for value, x in zip(values, results, strict=False))
    typed = map(_computed, typed) if is_elementwise else typed
    outputs = [x.stored(next(typed), signature.writes_directly) for x in targets]
    outputs += [build.permute(next(typed), x.order) for x in made]
    merges = not (targets and signature.writes_directly)
    graph = _direct([x.memory for x in operands], outputs, values[len(results) :], words, merges)
    return Plan(units, guards, graph, made, trace.structure, trace.seeded)


def _with_packed_convolutions(graph: Graph) -> Graph:
    """Implicit GEMM reads each element many times, in vectors along the channels. So it is repacked."""

    def packed(x: Value) -> Value:
        is_strided = isinstance(x.op, ops.View) and isinstance(x.operands[0].op, ops.Input)
        linear = affine_strides(x.op.index[0], x.shape) if isinstance(x.op, ops.View) and is_strided else None
        return _computed(x) if linear and linear[1][1] != 1 and content(x.shape[1]) % 4 == 0 else x

    def rule(_: Value, value: Value) -> Value:
        is_gemm = isinstance(value.op, ops.Conv) and value.op.groups == 1
        return (
            Value(value.op, list(map(packed, value.operands)), value.dtype, value.shape) if is_gemm else value
        )

    return graph.rewrite(rule)


def _without_copies(graph: Graph) -> Graph:
    return graph.rewrite(lambda _, value: value.operands[0] if isinstance(value.op, ops.Copy) else value)


def _computed(value: Value) -> Value:
    """The same elements as a kernel's result, which has a layout of its own, as a view does not."""
    return Value(ops.Cast(), [value], value.dtype, value.shape) if isinstance(value.op, ops.View) else value


def _units(trace: Trace, signature: Signature, variables: Sizes) -> tuple[dict[str, int], list[Size]]:
    """What each variable is a multiple of, where that helps; and guards for those too odd for vectors."""
    units, guards = {}, []
    for atom in (as_atom(-guard) for guard in trace.guards):
        if (
            isinstance(atom, Remainder)
            and isinstance(name := as_atom(atom.left), Symbol)
            and isinstance(atom.right, int)
        ):
            units[name.name] = atom.right
    width = max((vector_width(x.dtype) for x in signature.layouts or trace.results), default=1)
    for along in _along_vectors(trace, signature):
        if variables[along] % width:
            guards.append(symbol(along) % width - 1)
        else:
            units[along] = math.lcm(units.get(along, 1), width)
    return units, guards


def _along_vectors(trace: Trace, signature: Signature) -> set[str]:
    """The variables in the fastest axis of each operand and result, and in a convolution's channels."""

    def fastest(tensor: Layout | Result) -> list[Any]:
        moving = [tensor.shape[axis] for axis in tensor.order if tensor.shape[axis] != 1]
        return moving[-1:] if vector_width(tensor.dtype) > 1 else []

    if signature.form.generality is Generality.ELEMENTWISE:
        return {str(layout.shape[-1]) for layout in signature.layouts if layout.shape}
    sizes = [trace.variables.get(size, 0) for x in signature.layouts for size in fastest(x)]
    if not any(isinstance(value.op, ops.Reduce) for value in trace.graph.values):  # which writes little
        sizes += [size for x in trace.results for size in fastest(x)]
    sizes += [
        x.shape[1]
        for conv in trace.graph.values
        if isinstance(conv.op, ops.Conv)
        for x in (conv, *conv.operands)
    ]
    return {leaf.name for size in sizes for leaf in leaves(size)}


def _symbol(name: str, value: int, unit: int, is_elementwise: bool) -> Size:
    least = (
        0
        if name.startswith("skew")
        else 2
        if name.startswith("size") and unit == 1 and not is_elementwise
        else 1
    )
    return symbol(name, least, LARGEST_SIZE, value // unit) * unit


def _substituted(shape: Sequence[Size], sizes: Mapping[str, Size]) -> Shape:
    return tuple(substitute(size, sizes) for size in shape)


def _is_same(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(
        likely_at_most(a, b) and likely_at_most(b, a) for a, b in zip(first, second, strict=True)
    )


class _Operand:
    """A tensor as a view of the memory that begins at its aligned address."""

    def __init__(self, place: int, layout: Layout, size_of: Callable[[Extent], Size]) -> None:
        (shape, strides), skew, dtype = layout.resolved(size_of), size_of(layout.skew), dtype_of(layout.dtype)
        if dtype not in supported_dtypes(memory.device()):
            raise UnsupportedError("this device cannot compute with its type")
        self._layout, self.shape = layout, tuple(shape)
        self._position = skew + sum(at * stride for at, stride in zip(axes(self.shape), strides, strict=True))
        self.memory = Value(ops.Input(str(place)), [], dtype, [skew + memory.extent(shape, strides)])
        self.view = build.view(self.memory, shape, (self._position,))

    def stored(self, value: Value, directly: bool) -> Value:
        """The output that writes `value` into this tensor."""
        value = build.reshape(value, self.shape)
        if (directly and self._layout.is_dense) or 0 in self.shape:
            return build.permute(value, self._layout.order)
        # Each call brings this state's memory, so the weight only names it, and may have a symbolic length.
        weight = Weight(
            "target", LazyWeight(value.dtype.numpy, cast(Any, self.memory.shape), lambda: iter(()))
        )
        state = Value(ops.State(weight), [], value.dtype, self.memory.shape)
        positions = Value(ops.Iota(self._position), [], DType.INT32, self.shape)
        new = build.scatter(state, [positions], value if directly else build.copy(value), distinct=True)
        return Value(ops.Assign(weight), [new], new.dtype, new.shape)


def _numbers(form: Form, seeded: bool) -> tuple[list[Value], int]:
    """The numbers and the seed, and how many words they take."""
    values, words = [], 0
    for number in leaves_of(form, Number):
        carrier = dtype_of(carrier_of(number.dtype))
        values.append(Value(ops.Argument(words), [], carrier, ()).to(dtype_of(number.dtype)))
        words += carrier.itemsize // 4
    if seeded:
        halves = [Value(ops.Argument(words + at), [], DType.INT32, ()) for at in (0, 1)]
        values.append(build.concat([build.reshape(x, [1]) for x in halves], 0))
    return values, words + 2 * seeded


def _direct(
    inputs: Sequence[Value], outputs: Sequence[Value], checks: Sequence[Value], words: int, merges: bool
) -> DirectGraph:
    """Merging reorders the work, so it is off where an output has the memory of an input."""
    device = memory.device()
    graph = _with_packed_convolutions(optimize(Graph(tuple(inputs), (*outputs, *checks)), half=False))
    lowering = Lowering(graph, device, lambda *_: None, {}, tune=False, direct=True, merges=merges)
    compute, staged = lowering.compute, iter(lowering.compute.outputs)
    states = {x.op.weight: lowering.held[x.op.weight].target for x in outputs if isinstance(x.op, ops.Assign)}
    targets = [states[x.op.weight] if isinstance(x.op, ops.Assign) else next(staged) for x in outputs]
    direct = DirectGraph.of(compute, [*compute.inputs, *targets], words)
    if len(lowering.held) > len(states):
        compute.execute_nodes = direct.nodes
        lowering.load({weight: Resident(device.allocate(0), (0,)) for weight in states}, lambda *_: None)
        direct.constants.update({x: held for x, held in compute.weights.items() if x not in targets})
    return direct
