"""Errors that kernels find, raised when the host next waits."""

import sys
from collections.abc import Callable, Sequence

import numpy as np

from pumice.errors import DeviceError
from pumice.runtime.taint import log_of
from pumice.spirv import Fault
from pumice.vulkan import Allocation, Barrier, Command, Device, Span, Transfer, Update
from pumice.vulkan.block import ALIGNMENT


def _linear_algebra_error(message: str) -> Exception:
    """PyTorch's own, for whoever has imported it. That is a RuntimeError too."""
    kind: type[Exception] = (
        sys.modules["torch"].linalg.LinAlgError if "torch" in sys.modules else RuntimeError
    )
    return kind(f"linalg: {message}")


_ERRORS: dict[Fault, tuple[Callable[[str], Exception], str]] = {
    Fault.BOUNDS: (DeviceError, "a kernel reached outside its buffer; this is a fault in Pumice"),
    Fault.INDEX: (IndexError, "index out of range"),
    Fault.ZERO_DIVISION: (ZeroDivisionError, "integer division by zero"),
    Fault.ASSERTION: (RuntimeError, "an assertion in the model failed"),
    Fault.LOOP_CUT_SHORT: (DeviceError, "the driver cut a long loop short; update it, or use smaller sizes"),
    Fault.SINGULAR: (_linear_algebra_error, "the input matrix is singular"),
    Fault.NOT_POSITIVE_DEFINITE: (_linear_algebra_error, "the input is not positive-definite"),
    Fault.NOT_CONVERGED: (_linear_algebra_error, "the algorithm failed to converge; is the input finite?"),
}
_BYTES = 4 * len(Fault)
_POOL_STEP = 16


class Faults:
    """Words in host memory that kernels set."""

    def __init__(self, device: Device, memory: Span | None = None) -> None:
        self.memory = memory or device.allocate(_BYTES, on_host=True).span()
        self.address = self.memory.address
        self._words = self.memory.mapped.view(np.uint32)
        self.clear()

    def check(self) -> None:
        if (error := self.collect()) is not None:
            raise error

    def collect(self) -> Exception | None:
        """What was found since the last look."""
        self.memory.invalidate()
        if not any(words := self._words.tolist()):
            return None
        self.clear()
        kind, message = next(error for fault, error in _ERRORS.items() if words[fault])
        return kind(message)

    def clear(self) -> None:
        self._words[:] = 0
        self.memory.flush()

    def moving_to(self, target: "Faults") -> list[Command]:
        return [Transfer(self.memory, target.memory), Barrier(), Update(bytes(_BYTES), self.memory)]


class FaultsPool:
    """Words for each call in flight, so that a fault is laid to the call that had it."""

    def __init__(self) -> None:
        self._spare: list[Faults] = []

    def take(self, device: Device) -> Faults:
        while True:
            try:
                return self._spare.pop()
            except IndexError:
                pass
            # Spaced out, because memory that is not coherent is flushed in larger units.
            memory = device.allocate(_POOL_STEP * ALIGNMENT, on_host=True)
            self._spare += [Faults(device, memory.span(at * ALIGNMENT, _BYTES)) for at in range(_POOL_STEP)]

    def collect(self, words: Faults) -> Exception | None:
        """Also takes `words` back."""
        error = words.collect()
        self._spare.append(words)
        return error


def wait(device: Device, ticket: int, read: Sequence[Allocation] = ()) -> None:
    """Wait for `ticket`. Then raise a fault behind the memory that is `read`, or one of this thread's."""
    device.queue.wait(ticket)
    log_of(device).check(read)
