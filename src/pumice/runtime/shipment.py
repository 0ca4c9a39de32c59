"""Large tensors to and from the device, in pieces: threads copy some while the bus carries others."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from pumice.ir import Array
from pumice.runtime import faults
from pumice.vulkan import Device, Span, Transfer, Update

_LEAST_PIECE, _MOST_PIECES = 1 << 20, 8
_PAGE = 4096
_AMONG_COMMANDS = 4096


class Shipment:
    """Copy commands from `source` to `target`, recorded once."""

    def __init__(self, device: Device, source: Span, target: Span) -> None:
        step = max(_LEAST_PIECE, -(-source.size // (_MOST_PIECES * _PAGE)) * _PAGE)
        self._device, self._source, self.queue = device, source, device.queue
        self.pieces = [slice(start, min(start + step, source.size)) for start in range(0, source.size, step)]
        self.buffers = [
            device.recorder.record([Transfer(_part(source, x), _part(target, x))]) for x in self.pieces
        ]

    def receive(self, staging: Array) -> Array:
        """The elements in a new array. The device fills it directly if it can, else through `staging`."""
        if lent := self._device.host_pages.lend(staging.nbytes):
            self.queue.wait(self._device.run([Transfer(self._source, lent[0].span(0, staging.nbytes))]))
            return lent[1].view(staging.dtype).reshape(staging.shape)
        self.copy_out(_bytes(staging), _bytes(result := np.empty_like(staging)))
        return result

    def copy_out(self, source: Array, target: Array) -> None:
        """Queue the transfers into `source`, and copy each piece on to `target` as it arrives."""
        # Touching fresh memory is the slow part of filling it, and can be done while the device still works.
        touched = [_threads().submit(target[piece][::_PAGE].fill, 0) for piece in self.pieces]
        tickets = [self.queue.submit([buffer]) for buffer in self.buffers]
        copies = []
        for piece, ready, ticket in zip(self.pieces, touched, tickets, strict=True):
            ready.result()
            self.queue.wait(ticket)
            copies.append(_threads().submit(np.copyto, target[piece], source[piece]))
        for copy in copies:
            copy.result()


def send(array: Array, staging: Array, shipment: Shipment | None) -> None:
    """Copy `array`, of any strides and byte order, into `staging`, and queue its `shipment` from there."""
    if shipment is None or not (array.flags.c_contiguous and array.dtype.isnative):
        np.copyto(staging, array, casting="equiv")
        if shipment is not None:
            shipment.queue.submit(shipment.buffers)
        return
    source, target = _bytes(array), _bytes(staging)
    copies = [_threads().submit(np.copyto, target[piece], source[piece]) for piece in shipment.pieces]
    for copy, buffer in zip(copies, shipment.buffers, strict=True):
        copy.result()
        shipment.queue.submit([buffer])


def put(device: Device, contents: Array, target: Span) -> None:
    """Queue a copy of some bytes, which may be changed as soon as this returns."""
    if 0 < target.size <= _AMONG_COMMANDS and target.size % 4 == target.address % 4 == 0:
        with device.stream.lock:
            device.stream.update(Update(contents.tobytes(), target))
            device.stream.added(1, None)
    elif target.size:
        staging = device.allocate(target.size, on_host=True).span()
        if target.size > _LEAST_PIECE:
            send(contents, staging.mapped, Shipment(device, staging, target))
        else:
            staging.mapped[:] = contents
            device.run([Transfer(staging, target)])


def fetch(device: Device, source: Span, contents: Array) -> None:
    """Wait for some bytes, and raise what earlier kernels found."""
    if source.size:
        staging = device.allocate(source.size, on_host=True).span()
        if source.size > _LEAST_PIECE:
            Shipment(device, source, staging).copy_out(staging.mapped, contents)
            faults.wait(device, device.queue.submitted)
        else:
            faults.wait(device, device.run([Transfer(source, staging)]))
            contents[:] = staging.mapped


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_PIECES), "pumice-copy")


def _part(span: Span, piece: slice) -> Span:
    return span.allocation.span(span.start + piece.start, piece.stop - piece.start)


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
