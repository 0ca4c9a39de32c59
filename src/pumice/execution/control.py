"""Runs branches and loops, and reads sizes. Only what decides comes to the host."""

from collections.abc import Callable, Sequence
from typing import Any

from pumice.errors import InputError
from pumice.ir import Array, Graph, control
from pumice.ir.symbolic import Sizes, evaluate
from pumice.runtime.taint import log_of
from pumice.runtime.transfer import download, upload
from pumice.vulkan import Allocation, Device, Transfer

RunGraph = Callable[[Graph, Sequence[Any]], list[Any]]


def read_size(op: control.ReadSize, number: Array) -> int:
    """Kernels were made for the symbol's range."""
    size, low, high = int(number), op.symbol.low, min(op.symbol.high, 2**31 - 1)
    if not low <= size <= high:
        raise InputError(f"a size that depends on the data is {size}, but must be from {low} to {high}")
    return size


def run_control(
    op: control.Control, given: list[Any], sizes: Sizes, device: Device, run: RunGraph
) -> list[Any]:
    if isinstance(op, control.Cond):
        return run(op.graphs[0 if given[0] else 1], given[1:])
    given = [_on_device(device, x) for x in given]
    if isinstance(op, control.ForLoop):
        return _run_for_loop(op, given, sizes, device, run)
    condition, body = op.graphs
    while True:
        goes_on = _on_device(device, run(condition, given)[0])
        if not download(device, goes_on, condition.outputs[0].type):
            return given
        given[: op.results] = run(body, given)[: op.results]


def _run_for_loop(
    op: control.ForLoop, given: list[Any], sizes: Sizes, device: Device, run: RunGraph
) -> list[Any]:
    """Nothing waits: all its steps are queued."""
    (body,), count = op.graphs, evaluate(op.count, sizes)
    steps = [evaluate(x.type.nbytes, sizes) for x in body.outputs[op.carried : op.results]]
    stacks = [device.allocate(count * nbytes) for nbytes in steps]
    for number in range(count):
        results = run(body, given)
        given[: op.carried] = results[: op.carried]
        for stack, nbytes, result in zip(stacks, steps, results[op.carried :], strict=False):
            if nbytes:
                held = _on_device(device, result)
                ticket = device.run([Transfer(held.span(0, nbytes), stack.span(number * nbytes, nbytes))])
                log_of(device).add(ticket, [stack, held], changed=[0])
    return [*given[: op.carried], *stacks]


def _on_device(device: Device, tensor: Array | Allocation) -> Allocation:
    if isinstance(tensor, Allocation):
        return tensor
    upload(device, tensor, (memory := device.allocate(tensor.nbytes)).span())
    return memory
