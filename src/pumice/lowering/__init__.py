"""From the portable graph to a compute graph for one device."""

from pumice.lowering.lower import Resident, lower

__all__ = ["Resident", "lower"]
