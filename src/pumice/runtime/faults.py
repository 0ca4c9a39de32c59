"""Errors that kernels find, raised when the host next waits."""

import threading
from weakref import WeakKeyDictionary

import numpy as np

from pumice.errors import DeviceError
from pumice.spirv import Fault
from pumice.vulkan import Device

_ERRORS: dict[Fault, tuple[type[Exception], str]] = {
    Fault.BOUNDS: (DeviceError, "a kernel reached outside its buffer; this is a fault in Pumice"),
    Fault.INDEX: (IndexError, "index out of range"),
    Fault.ZERO_DIVISION: (ZeroDivisionError, "integer division by zero"),
    Fault.ASSERTION: (RuntimeError, "an assertion in the model failed"),
    Fault.LOOP_CUT_SHORT: (DeviceError, "the driver cut a long loop short; update it, or use smaller sizes"),
}
_unchecked: WeakKeyDictionary[Device, set["Faults"]] = WeakKeyDictionary()
_lock = threading.Lock()


class Faults:
    """Words in host memory that kernels set."""

    def __init__(self, device: Device) -> None:
        self.memory = device.allocate(4 * len(Fault), on_host=True).span()
        self._words = self.memory.mapped.view(np.uint32)
        self._pending = _unchecked.setdefault(device, set())
        self._ticket = 0
        self.clear()

    def defer(self, ticket: int) -> None:
        """Nobody waits for `ticket`, so whoever first waits for it or a later one checks these words."""
        with _lock:
            self._ticket = ticket
            self._pending.add(self)

    def claim(self) -> None:
        """The caller will check these words itself, so no other thread may take its error."""
        if self in self._pending:
            with _lock:
                self._pending.discard(self)

    def check(self) -> None:
        """Raise what was found since the last look."""
        if (error := self._error()) is not None:
            raise error

    def clear(self) -> None:
        self._words[:] = 0
        self.memory.flush()

    def _error(self) -> Exception | None:
        if not (found := self._found()):
            return None
        self.clear()
        kind, message = _ERRORS[found[0]]
        return kind(message)

    def _found(self) -> list[Fault]:
        self.memory.invalidate()
        words = self._words.tolist()
        return [fault for fault in _ERRORS if words[fault]] if any(words) else []


def wait(device: Device, ticket: int) -> None:
    """Wait for `ticket`, then raise what work that nobody waited for has found."""
    device.queue.wait(ticket)
    if pending := _unchecked.get(device):
        with _lock:
            errors = [faults._error() for faults in pending]
            pending -= {faults for faults in pending if faults._ticket <= ticket}
        for error in filter(None, errors):
            raise error


def forget_clean(device: Device) -> None:
    """Words that hold no error after their work has run need not be kept for a later wait."""
    with _lock:
        pending = _unchecked.get(device, set())
        pending -= {
            faults for faults in pending if faults._ticket <= device.queue.finished and not faults._found()
        }
