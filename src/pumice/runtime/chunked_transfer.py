"""Large tensors to and from the device, in pieces: threads copy some while the bus carries others."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pumice.ir import Array, TensorType
from pumice.runtime import faults
from pumice.runtime.transfer import download, read_into, staging_for, typed, upload, windows
from pumice.vulkan import Allocation, Device, Span, Transfer, Update

_LEAST_PIECE, _MOST_PIECES = 1 << 20, 8
_PAGE = 4096
_AMONG_COMMANDS = 4096


class Staging(NamedTuple):
    """Host memory that the device reaches, and the elements in it."""

    span: Span
    array: Array

    def read(self) -> Array:
        self.span.invalidate()
        return self.array.copy()


class ChunkedTransfer:
    """Copy commands from `source` to `target`, recorded once."""

    def __init__(self, device: Device, source: Span, target: Span) -> None:
        step = max(_LEAST_PIECE, -(-source.size // (_MOST_PIECES * _PAGE)) * _PAGE)
        self._device, self._source, self._target, self.queue = device, source, target, device.queue
        self.pieces = [slice(start, min(start + step, source.size)) for start in range(0, source.size, step)]
        self.buffers = [
            device.recorder.record([Transfer(source.part(x), target.part(x))]) for x in self.pieces
        ]

    def receive(self, like: Array) -> Array:
        """The elements in a new array. The device fills it directly if it can, else through the target."""
        if lent := self._device.host_pages.lend(like.nbytes):
            self.queue.wait(self._device.run([Transfer(self._source, lent[0].span(0, like.nbytes))]))
            return lent[1].view(like.dtype).reshape(like.shape)
        self.copy_out(_bytes(result := np.empty_like(like)))
        return result

    def send_in_place(self, array: Array) -> int | None:
        """Queue a copy to the target straight from a pinned `array`, which must not change until the ticket.

        None if the array must be staged.
        """
        memory = self._device.find_pinned(array)
        return None if memory is None else self._device.run([Transfer(memory.span(), self._target)], array)

    def copy_in(self, contents: Array) -> None:
        """Fill the source, and queue each piece's transfer as soon as it is there."""
        parts = [self._source.part(piece) for piece in self.pieces]
        with _helpers() as start:
            copies = [
                start(np.copyto, x.mapped, contents[at]) for x, at in zip(parts, self.pieces, strict=True)
            ]
            for copy, part, buffer in zip(copies, parts, self.buffers, strict=True):
                copy.result()
                part.flush()
                self.queue.submit([buffer])

    def copy_out(self, contents: Array) -> None:
        """Queue the transfers, and copy each piece on to `contents` as it arrives."""
        with _helpers() as start:
            # Touching fresh memory is the slow part of filling it, and can be done while the device works.
            touched = [start(contents[piece][::_PAGE].fill, 0) for piece in self.pieces]
            tickets = [self.queue.submit([buffer]) for buffer in self.buffers]
            for piece, ready, ticket in zip(self.pieces, touched, tickets, strict=True):
                ready.result()
                self.queue.wait(ticket)
                (part := self._target.part(piece)).invalidate()
                start(np.copyto, contents[piece], part.mapped)


def send(array: Array, staging: Staging, transfer: ChunkedTransfer | None) -> None:
    """Copy `array`, of any strides and byte order, into `staging`, and queue its `transfer` from there."""
    if transfer is not None and _is_dense(array):
        transfer.copy_in(_bytes(array))
        return
    np.copyto(staging.array, array, casting="equiv")
    staging.span.flush()
    if transfer is not None:
        transfer.queue.submit(transfer.buffers)


def put(device: Device, contents: Array, target: Span) -> None:
    """Queue a copy of some bytes, which may be changed as soon as this returns."""
    device.require()
    if 0 < target.size <= _AMONG_COMMANDS and target.size % 4 == target.address % 4 == 0:
        with device.stream.lock:
            device.stream.add(Update(contents.tobytes(), target))
    elif target.size > _LEAST_PIECE:
        for window in windows(device, target.size):
            part = target.part(window)
            ChunkedTransfer(device, staging_for(device, part), part).copy_in(contents[window])
    else:
        upload(device, contents, target)


def put_array(device: Device, array: Array, target: Span) -> None:
    """Like `put`, for any strides and byte order."""
    if target.size > _LEAST_PIECE and _is_dense(array):
        put(device, _bytes(array), target)
    else:
        upload(device, array, target)


def fetch(device: Device, source: Span, contents: Array) -> None:
    """Wait for some bytes, and raise what earlier kernels found."""
    if source.size > _LEAST_PIECE:
        for window in windows(device, source.size):
            part = source.part(window)
            ChunkedTransfer(device, part, staging_for(device, part)).copy_out(contents[window])
        faults.wait(device, device.queue.submitted, [source.allocation])
    elif source.size:
        read_into(device, source, contents)


def fetch_array(device: Device, source: Allocation, type: TensorType) -> Array:
    """Like `download`, but the device fills a large array directly if it can."""
    if source.size > _LEAST_PIECE and (lent := device.host_pages.lend(source.size)):
        faults.wait(device, device.run([Transfer(source.span(), lent[0].span(0, source.size))]), [source])
        return typed(lent[1], type)
    return download(device, source, type)


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_PIECES), "pumice-copy")


@contextmanager
def _helpers() -> Iterator[Callable[..., Future[Any]]]:
    """Copying threads. The block waits for them even after Ctrl-C, as their memory may then be freed."""
    started: list[Future[Any]] = []

    def start(*call: Any) -> Future[Any]:
        started.append(_threads().submit(*call))
        return started[-1]

    try:
        yield start
    finally:
        for future in started:
            future.result()


def _is_dense(array: Array) -> bool:
    return array.flags.c_contiguous and array.dtype.isnative


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
