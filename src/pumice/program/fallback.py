"""Tells the user what will run on the CPU."""

import warnings

from pumice.environment import allows_fallback
from pumice.errors import UnsupportedError
from pumice.ir import Graph, ops


def announce_host_calls(graph: Graph, allowed: bool, stacklevel: int = 4) -> None:
    """Warn once about them all, or raise if they are not `allowed`."""
    lines: dict[str, dict[str, None]] = {}
    for value in graph.values:
        if isinstance(call := value.op, ops.HostCall) and call.reason:
            place = f"\n    at {value.origin.line}" if value.origin and value.origin.line else ""
            lines.setdefault(call.operator, {})[f"  {call.operator}: {call.reason}{place}"] = None
    listing = "\n".join(line for uses in lines.values() for line in list(uses)[:3])
    if lines and not (allowed and allows_fallback()):
        setting = "PUMICE_FALLBACK=0" if allowed else "fallback=False"
        raise UnsupportedError(f"These operators cannot run on the GPU, and {setting}:\n{listing}")
    if lines:
        warnings.warn(f"Pumice runs these operators in PyTorch on the CPU:\n{listing}", stacklevel=stacklevel)
