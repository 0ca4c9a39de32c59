"""A weight or a state on the device."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pumice.ir import Array, Order, TensorType
from pumice.ir.symbolic import hint
from pumice.ir.weight import Elsewhere, pieces_of
from pumice.runtime.transfer import download
from pumice.vulkan import Allocation, Device


@dataclass(frozen=True)
class Resident:
    memory: Allocation
    order: Order

    def contents(self, device: Device, type: TensorType) -> Elsewhere:
        """The means to read it back, undoing its packing."""
        packed = TensorType(type.dtype, tuple(type.shape[axis] for axis in self.order))

        def pieces() -> Iterator[Array]:
            return pieces_of(download(device, self.memory, packed).transpose(np.argsort(self.order).tolist()))

        return Elsewhere(type.dtype.numpy, tuple(map(hint, type.shape)), pieces)
