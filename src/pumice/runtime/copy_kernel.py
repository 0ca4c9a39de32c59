"""Fetches from the host as dispatches, for a device whose copy commands wait for its kernels."""

import struct
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import groupby

from pumice.spirv import PUSH_BYTES, Binary, Buffer, Capabilities, Format, Glsl, Kernel, Source
from pumice.vulkan import Barrier, Command, Device, Dispatch, Transfer

LABEL = "fetch"
_GROUPS, _THREADS, _LOADS_IN_FLIGHT = 16, 128, 8
"""Enough loads to keep the bus busy, from so few workgroups that the cores are left to other kernels."""
_VECTOR_BYTES = 16


def as_dispatches(commands: Iterable[Command], device: Device, faults: int) -> Iterator[Command]:
    """Each copy goes first among the commands between two barriers: the others may fill every core."""
    for _, group in groupby(commands, lambda x: isinstance(x, Barrier)):
        for command in sorted(group, key=lambda x: not isinstance(x, Transfer)):
            yield _dispatch(command, device, faults) if isinstance(command, Transfer) else command


def _dispatch(copy: Transfer, device: Device, faults: int) -> Dispatch:
    """The spans begin on a vector, and their allocations are padded to whole ones."""
    binary, size = _kernel(device.capabilities), -(-copy.source.size // _VECTOR_BYTES) * _VECTOR_BYTES
    numbers: dict[object, int] = {(Source.ADDRESS, at): span.address for at, span in enumerate(copy)}
    numbers |= {(Source.BYTES, 0): size, (Source.BYTES, 1): size}
    values = [faults if x.source is Source.FAULTS else numbers[x.source, x.key] for x in binary.pushed]
    pushed = struct.pack("<" + "".join("Q" if x.size == 8 else "I" for x in binary.pushed), *values)
    pipeline = device.pipelines.get(binary)
    return Dispatch(pipeline, pushed.ljust(PUSH_BYTES, b"\0"), (_GROUPS, 1), copy.reads, copy.writes, LABEL)


@cache
def _kernel(device: Capabilities) -> Binary:
    k = Kernel(LABEL, device)
    k.set_threads(_THREADS)
    source, target = (Buffer(k, number, Format.INT32) for number in range(2))
    count, step = k.parameter(Source.BYTES, 0) // _VECTOR_BYTES, _THREADS * _LOADS_IN_FLIGHT
    start = k.group_index(folded=False) * step + k.local_index
    with k.loop(start, count, _GROUPS * step, trip_count=1) as first:
        places = [(first + at * _THREADS).call(Glsl.UMin, count - 1) for at in range(_LOADS_IN_FLIGHT)]
        for place, words in zip(places, [source.load(x, 4) for x in places], strict=True):
            target.store(place, words)
    return k.finish()
