"""The compute graph: values, the nodes that fill them, and the recordings that replay those nodes."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import compress
from typing import cast

from pumice.ir import Array
from pumice.ir.symbolic import Sizes, evaluate
from pumice.runtime import faults
from pumice.runtime.arena import Arena
from pumice.runtime.chunked_transfer import send
from pumice.runtime.nodes import GraphValue, NodeGraph, PrepackNode, Role, Timing
from pumice.runtime.recording import Recording
from pumice.runtime.taint import Collect, log_of
from pumice.runtime.transfer import concrete, run_once, typed, upload_pieces
from pumice.vulkan import Allocation, CommandBuffer, Device

Progress = Callable[[str, int, int], None]
"""Told the current stage, the steps done in it and their total."""
Allocate = Callable[[int], Allocation]
"""Gives device memory of at least so many bytes."""

_RECORDINGS_KEPT = 8
_WORTH_IMPORTING = 1 << 20
"""Fewer bytes are copied faster than the driver imports their pages."""
_UPLOAD_BYTES = 128 << 20
"""Memory that packing may tie up before waiting."""


class ComputeGraph(NodeGraph):
    """Add values and nodes in the order in which they run, `prepare` once, then `execute` at will."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.on_device: list[GraphValue] = []
        """The inputs, and then the outputs, that usually lie in the caller's device memory."""
        self.faults, self._log = faults.Faults(device), log_of(device)
        self._faults_pool = faults.FaultsPool()
        self._movers: dict[faults.Faults, CommandBuffer] = {}
        self._sharer: tuple[threading.Thread, int] | None = None
        """The thread whose queued calls leave their faults in `faults`, and the last one's ticket."""
        self._recordings: OrderedDict[object, Recording] = OrderedDict()
        self.admit: Callable[[int], None] = lambda _: None
        """Is told the bytes of a new arena before it is allocated, and may refuse."""
        self._arena, self._host = Arena(device, 0), Arena(device, 0)
        self._host_ticket = 0
        """Of the last call that used the staging memory, which recordings lay out each in its own way."""
        self._was_cut_short = False
        self._lock = threading.RLock()

    @property
    def arena_bytes(self) -> int:
        return self._arena.size

    @cached_property
    def _states(self) -> list[Allocation]:
        return [memory for value, memory in self.weights.items() if value.role is Role.STATE]

    def prepare(self, progress: Progress) -> None:
        """Build the pipelines and run the prepack nodes."""
        kernels = {node.kernel.code: node.kernel for node in self.execute_nodes}
        built = {}
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
            for code, pipeline in zip(
                kernels, pool.map(self.device.pipelines.get, kernels.values()), strict=True
            ):
                built[code] = pipeline
                progress("Building pipelines", len(built), len(kernels))
        self.pipelines = {node: built[node.kernel.code] for node in self.execute_nodes}
        in_flight = 0
        for done, node in enumerate(self.prepack_nodes, start=1):
            in_flight += self._prepack(node)
            if in_flight > _UPLOAD_BYTES:
                self.device.queue.drain()
                in_flight = 0
            progress("Uploading weights", done, len(self.prepack_nodes))
        if self.prepack_nodes:
            release_unused(self.device)

    def recording(self, sizes: Sizes, from_caller: Sequence[GraphValue] | None = None) -> Recording:
        from_caller = self.on_device if from_caller is None else from_caller
        key = (frozenset(sizes.items()), *from_caller)
        with self._lock:
            if key in self._recordings:
                self._recordings.move_to_end(key)
                return self._recordings[key]
            self._recordings[key] = recording = Recording(self, sizes, from_caller, self.faults, self.reserve)
            if len(self._recordings) > _RECORDINGS_KEPT:
                self._recordings.popitem(last=False)
            return recording

    def reserve(self, arena_bytes: int, host_bytes: int) -> tuple[Arena, Arena]:
        """Memory for activations and for host staging. Recordings share it, since they run one at a time."""
        if arena_bytes > self._arena.size or host_bytes > self._host.size:
            self._recordings.clear()
        if arena_bytes > self._arena.size:
            had_one, self._arena = self._arena.size > 0, Arena(self.device, 0)
            if had_one:  # so that the two never have to fit together
                self.device.queue.drain()
                self.device.local_heap.trim(spare=0)
            self.admit(arena_bytes)
            self._arena = Arena(self.device, arena_bytes)
        if host_bytes > self._host.size:
            self._host = Arena(self.device, host_bytes, on_host=True)
        return self._arena, self._host

    def release(self) -> None:
        """Let go of the activations and staging. The next call reserves them again."""
        with self._lock:
            self._recordings.clear()
            self._arena, self._host = Arena(self.device, 0), Arena(self.device, 0)

    def move_weights(self, moved: Mapping[Allocation, Allocation], ring: Allocation | None) -> None:
        """From now on, read weights from the memory that they have `moved` to, and stream through `ring`."""
        with self._lock:
            self._recordings.clear()
            self.weights, self.ring = {x: moved.get(held, held) for x, held in self.weights.items()}, ring

    def execute(
        self,
        inputs: Sequence[Array | Allocation],
        sizes: Sizes,
        on_device: Sequence[bool],
        waits: bool,
        timings: list[Timing] | None = None,
        allocate: Allocate | None = None,
    ) -> list[Array | Allocation]:
        """Queue a run. Each output is new device memory where `on_device` says so, and else a new array.

        It is waited for if there is an array among them, or if `waits` says so.
        """
        self.device.require()
        memory = {
            x: held for x, held in zip(self.inputs, inputs, strict=True) if isinstance(held, Allocation)
        }
        read = [*self._states, *memory.values()]
        for value in compress(self.outputs, on_device):
            memory[value] = (allocate or self.device.allocate)(evaluate(value.type.nbytes, sizes))
        arrays = self._use_in_place(inputs, sizes, memory) if self.device.shares_host_memory else {}
        with self._lock:
            if self._was_cut_short:  # that call may still be running, and what it finds is nobody's
                self.device.queue.drain()
                self._log.replay()
                self.faults.clear()
                self._was_cut_short = False
            recording = self.recording(sizes, list(memory))
            waits = waits or bool(arrays) or not all(on_device)
            if self._sharer and (waits or self._sharer[0] is not threading.current_thread()):
                self.device.queue.wait(self._sharer[1])
                self._log.replay()
                self._sharer = None
            self._was_cut_short = True
            inputs_read = self._send(recording, inputs, waits) if recording.staging else 0
            if waits:
                ticket = recording.submit(memory, timings)
            else:
                ticket = self._queue_call(recording, memory, read, timings)
            if recording.staging:
                self._host_ticket = recording.last_ticket = ticket
            for value, transfer in recording.downloads.items():
                arrays[value] = transfer.receive(recording.staging[value].array)
            if waits:
                self.device.queue.wait(ticket)
                self.faults.check()
            elif inputs_read:  # the caller may change its inputs as soon as this returns
                self.device.queue.wait(inputs_read)
            self._was_cut_short = False
            if waits and read:
                faults.wait(self.device, ticket, read)
            results: dict[GraphValue, Array | Allocation] = {**memory, **arrays}
            return [results[x] if x in results else recording.staging[x].read() for x in self.outputs]

    def _send(self, recording: Recording, inputs: Sequence[Array | Allocation], waits: bool) -> int:
        """Returns the ticket until which the device reads the caller's own arrays, or 0."""
        queue, given, ticket = self.device.queue, dict(zip(self.inputs, inputs, strict=True)), 0
        if recording.uploads:
            # Only copy commands read this staging, so it can be filled while the last call's kernels run.
            was_last = recording.last_ticket == self._host_ticket
            queue.wait(recording.upload_ticket if was_last else self._host_ticket)
            # A call that nobody waits for must not wait behind other work, so it stages even pinned inputs.
            may_wait = waits or self.device.is_idle()
            for value, transfer in recording.uploads.items():
                if may_wait and (sent := transfer.send_in_place(cast(Array, given[value]))):
                    ticket = sent
                else:
                    send(cast(Array, given[value]), recording.staging[value], transfer)
            recording.upload_ticket = queue.submitted
        for value in recording.direct_inputs:
            queue.wait(self._host_ticket)
            send(cast(Array, given[value]), recording.staging[value], None)
        return ticket

    def _queue_call(
        self,
        recording: Recording,
        memory: dict[GraphValue, Allocation],
        read: list[Allocation],
        timings: list[Timing] | None,
    ) -> int:
        """Submit a call that nobody waits for, and log it so that its fault is raised later."""
        last: list[CommandBuffer] = []
        collect: Collect | None = None
        if recording.may_fault and self.outputs:
            # A recording's fault words are fixed, so the device moves each call's aside.
            words = self._faults_pool.take(self.device)
            if words not in self._movers:
                self._movers[words] = self.device.recorder.record(self.faults.moving_to(words))
            last, collect = [self._movers[words]], partial(self._faults_pool.collect, words)
        elif recording.may_fault:  # with no results to tell apart, as in decoding, that is saved
            collect = self.faults.collect
        made = [memory[value] for value in self.outputs]
        with self.device.stream.lock:  # keeps the log in the order of the tickets
            ticket = recording.submit(memory, timings, last)
            self._log.add(ticket, [*read, *made], len(made), range(len(self._states)), collect)
        if collect and not last:
            self._sharer = threading.current_thread(), ticket
        return ticket

    def _use_in_place(
        self, inputs: Sequence[Array | Allocation], sizes: Sizes, memory: dict[GraphValue, Allocation]
    ) -> dict[GraphValue, Array]:
        """On unified memory, kernels read and write large arrays where they lie. Adds those to `memory`."""
        pages, arrays = self.device.host_pages, {}
        for value, array in zip(self.inputs, inputs, strict=True):
            if isinstance(array, Allocation) or array.nbytes < _WORTH_IMPORTING:
                continue
            if borrowed := self.device.find_pinned(array) or pages.borrow(array):
                memory[value], arrays[value] = borrowed, array
        for value in self.outputs:
            size = evaluate(value.type.nbytes, sizes)
            if value not in memory and size >= _WORTH_IMPORTING and (lent := pages.lend(size)):
                memory[value], arrays[value] = lent[0], typed(lent[1], concrete(value.type, sizes))
        return arrays

    def _prepack(self, node: PrepackNode) -> int:
        """Returns the device memory that it ties up until it has run."""
        device, target = self.device, self.weights[node.target]
        uploaded = target if node.pack is None else self._room_to_pack(target)
        upload_pieces(device, node.weight.pieces(), uploaded)
        if node.pack is None:
            return 0
        run_once(device, node.pack, {node.pack.reads[0]: uploaded, node.pack.writes[0]: target}, node.sizes)
        return target.size

    def _room_to_pack(self, target: Allocation) -> Allocation:
        """A device from which weights are offloaded may be full, but for its ring."""
        if self.ring is not None and target.size <= self.ring.size:
            return self.ring.part(0, target.size)
        is_tight = self.ring is not None or target.block.on_host
        return self.device.allocate(
            target.size, on_host=is_tight and self.device.free_bytes() < 2 * target.size
        )


def release_unused(device: Device) -> None:
    """Wait for queued work, and give the driver back what only that work held."""
    device.queue.drain()
    log_of(device).replay()
    device.release_spare_memory()
