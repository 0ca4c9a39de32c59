"""The dispatches of one call, with the memory that each reads and writes.

A plan knows addresses only as offsets from bases, which a launch supplies. A compiled program records the
plan once. The "vk" device streams it on every call. Either way, barriers stand only between conflicts.
"""

import struct
from collections.abc import Container, Iterator, Mapping, Sequence
from operator import add, itemgetter
from types import MappingProxyType
from typing import NamedTuple, cast

from pumice.ir import Size
from pumice.ir.symbolic import Sizes, evaluate
from pumice.runtime import copy_kernel
from pumice.runtime.nodes import ExecuteNode, GraphValue
from pumice.runtime.watchdog import Grid, Part, batches, submits_for
from pumice.spirv import PARAMETER_BYTES, Capabilities, Parameter, Source
from pumice.vulkan import Command, CommandBuffer, Device, Dispatch, Pipeline, Span, Transfer, Update
from pumice.vulkan.barriers import with_barriers

_PARAMETERS, _FAULTS, _ZERO = -3, -2, -1
"""The bases that `bases_for` puts after the caller's own."""
_SLOT_BYTES = 8


def bases_for(own: Sequence[int], parameters: int, faults: int) -> list[int]:
    """Given the addresses that locations count from, the parameter block's, and that of the fault words."""
    return [*own, parameters, faults, 0]


