"""When a program or a language model may be used, and how it ends."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from pumice.errors import PumiceError
from pumice.execution.freeing import release_memory
from pumice.vulkan import Device
from pumice.vulkan.opening import is_forked

LetGo = Callable[[], None]
"""Drops the owner's device memory. It is passed in each time, since keeping it would make a cycle."""


class Lifetime:
    def __init__(self, devices: Sequence[Device], noun: str) -> None:
        self.devices, self.lock = devices, threading.RLock()
        self._noun, self._is_closed = noun, False

    def require(self) -> None:
        if self._is_closed:
            raise PumiceError(f"This {self._noun} has been closed")
        for device in self.devices:
            device.require()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """No other thread uses it or closes it during the block."""
        self.require()  # after a fork, the lock may be held for ever
        with self.lock:
            self.require()
            yield

    def close(self, let_go: LetGo) -> None:
        """Ends it, after any use in another thread and all queued work."""
        with nullcontext() if is_forked() else self.lock:
            self._is_closed = True
            let_go()
        release_memory(self.devices)

    def collect(self, let_go: LetGo, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """Frees the memory without waiting, for the owner's finalizer."""
        if not is_exiting():  # when globals may be gone
            let_go()
            self.trim()

    def trim(self) -> None:
        for device in self.devices:
            device.trim(waits=False)
