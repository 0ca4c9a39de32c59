"""Giving device memory back: when asked to, after an error, and once a device has failed."""

import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol
from weakref import WeakSet

from pumice.errors import DeviceError
from pumice.runtime.compute_graph import release_unused
from pumice.vulkan import Device
from pumice.vulkan.opening import is_forked


class Holder(Protocol):
    def let_go_if_failed(self) -> None: ...


_holders: WeakSet[Holder] = WeakSet()
_lock = threading.Lock()


def register(holder: Holder) -> None:
    with _lock:
        _holders.add(holder)


def free_failed() -> None:
    """A program on a failed device is of no use, but may still be referred to while its successor loads."""
    if not is_forked():
        with _lock:
            holders = list(_holders)
        for holder in holders:
            holder.let_go_if_failed()


def release_memory(devices: Sequence[Device]) -> None:
    """Give the drivers back all that nothing holds any more."""
    for device in [] if is_forked() else devices:
        try:
            release_unused(device)
        except DeviceError:
            if device.has_failed:
                device.let_go()


def forget_frames(error: BaseException | None, earlier: BaseException | None) -> None:
    """An error's traceback keeps its frames' variables, and so device memory that a second try would need.

    Only Pumice's own frames are cleared: any other may be wanted for debugging, and clearing a generator's
    would close it. `earlier` is what the caller was already handling, and is left whole.
    """
    while error is not None and error is not earlier:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if str(frame.f_globals.get("__name__")).partition(".")[0] == "pumice":
                with suppress(RuntimeError):  # it is still running
                    frame.clear()
        error = error.__context__


@contextmanager
def freeing_on_failure() -> Iterator[None]:
    earlier = sys.exception()
    try:
        yield
    except (DeviceError, MemoryError, KeyboardInterrupt) as error:
        forget_frames(error, earlier)
        raise
