"""The devices that a program may use, and what it holds on each."""

import math
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import TypeAlias
from weakref import WeakKeyDictionary, WeakSet

from pumice.errors import DeviceError, InputError, OutOfMemoryError
from pumice.ir import ops
from pumice.lowering import Resident
from pumice.program.report import readable_bytes
from pumice.runtime import ComputeGraph, faults
from pumice.vulkan import Allocation, Device, DeviceInfo, open_device
from pumice.vulkan.opening import is_forked

DeviceName: TypeAlias = int | str | DeviceInfo
DeviceChoice: TypeAlias = DeviceName | Sequence[DeviceName] | None


class Site:
    """Executors that are given the same site share its weights and its limit."""

    def __init__(self, device: Device, limit: int | None = None) -> None:
        self.device, self.limit = device, limit
        self.residents: WeakKeyDictionary[ops.Weight, Resident] = WeakKeyDictionary()
        self.computes: WeakSet[ComputeGraph] = WeakSet()

    @property
    def allowed(self) -> float:
        """What the limit leaves."""
        if self.limit is None:
            return math.inf
        weights = sum(memory.size for memory in {x.memory for x in self.residents.values()})
        return max(self.limit - weights - sum(compute.arena_bytes for compute in self.computes), 0)

    def room(self) -> int:
        return int(min(self.allowed, self.device.free_bytes()))

    def is_limited(self) -> bool:
        return self.allowed < self.device.free_bytes()

    def describe_room(self) -> str:
        limit = f", of which memory_limit leaves {readable_bytes(self.room())}" if self.is_limited() else ""
        return f"{self.device.info} has {readable_bytes(self.device.free_bytes())} free{limit}"

    def admit(self, nbytes: int) -> None:
        """For the activations of a call whose sizes need more than any before."""
        if nbytes > self.room():
            advice = "smaller inputs or a larger memory_limit" if self.is_limited() else "smaller inputs"
            raise OutOfMemoryError(
                f"These inputs need {readable_bytes(nbytes)} for activations, but {self.describe_room()}. "
                f"Try {advice}."
            )


def open_sites(wanted: DeviceChoice, limit: float | None = None) -> list[Site]:
    is_number = isinstance(limit, Real) and not isinstance(limit, bool)
    if limit is not None and not (is_number and 0 < limit < math.inf):
        raise InputError(f"memory_limit: got {limit!r}, expected a positive number of bytes")
    names = [wanted] if isinstance(wanted, str) or not isinstance(wanted, Sequence) else list(wanted)
    devices = list(map(open_device, names))
    if not devices or len(set(devices)) < len(devices):
        raise InputError(f"device: got {wanted!r}, expected at least one device, and none of them twice")
    return [Site(device, None if limit is None else math.ceil(limit)) for device in devices]


def home_of(state: ops.Weight, sites: Sequence[Site]) -> tuple[Device, Allocation]:
    return next((site.device, site.residents[state].memory) for site in sites if state in site.residents)


def release_memory(devices: Sequence[Device]) -> None:
    """Give the drivers back all that nothing holds any more."""
    for device in [] if is_forked() else devices:
        try:
            device.queue.drain()
            faults.forget_clean(device)
            device.release_spare_memory()
        except DeviceError:
            if device.has_failed:
                device.let_go()


@contextmanager
def freeing_on_failure() -> Iterator[None]:
    """An error's traceback keeps its frames' variables, and so device memory that a second try would need."""
    try:
        yield
    except (DeviceError, MemoryError, KeyboardInterrupt) as error:
        cause: BaseException | None = error
        while cause is not None:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise
