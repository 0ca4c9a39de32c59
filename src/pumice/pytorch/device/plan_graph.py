"""A plan's graph: strided operands and numbers going in, and kernels with direct addresses coming out."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from pumice.errors import UnsupportedError
from pumice.ir import DType, Graph, Size, Value, build, ops
from pumice.ir.indexing import affine_strides, axes
from pumice.ir.symbolic import content
from pumice.ir.weight import LazyWeight, Weight
from pumice.kernels.conv.implicit_gemm import reads_along_pixels
from pumice.lowering import Lowering, Resident
from pumice.lowering.dtypes import supported_dtypes
from pumice.passes import optimize
from pumice.pytorch.device import memory
from pumice.pytorch.device.layouts import Extent, Layout
from pumice.pytorch.device.numbers import carrier_of
from pumice.pytorch.device.signatures import Form, Number
from pumice.pytorch.device.tracing import leaves_of
from pumice.pytorch.tensors import dtype_of, extent, part_of
from pumice.runtime.immediate import DirectGraph


class StridedOperand:
    """A tensor as a view of the memory that begins at its aligned address."""

    def __init__(self, place: int, layout: Layout, size_of: Callable[[Extent], Size]) -> None:
        (shape, strides), skew, dtype = layout.resolved(size_of), size_of(layout.skew), part_of(layout.dtype)
        if dtype not in supported_dtypes(memory.device()):
            raise UnsupportedError("this device cannot compute with its type")
        self._layout, self.shape, length = layout, tuple(shape), skew + extent(shape, strides)
        if layout.dtype.is_complex:
            shape, strides, skew, length = [*shape, 2], [*(2 * x for x in strides), 1], 2 * skew, 2 * length
        self._position = skew + sum(
            at * stride for at, stride in zip(axes(tuple(shape)), strides, strict=True)
        )
        self.memory = Value(ops.Input(str(place)), [], dtype, [length])
        self.view = build.view(self.memory, shape, (self._position,))

    def stored(self, value: Value, directly: bool) -> Value:
        """The output that writes `value` into this tensor."""
        value = build.reshape(value, self.view.shape)
        if (directly and self._layout.is_dense) or 0 in self.shape:
            return build.permute_leading(value, self._layout.order)
        # Each call brings this state's memory, so the weight only names it, and may have a symbolic length.
        weight = Weight(
            "target", LazyWeight(value.dtype.numpy, cast(Any, self.memory.shape), lambda: iter(()))
        )
        state = Value(ops.State(weight), [], value.dtype, self.memory.shape)
        positions = Value(ops.Iota(self._position), [], DType.INT32, value.shape)
        new = build.scatter(state, [positions], value if directly else build.copy(value), distinct=True)
        return Value(ops.Assign(weight), [new], new.dtype, new.shape)


def passed_numbers(form: Form, seeded: bool) -> tuple[list[Value], int]:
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


def lower_directly(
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


def _with_packed_convolutions(graph: Graph) -> Graph:
    """Implicit GEMM reads each element many times, in vectors along one of the first two axes."""

    def packed(x: Value) -> Value:
        if not (isinstance(x.op, ops.View) and isinstance(x.operands[0].op, ops.Input)):
            return x
        if not (linear := affine_strides(x.op.index[0], x.shape)):
            return x
        suits = [
            content(size) % 4 == 0 and step == 1 for size, step in zip(x.shape[:2], linear[1], strict=False)
        ]
        return build.computed(x) if not any(suits) and content(x.shape[1]) % 4 == 0 else x

    def rule(_: Value, value: Value) -> Value:
        if not (isinstance(value.op, ops.Conv) and value.op.groups == 1):
            return value
        x, weight = value.operands
        x = x if reads_along_pixels(value) else packed(x)
        return Value(value.op, [x, packed(weight)], value.dtype, value.shape)

    return graph.rewrite(rule)
