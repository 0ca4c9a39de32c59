"""Turns nodes into dispatches: their arguments as push constants, and the rest in a parameter block."""

import struct
from collections.abc import Mapping, Sequence
from typing import cast

from pumice.ir import Size
from pumice.ir.symbolic import Sizes, evaluate
from pumice.runtime.faults import Faults
from pumice.runtime.nodes import ExecuteNode, GraphValue
from pumice.spirv import Parameter, Source
from pumice.vulkan import Device, Dispatch, Pipeline

_SLOT_BYTES = 8


class Encoder:
    """The block begins with a slot for each of `slotted`, holding its address. Spilled arguments follow."""

    def __init__(
        self,
        device: Device,
        nodes: Sequence[ExecuteNode],
        places: Mapping[GraphValue, range],
        sizes: Sizes,
        faults: Faults,
    ) -> None:
        self._device, self._places, self._sizes, self._faults = device, places, sizes, faults
        self._nbytes = {value: place.stop - place.start for value, place in places.items()}
        self.slotted = list(dict.fromkeys(x for node in nodes for x in node.arguments if x.indirect))
        self.overflow = b""
        overflows = sum(parameter.size for node in nodes for parameter in node.kernel.overflow) + 4 * len(
            nodes
        )
        self.block = device.allocate(len(self.slotted) * _SLOT_BYTES + overflows)

    def dispatch(self, node: ExecuteNode, pipeline: Pipeline) -> Dispatch:
        kernel, pushed = node.kernel, self._pack(node, node.kernel.pushed)
        if kernel.overflow:
            address = self.block.address + len(self.slotted) * _SLOT_BYTES + len(self.overflow)
            pushed = struct.pack("<Q", address) + pushed
            self.overflow += self._pack(node, kernel.overflow)
            self.overflow += bytes(-len(self.overflow) % 8)
        replaced = [old for old, new in node.overwrites if self._places[old] == self._places[new]]
        reads = tuple(self._places[x] for x in node.reads if x not in replaced)
        writes = tuple(self._places[x] for x in node.writes)
        return Dispatch(
            pipeline,
            pushed,
            grid_of(node, self._sizes, self._device),
            reads,
            writes,
            node.label or kernel.name,
        )

    def contents(self, addresses: Sequence[int]) -> bytes:
        """The block, given the address of each of `slotted`."""
        return struct.pack(f"<{len(addresses)}Q", *addresses) + self.overflow

    def _pack(self, node: ExecuteNode, parameters: Sequence[Parameter]) -> bytes:
        return b"".join(self._argument(node, x).to_bytes(x.size, "little") for x in parameters)

    def _argument(self, node: ExecuteNode, parameter: Parameter) -> int:
        found = argument_of(node, parameter, self._sizes, self._faults, self._nbytes)
        if isinstance(found, int):
            return found
        if parameter.source is Source.SLOT:
            return self.block.address + self.slotted.index(found) * _SLOT_BYTES
        return self._places[found].start


def argument_of(
    node: ExecuteNode, parameter: Parameter, sizes: Sizes, faults: Faults, nbytes: Mapping[GraphValue, int]
) -> int | GraphValue:
    """A number, or the value whose place the kernel asks for."""
    if parameter.source is Source.INTEGER:
        return evaluate(cast(Size, parameter.key), sizes) % 2**32
    if parameter.source is Source.FAULTS:
        return faults.address
    value = node.arguments[cast(int, parameter.key)]
    return min(nbytes[value], 2**32 - 1) if parameter.source is Source.BYTES else value


def grid_of(node: ExecuteNode, sizes: Sizes, device: Device) -> tuple[int, int]:
    groups = evaluate(node.groups, sizes)
    rows = max(-(-groups // device.capabilities.max_groups), 1)
    return -(-groups // rows), rows
