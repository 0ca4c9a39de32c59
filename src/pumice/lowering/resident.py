"""A weight or a state on the device."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pumice.ir import Array, Order, TensorType
from pumice.ir.symbolic import hint
from pumice.ir.weight import LazyWeight, pieces_of
from pumice.runtime.transfer import download
from pumice.vulkan import Allocation, Device


@dataclass(frozen=True)
class Resident:
    memory: Allocation
    order: Order

    def contents(self, device: Device, type: TensorType) -> LazyWeight:
        """The means to read it back, undoing its packing, for as long as a program holds it."""
        # Garbage from compiling still refers to weights, and must not keep their memory.
        memory, order = weakref.ref(self.memory), self.order
        packed = TensorType(type.dtype, tuple(type.shape[axis] for axis in self.order))

        def pieces() -> Iterator[Array]:
            held = memory()
            assert held is not None, "the weight has left the device"
            return pieces_of(download(device, held, packed).transpose(np.argsort(order).tolist()))

        return LazyWeight(type.dtype.numpy, tuple(map(hint, type.shape)), pieces)