def grid_of(groups: int, device: Capabilities) -> Grid:
    """Workgroups that are too many for one row are folded into several."""
    rows = max(-(-groups // device.max_groups), 1)
    return -(-groups // rows), rows


class Location(NamedTuple):
    base: int
    """A place among the launch's bases."""
    offset: int
    size: int

    @staticmethod
    def of(span: Span) -> "Location":
        return Location(_ZERO, span.address, span.size)


class _Argument(NamedTuple):
    """A number plus one of the bases."""

    size: int
    base: int
    number: int


def _layout(arguments: Sequence[_Argument]) -> str:
    return "<" + "".join("Q" if x.size == 8 else "I" for x in arguments)


class _Kernel(NamedTuple):
    pipeline: Pipeline
    label: str
    pushed: list[_Argument]
    reads: list[Location]
    writes: list[Location]


class _Launch:
    """Some or all of a kernel's workgroups, in the form that is quickest to turn into a command."""

    def __init__(self, kernel: _Kernel, part: Part) -> None:
        self.place, self._grid, self.cost = part.place, part.grid, part.cost
        self._pipeline, self._label, self.is_first = kernel.pipeline, kernel.label, part.first_group == 0
        # Sizes follow the addresses and are the same at every launch, so they are packed once.
        varying = max((at + 1 for at, x in enumerate(kernel.pushed) if x.base != _ZERO), default=0)
        head, tail = kernel.pushed[:varying], kernel.pushed[varying:]
        padding = PARAMETER_BYTES - struct.calcsize(_layout(kernel.pushed))
        self._tail = struct.pack(f"{_layout(tail)}{padding}xI", *(x.number for x in tail), part.first_group)
        self._pack, self._numbers = struct.Struct(_layout(head)).pack, [x.number for x in head]
        self._bases = itemgetter(*(x.base for x in head), _ZERO, _ZERO)  # two, so that it gives a tuple
        self._reads, self._writes = (
            [(x.base, x.offset, x.offset + x.size) for x in touched]
            for touched in (kernel.reads, kernel.writes)
        )

    def dispatch(self, bases: Sequence[int]) -> Dispatch:
        """Every "vk" operator runs this, and plain loops and `tuple.__new__` are the quickest."""
        pushed = self._pack(*map(add, self._bases(bases), self._numbers)) + self._tail
        reads, writes = [], []
        for base, start, stop in self._reads:
            reads.append((bases[base] + start, bases[base] + stop))
        for base, start, stop in self._writes:
            writes.append((bases[base] + start, bases[base] + stop))
        return tuple.__new__(Dispatch, (self._pipeline, pushed, self._grid, reads, writes, self._label))


class LaunchPlan:
    """Its parameter block holds the address of each indirect value, then what push constants cannot hold."""

    def __init__(
        self,
        device: Device,
        work: Sequence[tuple[ExecuteNode, Pipeline]],
        locations: Mapping[GraphValue, Location],
        sizes: Sizes,
        words: Mapping[Size, int] | None = None,
        fetches: Mapping[ExecuteNode, Sequence[Transfer]] = MappingProxyType({}),
        across_bus: Container[GraphValue] = (),
    ) -> None:
        """`words` are the integer parameters that are not sizes, each with its place among the bases.

        A recorded plan may have `fetches` to queue before a node, and weights that it reads `across_bus`.
        """
        self._device, self._locations, self._sizes, self._words = device, locations, sizes, words or {}
        work = [(node, pipeline) for node, pipeline in work if evaluate(node.groups, sizes) > 0]
        self.nodes = [node for node, _ in work]
        self.may_fault = any(node.kernel.may_fault for node in self.nodes)
        self._block: list[_Argument] = []
        self._slots: dict[GraphValue, int] = {}
        self.parameter_bytes = 0
        kernels = [self._kernel(node, pipeline) for node, pipeline in work]
        self._fetches = [fetches.get(node, ()) for node in self.nodes]
        costs = [
            submits_for(node, sizes, device, sum(x.source.size for x in fetched), across_bus)
            for node, fetched in zip(self.nodes, self._fetches, strict=True)
        ]
        grids = [grid_of(evaluate(node.groups, sizes), device.capabilities) for node in self.nodes]
        cut = batches(list(zip(grids, costs, strict=True)))
        self._submits = [[_Launch(kernels[part.place], part) for part in batch] for batch in cut]
        self._pack_block = struct.Struct(_layout(self._block)).pack

    @property
    def only_launch(self) -> _Launch | None:
        return self._submits[0][0] if list(map(len, self._submits)) == [1] else None

    def parameters(self, bases: Sequence[int]) -> bytes:
        """The contents of the parameter block."""
        return self._pack_block(*[bases[base] + number for _, base, number in self._block])

    def commands(self, bases: Sequence[int]) -> list[list[Command]]:
        """To be recorded: those of each submit. The parameter block must be filled before they run."""

        def unordered(submit: Sequence[_Launch]) -> Iterator[Dispatch | Transfer]:
            for launch in submit:
                if launch.is_first:
                    yield from self._fetches[launch.place]
                yield launch.dispatch(bases)

        submits = [with_barriers(unordered(submit)) for submit in self._submits]
        if self._device.capabilities.copies_wait and any(self._fetches):
            return [list(copy_kernel.as_dispatches(x, self._device, bases[_FAULTS])) for x in submits]
        return submits

    def stream(self, bases: Sequence[int], block: Span | None, keep: object) -> int:
        """Adds the commands to the device's stream, whose lock must be held. Returns their ticket."""
        stream, ticket, keep = self._device.stream, 0, (block, keep)
        if self.parameter_bytes:
            stream.add(Update(self.parameters(bases), cast(Span, block)))
        for submit in self._submits:
            for launch in submit:
                ticket = stream.defer(launch.dispatch, bases, launch.cost, keep)
        return ticket

    def measure(self, bases: Sequence[int], before: Sequence[CommandBuffer], keep: object) -> list[float]:
        """Run it, and return each node's seconds. A barrier's or a copy's go to the dispatch before it."""
        totals, place = [0.0] * len(self.nodes), 0
        for submit, commands in zip(self._submits, self.commands(bases), strict=True):
            seconds, before = self._device.clock.measure(commands, before, (self, keep)), []
            places = (launch.place for launch in submit)
            for command, taken in zip(commands, seconds, strict=True):
                is_node = isinstance(command, Dispatch) and command.label != copy_kernel.LABEL
                place = next(places) if is_node else place
                totals[place] += taken
        return totals

    def _kernel(self, node: ExecuteNode, pipeline: Pipeline) -> _Kernel:
        kernel, locations = node.kernel, self._locations
        pushed = [self._argument(node, x) for x in kernel.pushed]
        if kernel.overflow:
            start = self._add_to_block([self._argument(node, x) for x in kernel.overflow])
            pushed.insert(0, _Argument(8, _PARAMETERS, start))
        replaced = [old for old, new in node.overwrites if locations[old] == locations[new]]
        reads = [locations[x] for x in node.reads if x not in replaced and x not in node.writes]
        if any(x.base == _PARAMETERS for x in pushed):
            reads.append(Location(_PARAMETERS, 0, self.parameter_bytes))
        return _Kernel(
            pipeline, node.label or kernel.name, pushed, reads, [locations[x] for x in node.writes]
        )

    def _argument(self, node: ExecuteNode, parameter: Parameter) -> _Argument:
        if parameter.source is Source.INTEGER and parameter.key in self._words:
            return _Argument(4, self._words[cast(Size, parameter.key)], 0)
        if parameter.source is Source.INTEGER:
            return _Argument(4, _ZERO, evaluate(cast(Size, parameter.key), self._sizes) % 2**32)
        if parameter.source is Source.FAULTS:
            return _Argument(8, _FAULTS, 0)
        value = node.arguments[cast(int, parameter.key)]
        base, offset, size = self._locations[value]
        if parameter.source is Source.BYTES:
            return _Argument(4, _ZERO, min(size, 2**32 - 1))
        if parameter.source is Source.ADDRESS:
            return _Argument(8, base, offset)
        if value not in self._slots:
            self._slots[value] = self._add_to_block([_Argument(_SLOT_BYTES, base, offset)])
        return _Argument(8, _PARAMETERS, self._slots[value])

    def _add_to_block(self, arguments: Sequence[_Argument]) -> int:
        """Returns where they begin, which is aligned for an address."""
        start, size = self.parameter_bytes, sum(x.size for x in arguments)
        self._block += [*arguments, *[_Argument(4, _ZERO, 0)] * (size % 8 // 4)]
        self.parameter_bytes += size + size % 8
        return start
