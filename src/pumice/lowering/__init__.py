"""From the portable graph to a compute graph for one device."""

from pumice.lowering.lower import lower

__all__ = ["lower"]
