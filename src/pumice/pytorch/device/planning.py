"""Makes a plan: applies a trace to strided memory, and lowers it for one size class."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pumice.errors import DeviceError, UnsupportedError
from pumice.ir import Graph, Shape, Size, Value, build, ops
from pumice.ir.size_classes import guarded, likely_at_most
from pumice.ir.symbolic import (
    Sizes,
    at_most,
    product,
    substitute,
)
from pumice.lowering.dtypes import supported_dtypes
from pumice.passes.specialize import specialize
from pumice.pytorch.device import memory
from pumice.pytorch.device.layouts import Extent
from pumice.pytorch.device.plan_graph import StridedOperand, lower_directly, passed_numbers
from pumice.pytorch.device.plan_sizes import symbols_for
from pumice.pytorch.device.plans import Plan, RefusedCallError, hold
from pumice.pytorch.device.signatures import ELEMENTS, Description, Form, Generality, Signature
from pumice.pytorch.device.tracing import Trace, trace_call
from pumice.pytorch.tensors import part_of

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
    if len(traces) >= _MOST_TRACES and not form.deterministic:  # or earlier calls would decide the plan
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
    sizes, units, unvectorized = symbols_for(trace, signature, variables)

    def size_of(extent: Extent) -> Size:
        if isinstance(extent, int):
            return extent
        return (
            _substituted([trace.variables[extent]], sizes)[0] if extent in trace.variables else sizes[extent]
        )

    operands = [StridedOperand(at, layout, size_of) for at, layout in enumerate(layouts)]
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
    numbers, words = passed_numbers(form, trace.seeded)
    values = specialize(
        _without_copies(trace.graph) if is_elementwise else trace.graph, [*views, *numbers], sizes
    )
    # Tracing's decompositions may end in another type than the operator does.
    typed: Iterator[Value] = (value.to(part_of(x.dtype)) for value, x in zip(values, results, strict=False))
    typed = map(build.computed, typed) if is_elementwise else typed
    outputs = [x.stored(next(typed), signature.writes_directly) for x in targets]
    outputs += [build.permute_leading(next(typed), x.order) for x in made]
    merges = not (targets and signature.writes_directly)
    graph = lower_directly([x.memory for x in operands], outputs, values[len(results) :], words, merges)
    return Plan(units, guards, graph, made, trace.structure, trace.seeded)


def _without_copies(graph: Graph) -> Graph:
    return graph.rewrite(lambda _, value: value.operands[0] if isinstance(value.op, ops.Copy) else value)


def _substituted(shape: Sequence[Size], sizes: Mapping[str, Size]) -> Shape:
    return tuple(substitute(size, sizes) for size in shape)


def _is_same(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(
        likely_at_most(a, b) and likely_at_most(b, a) for a, b in zip(first, second, strict=True)
    )
