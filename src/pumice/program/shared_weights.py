"""Lets programs that have equal constants hold them on the device once."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from pumice.ir import Graph, ops
from pumice.lowering import Resident
from pumice.vulkan import Device

_held: WeakValueDictionary[Hashable, Resident] = WeakValueDictionary()


@contextmanager
def shared_residents(graph: Graph, device: Device) -> Iterator[dict[ops.Weight, Resident]]:
    """The constants of `graph` that `device` has already. Those that the block adds are offered to others.

    They are known by their contents, because folding makes new arrays for each graph.
    """
    weights = [x.op.weight for x in graph.values if isinstance(x.op, ops.Constant)]
    keys = {weight: (device, weight.fingerprint()) for weight in weights}
    residents = {weight: found for weight, key in keys.items() if (found := _held.get(key)) is not None}
    yield residents
    _held.update({key: residents[weight] for weight, key in keys.items() if weight in residents})
