"""An operator compiled for one signature: how it reads strided tensors, and where its results go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from pumice.errors import UnsupportedError
from pumice.ir import DType, Graph, Size, Value, build, ops
from pumice.ir.indexing import axes
from pumice.ir.weight import Weight, zeros
from pumice.lowering import Resident, lower
from pumice.lowering.dtypes import supported_dtypes
from pumice.passes import optimize
from pumice.passes.specialize import specialize
from pumice.pytorch.compat.dispatcher import TreeSpec
from pumice.pytorch.device import memory
from pumice.pytorch.device.tracing import TensorLayout, TracedCall, trace_call
from pumice.pytorch.tensors import dtype_of
from pumice.runtime.immediate import Immediate


class DeviceTensor(NamedTuple):
    """A tensor on the device. Kernels get the aligned address `skew` elements before its first."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    skew: int

    @property
    def length(self) -> int:
        return self.skew + memory.extent(self.shape, self.strides)

    @property
    def position(self) -> Size:
        return self.skew + sum(at * stride for at, stride in zip(axes(self.shape), self.strides, strict=True))


class Fresh(NamedTuple):
    """A result in memory of its own."""

    size_class: int
    nbytes: int
    layout: TensorLayout


@dataclass(frozen=True)
class Plan:
    """`run` takes the addresses of the operands, of those that are written, and of the fresh results."""

    run: Immediate
    scratch_class: int
    written: list[int]
    fresh: list[Fresh]
    structure: TreeSpec | None
    """Of the results, which are None where `gaps` says. None for a single tensor."""
    gaps: list[bool]
    seeded: bool


class ResizeNeededError(Exception):
    """The `out=` tensors must first get these shapes."""

    def __init__(self, shapes: list[tuple[int, ...]]) -> None:
        self.shapes = shapes


def make_plan(
    function: Callable[..., Any],
    operands: Sequence[DeviceTensor],
    numbers: Sequence[torch.dtype],
    written: list[int],
    writes_directly: bool,
) -> Plan:
    """`function` takes the operands, then the numbers. It gives what is `written`, and its results.

    Unless it `writes_directly`, those are complete before any operand is overwritten.
    """
    device = memory.device()
    device.require()
    layouts = [*(x[:3] for x in operands), *(((), (), dtype) for dtype in numbers)]
    traced = trace_call(function, layouts, supported_dtypes(device))
    if any(dtype_of(x.dtype) not in supported_dtypes(device) for x in operands):
        raise UnsupportedError("this device cannot compute with its type")
    changed, made = [x for x in traced.results[: len(written)] if x], traced.results[len(written) :]
    if [layout[0] for _, layout in changed] != [operands[at].shape for at in written]:
        raise ResizeNeededError([layout[0] for _, layout in changed])
    inputs = [Value(ops.Input(str(at)), [], dtype_of(x.dtype), [x.length]) for at, x in enumerate(operands)]
    inlined = [Value(x.op, [], x.dtype, x.shape) for x in traced.graph.inputs[len(operands) :]]
    views = [build.view(flat, x.shape, (x.position,)) for flat, x in zip(inputs, operands, strict=True)]
    values = _applied(traced, [*views, *inlined])
    stores = [_stored(next(values), operands[at], writes_directly) for at in written]
    fresh = [_fresh(layout) for _, layout in filter(None, made)]
    outputs = [*stores, *(_in_memory_order(next(values), x.layout) for x in fresh)]
    checks = list(values)
    graph = optimize(Graph((*inputs, *inlined), (*outputs, *checks)), half=False)
    states = {x.op.weight: Resident(device.allocate(0), (0,)) for x in stores if isinstance(x.op, ops.Assign)}
    compute = lower(
        graph, device, residents=dict(states), direct=True, merges=not (written and writes_directly)
    )
    by_memory, staged = {held: value for value, held in compute.weights.items()}, iter(compute.outputs)
    targets = [
        by_memory[states[x.op.weight].memory] if isinstance(x.op, ops.Assign) else next(staged)
        for x in outputs
    ]
    run = Immediate(compute, [*compute.inputs[: len(inputs)], *targets], compute.inputs[len(inputs) :])
    structure = traced.structure.children()[1]
    scratch = memory.size_class(run.scratch_bytes) if run.scratch_bytes else 0
    is_single = structure.is_leaf() and len(fresh) == 1
    return Plan(
        run,
        scratch,
        written,
        fresh,
        None if is_single else structure,
        [x is None for x in made],
        traced.seeded,
    )


def _applied(traced: TracedCall, inputs: Sequence[Value]) -> Any:
    results = [x[0] for x in traced.results if x]
    graph = Graph(traced.graph.inputs, (*results, *traced.graph.outputs))
    values = specialize(graph, inputs)
    # Tracing's decompositions may end in another type than the operator does.
    typed = [
        value.to(dtype_of(x[1][2])) for value, x in zip(values, filter(None, traced.results), strict=False)
    ]
    return iter([*typed, *values[len(typed) :]])


def _fresh(layout: TensorLayout) -> Fresh:
    shape, strides, dtype = layout
    if memory.dense_order(shape, strides) is None:
        strides = torch.empty(shape, device="meta").stride()
    nbytes = memory.extent(shape, strides) * dtype.itemsize
    return Fresh(memory.size_class(nbytes), nbytes, (shape, strides, dtype))


def _in_memory_order(value: Value, layout: TensorLayout) -> Value:
    order = memory.dense_order(*layout[:2])
    assert order is not None
    return build.permute(value, order)


def _stored(value: Value, target: DeviceTensor, directly: bool) -> Value:
    is_dense = target.skew == 0 and memory.dense_order(target.shape, target.strides) is not None
    if (directly and is_dense) or 0 in target.shape:
        return _in_memory_order(value, target[:3])
    weight = Weight("target", zeros(value.dtype.numpy, (target.length,)))
    state = Value(ops.State(weight), [], value.dtype, [target.length])
    positions = Value(ops.Iota(target.position), [], DType.INT32, target.shape)
    new = build.scatter(state, [positions], value if directly else build.copy(value), distinct=True)
    return Value(ops.Assign(weight), [new], new.dtype, new.shape)
