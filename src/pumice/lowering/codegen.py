"""Builds the kernel for a group of values, and makes an ExecuteNode of it."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple, Self

from pumice.garbage import collector_paused
from pumice.ir import Order, Size, Value, ops
from pumice.ir.flops import flops
from pumice.ir.symbolic import minimum
from pumice.kernels.operands import Result
from pumice.kernels.pointwise import pointwise
from pumice.kernels.registry import Problem, candidates
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.kernels.vectors import format_of
from pumice.lowering.fusion import Group
from pumice.lowering.inline import Inliner
from pumice.lowering.kernel_cache import BuiltKernel, cached
from pumice.lowering.layout import transposed_operand
from pumice.lowering.merging import FusedKernel, computed_for, loaded_by
from pumice.runtime import ExecuteNode, GraphValue
from pumice.spirv import Buffer, Capabilities

Tuner = Callable[[ExecuteNode, Callable[[], Sequence[ExecuteNode]]], int]
Screen = Callable[[BuiltKernel, Callable[[int], BuiltKernel]], BuiltKernel]
"""Given the default and what builds any candidate, it returns the one to use."""
_CANDIDATES = 9
"""The most that tuning times for one kernel."""


class Target(NamedTuple):
    """Where a result goes."""

    tensor: GraphValue
    order: Order
    replaces: Value | None = None
    """A source whose memory it may be given."""


class Codegen:
    """Groups that differ only in which tensors they touch, like a model's layers, share one kernel."""

    def __init__(
        self,
        device: Capabilities,
        orders: Mapping[Value, Order],
        tuner: Tuner | None = None,
        direct: bool = False,
        screen: Screen | None = None,
    ) -> None:
        self._device, self._orders, self._tuner = device, orders, tuner
        self._direct, self._screen = direct, screen
        self.chosen: dict[Hashable, BuiltKernel] = {}

    def with_order(self, value: Value, order: Order) -> Self:
        """The same generator, finding `value` laid out in `order`."""
        other = copy(self)
        other._orders = ChainMap({value: order}, self._orders)  # type: ignore[arg-type]
        return other

    def node(
        self, group: Group, stored: Mapping[Value, GraphValue], target: GraphValue, order: Order
    ) -> ExecuteNode:
        """The node that computes the group's root from `stored` values, into `target` laid out in `order`."""
        return self.fused_node(FusedKernel.of(group), stored, [Target(target, order)])

    def fused_node(
        self, kernel: FusedKernel, stored: Mapping[Value, GraphValue], targets: Sequence[Target]
    ) -> ExecuteNode:
        """There is a target for each of the kernel's results."""
        computed = computed_for(kernel.results, stored, kernel.inlined_roots)
        inlined, sources = sorted(computed, key=lambda x: x.serial), loaded_by(computed)
        sources = sources if computed else kernel.results
        arguments = (*(stored[source] for source in sources), *(target.tensor for target in targets))
        numbers = {value: number for number, value in enumerate([*sources, *inlined])}
        key = (
            tuple((value.type, self._orders[value], value in kernel.inlined_roots) for value in numbers),
            tuple(isinstance(source.op, ops.Constant) for source in sources),
            tuple((value.op, *(numbers[x] for x in value.operands)) for value in inlined),
            tuple(argument.indirect and not self._direct for argument in arguments),
            tuple(tuple(numbers[value] for value in values) for values in (kernel.core, kernel.prologue)),
            tuple(tuple((numbers[x.head], numbers[x.root]) for x in section) for section in kernel.sections),
            tuple(
                (target.order, None if target.replaces is None else numbers[target.replaces])
                for target in targets
            ),
        )
        first = (kernel.core or kernel.results)[0]
        read = [_bytes_read(source, [x for x in inlined if source in x.operands]) for source in sources]

        def build(choice: int) -> BuiltKernel:
            make = partial(self._build, kernel, inlined, {x: stored[x] for x in sources}, targets, choice)
            return cached((self._device, key, choice), make)

        def as_node(built: BuiltKernel) -> ExecuteNode:
            return ExecuteNode(
                built.binary,
                arguments,
                built.groups,
                label=built.binary.name,
                module=first.origin.module if first.origin else "",
                flops=sum(map(flops, kernel.core)),
                instructions=built.instructions,
                traffic=(*read, *(target.tensor.type.nbytes for target in targets)),
                overwrites=tuple((stored[x.replaces], x.tensor) for x in targets if x.replaces is not None),
            )

        if key not in self.chosen:
            built = build(0)
            if self._screen is not None and len(built.algorithms) > 1:
                built = self._screen(built, build)
            if self._tuner is not None and (rivals := _rivals(built)):
                place = self._tuner(as_node(built), lambda: [as_node(build(n)) for n in rivals])
                built = build(rivals[place - 1]) if 0 < place <= len(rivals) else built
            self.chosen[key] = built
        return as_node(self.chosen[key])

    @collector_paused()
    def _build(
        self,
        kernel: FusedKernel,
        inlined: Sequence[Value],
        sources: Mapping[Value, GraphValue],
        targets: Sequence[Target],
        choice: int,
    ) -> BuiltKernel:
        """`choice` is a place among the registry's candidates: 0 is the likeliest to be fastest."""
        core, numbers = kernel.core, count()
        k = TensorKernel(type(core[0].op).__name__.lower() if core else "pointwise", self._device)

        def buffer(tensor: GraphValue, overwritten: bool = False) -> Buffer:
            indirect = tensor.indirect and not self._direct
            return Buffer(k, next(numbers), format_of(tensor.type.dtype), indirect, overwritten)

        def result(group: Group) -> Result:
            epilogue = group.epilogue if group.core else ()
            store = inliner.storer(group.head, epilogue, *written[group.root])
            load = inliner.loader(group.head)
            across = None if core else transposed_operand(group.head, sources, self._orders)
            return Result(load if across is None else replace(load, order=self._orders[across]), store)

        replaced, in_registers = {target.replaces for target in targets}, set(core)
        for value in inlined:
            if not in_registers.isdisjoint(value.operands):
                in_registers.add(value)
        buffers = {value: buffer(tensor, value in replaced) for value, tensor in sources.items()}
        written = {x: (buffer(to.tensor), to.order) for x, to in zip(kernel.results, targets, strict=True)}
        scatters = [x for x in kernel.prologue if isinstance(x.op, ops.Scatter)]
        buffers |= {x: written[x][0] for x in scatters}
        as_stored = {*kernel.inlined_roots, *(x.operands[1] for x in scatters)}
        inliner = Inliner(k, buffers, self._orders, in_registers, as_stored)
        sections = [list(map(result, section)) for section in kernel.sections]
        if not core:
            pointwise(k, sections)
            return BuiltKernel(k.finish(), k.groups, k.instructions)
        problem = Problem(core[0].op, core, inliner.loader, inliner.pin, tuple(sections[0]), kernel.prologue)
        ranked = candidates(problem, self._device)
        ranked[choice].algorithm.emit(k, problem, ranked[choice].config)
        algorithms = tuple(type(x.algorithm).__name__ for x in ranked)
        return BuiltKernel(k.finish(), k.groups, k.instructions, algorithms, choice)


def _rivals(built: BuiltKernel) -> list[int]:
    """The candidates that tuning times against it: the best of each algorithm, and then the rest."""
    others = [choice for choice in range(len(built.algorithms)) if choice != built.choice]
    others.sort(key=lambda choice: choice != built.algorithms.index(built.algorithms[choice]))
    return others[: _CANDIDATES - 1]


def _bytes_read(source: Value, readers: Sequence[Value]) -> Size:
    """A slice or a lookup reads no more than it gives."""
    if readers and all(isinstance(reader.op, ops.View | ops.Gather) for reader in readers):
        return minimum(sum(reader.numel for reader in readers), source.numel) * source.dtype.itemsize
    return source.type.nbytes
