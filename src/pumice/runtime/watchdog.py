"""Cuts long work into several submits: desktops reset a GPU that stays on one for two seconds."""

import math
from collections.abc import Iterator, Sequence

from pumice.ir.symbolic import evaluate
from pumice.runtime.nodes import ExecuteNode, Sizes
from pumice.vulkan import Device, Dispatch

SUBMIT_SECONDS = 0.5
# Rates that the slowest of each kind should reach: for each core of a discrete GPU, and for any other device.
_CORE_FLOPS, _CORE_BYTES = 25e9, 2e9
_OTHER_FLOPS, _OTHER_BYTES = 20e9, 4e9


def submits_for(node: ExecuteNode, sizes: Sizes, device: Device) -> float:
    """How much of a submit's time the node may take."""
    cores, is_discrete = device.capabilities.cores, device.info.kind == "discrete"
    flops, bandwidth = (
        (cores * _CORE_FLOPS, cores * _CORE_BYTES) if is_discrete else (_OTHER_FLOPS, _OTHER_BYTES)
    )
    traffic = sum(evaluate(x, sizes) for x in node.traffic)
    return (evaluate(node.flops, sizes) / flops + traffic / bandwidth) / SUBMIT_SECONDS


def batches(work: Sequence[tuple[Dispatch, float]]) -> list[list[tuple[int, Dispatch]]]:
    """Each dispatch comes with its `submits_for`, and leaves, perhaps in parts, with its place in `work`."""
    made: list[list[tuple[int, Dispatch]]] = [[]]
    filled = 0.0
    for place, (dispatch, cost) in enumerate(work):
        for part in _parts(dispatch, math.ceil(cost)):
            share = cost * math.prod(part.grid) / math.prod(dispatch.grid)
            if made[-1] and filled + share > 1:
                made.append([])
                filled = 0
            made[-1].append((place, part))
            filled += share
    return made


def _parts(dispatch: Dispatch, count: int) -> Iterator[Dispatch]:
    if count <= 1:
        yield dispatch
        return
    groups = math.prod(dispatch.grid)
    step = min(max(groups // count, 1), dispatch.grid[0])
    for first in range(0, groups, step):
        yield dispatch._replace(grid=(min(step, groups - first), 1), first_group=first)
