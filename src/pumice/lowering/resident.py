"""A weight or a state on the device."""

import weakref
from collections.abc import Collection, Iterator, Mapping

from pumice.ir import Array, Order, TensorType
from pumice.ir.indexing import inverse_order
from pumice.ir.symbolic import hint
from pumice.ir.weight import LazyWeight, Weight, pieces_of
from pumice.runtime.transfer import download
from pumice.vulkan import Allocation, Device


class Resident:
    def __init__(self, memory: Allocation, order: Order) -> None:
        self.memory, self.order = memory, order
        # Garbage from compiling still refers to weights, and must not keep their memory.
        self._whereabouts = [weakref.ref(memory)]

    def move_to(self, memory: Allocation) -> None:
        """`memory` has the same contents, and takes over."""
        self.memory, self._whereabouts[0] = memory, weakref.ref(memory)

    def contents(self, device: Device, type: TensorType) -> LazyWeight:
        """The means to read it back, undoing its packing, for as long as a program holds it."""
        whereabouts, order = self._whereabouts, self.order
        packed = TensorType(type.dtype, tuple(type.shape[axis] for axis in self.order))

        def pieces() -> Iterator[Array]:
            held = whereabouts[0]()
            assert held is not None, "the weight has left the device"
            return pieces_of(download(device, held, packed).transpose(inverse_order(order)))

        return LazyWeight(type.dtype.numpy, tuple(map(hint, type.shape)), pieces)


def allocate_weights(
    device: Device, sizes: Mapping[Weight, int], offloaded: Collection[Weight] | None
) -> list[Allocation]:
    """`offloaded` are those to keep on the host, or None if none ever will be."""
    if offloaded is None:
        return device.allocate_together(list(sizes.values()))
    on_host = iter(device.allocate_together([n for x, n in sizes.items() if x in offloaded], on_host=True))
    # Any of the others may follow later, and could not give back its part of a large block.
    return [next(on_host) if weight in offloaded else device.allocate(size) for weight, size in sizes.items()]
