"""Keeps loops short on drivers that stop them after a number of iterations."""

from pumice.ir import Size
from pumice.ir.size_classes import surely_at_most
from pumice.ir.symbolic import ceil_div, minimum
from pumice.spirv import Capabilities


def short_chunks(length: Size, device: Capabilities) -> tuple[Size, Size] | None:
    """How many chunks to cut a loop into, and their length. None for a static one, which a kernel unrolls."""
    longest = device.longest_loop
    if longest is None or isinstance(length, int) or surely_at_most(length, longest):
        return None
    return ceil_div(length, longest), minimum(length, longest)
