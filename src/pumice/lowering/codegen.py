"""Builds the kernel for a group of values, and makes an ExecuteNode of it."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Self

from pumice.ir import Order, Size, Value, ops
from pumice.ir.flops import flops
from pumice.ir.graph import ancestors
from pumice.ir.symbolic import minimum
from pumice.kernels.pointwise import pointwise
from pumice.kernels.registry import Problem, candidates
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.kernels.vectors import format_of
from pumice.lowering.fusion import Group
from pumice.lowering.inline import Inliner
from pumice.lowering.kernel_cache import BuiltKernel, cached
from pumice.runtime import ExecuteNode, GraphValue
from pumice.spirv import Buffer, Capabilities

Tuner = Callable[[ExecuteNode, Callable[[], Sequence[ExecuteNode]]], int]
_CANDIDATES = 9
"""The most that tuning times for one kernel."""


class Codegen:
    """Groups that differ only in which tensors they touch, like a model's layers, share one kernel."""

    def __init__(
        self,
        device: Capabilities,
        orders: Mapping[Value, Order],
        tuner: Tuner | None = None,
        direct: bool = False,
    ) -> None:
        self._device, self._orders, self._tuner = device, orders, tuner
        self._direct = direct
        self._chosen: dict[Hashable, BuiltKernel] = {}

    def with_order(self, value: Value, order: Order) -> Self:
        """The same generator, finding `value` laid out in `order`."""
        other = copy(self)
        other._orders = ChainMap({value: order}, self._orders)  # type: ignore[arg-type]
        return other

    def node(
        self, group: Group, stored: Mapping[Value, GraphValue], target: GraphValue, order: Order
    ) -> ExecuteNode:
        """The node that computes the group's root from `stored` values, into `target` laid out in `order`."""
        inlined = sorted(ancestors([group.root], stop=stored.__contains__), key=lambda value: value.serial)
        sources = list(dict.fromkeys(x for value in inlined for x in value.operands if x in stored))
        sources = sources if inlined else [group.root]
        arguments = (*(stored[source] for source in sources), target)
        numbers = {value: number for number, value in enumerate([*sources, *inlined])}
        key = (
            tuple((value.type, self._orders[value]) for value in numbers),
            tuple(isinstance(source.op, ops.Constant) for source in sources),
            tuple((value.op, *(numbers[x] for x in value.operands)) for value in inlined),
            tuple(argument.indirect and not self._direct for argument in arguments),
            tuple(numbers[value] for value in group.core),
            order,
        )
        first = (group.core or group.epilogue)[0]
        read = [_bytes_read(source, [x for x in inlined if source in x.operands]) for source in sources]

        def build(choice: int) -> BuiltKernel:
            make = partial(self._build, group, sources, arguments, order, choice)
            return cached((self._device, key, choice), make)

        def as_node(built: BuiltKernel) -> ExecuteNode:
            return ExecuteNode(
                built.binary,
                arguments,
                built.groups,
                label=built.binary.name,
                module=first.origin.module if first.origin else "",
                flops=sum(map(flops, group.core)),
                instructions=built.instructions,
                traffic=(*read, target.type.nbytes),
            )

        if key not in self._chosen:
            built = build(0)
            if self._tuner is not None and (count := min(built.candidates, _CANDIDATES)) > 1:
                choice = self._tuner(as_node(built), lambda: [as_node(build(n)) for n in range(1, count)])
                built = build(choice) if 0 < choice < count else built
            self._chosen[key] = built
        return as_node(self._chosen[key])

    def _build(
        self, group: Group, sources: list[Value], arguments: tuple[GraphValue, ...], order: Order, choice: int
    ) -> BuiltKernel:
        """`choice` is a place among the registry's candidates: 0 is the likeliest to be fastest."""
        k = TensorKernel(type(group.core[0].op).__name__.lower() if group.core else "pointwise", self._device)
        *buffers, target = (
            Buffer(k, number, format_of(argument.type.dtype), argument.indirect and not self._direct)
            for number, argument in enumerate(arguments)
        )
        inliner = Inliner(k, dict(zip(sources, buffers, strict=True)), self._orders)
        if not group.core:
            pointwise(k, inliner.loader(group.root), inliner.storer(group.root, (), target, order))
            return BuiltKernel(k.finish(), k.groups, k.instructions, 1)
        store = inliner.storer(group.core[-1], group.epilogue, target, order, group.core)
        problem = Problem(group.core[0].op, group.core, inliner.loader, inliner.pin, store)
        ranked = candidates(problem, self._device)
        ranked[choice].algorithm.emit(k, problem, ranked[choice].config)
        return BuiltKernel(k.finish(), k.groups, k.instructions, len(ranked))


def _bytes_read(source: Value, readers: Sequence[Value]) -> Size:
    """A slice or a lookup reads no more than it gives."""
    if readers and all(isinstance(reader.op, ops.View | ops.Gather) for reader in readers):
        return minimum(sum(reader.numel for reader in readers), source.numel) * source.dtype.itemsize
    return source.type.nbytes
