"""Errors that kernels find, raised when the host next waits."""

import threading

import numpy as np

from pumice.errors import DeviceError
from pumice.spirv import Fault
from pumice.vulkan import Device

_ERRORS: dict[Fault, tuple[type[Exception], str]] = {
    Fault.BOUNDS: (DeviceError, "a kernel reached outside its buffer; this is a fault in Pumice"),
    Fault.INDEX: (IndexError, "index out of range"),
    Fault.ZERO_DIVISION: (ZeroDivisionError, "integer division by zero"),
    Fault.ASSERTION: (RuntimeError, "an assertion in the model failed"),
}
_unchecked: dict[Device, set["Faults"]] = {}
_lock = threading.Lock()


class Faults:
    """Words in host memory that kernels set."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.memory = device.allocate(4 * len(Fault), on_host=True)
        self._words = self.memory.mapped.view(np.uint32)
        self._words[:] = 0
        self._ticket = 0

    def defer(self, ticket: int) -> None:
        """Nobody waits for `ticket`, so whoever first waits for it or a later one checks these words."""
        with _lock:
            self._ticket = ticket
            _unchecked.setdefault(self._device, set()).add(self)

    def error(self) -> Exception | None:
        """What was found since the last look."""
        words = self._words.tolist()
        if not any(words):
            return None
        self._words[:] = 0
        return next(kind(message) for fault, (kind, message) in _ERRORS.items() if words[fault])


def wait(device: Device, ticket: int, own: Faults | None = None) -> None:
    """Wait for `ticket`, then raise what `own` holds, or what work that nobody waited for has found."""
    device.queue.wait(ticket)
    finished = [] if own is None else [own]
    if pending := _unchecked.get(device):
        with _lock:
            finished += pending
            pending -= {faults for faults in pending if faults._ticket <= ticket}
    for error in [faults.error() for faults in finished]:
        if error is not None:
            raise error
