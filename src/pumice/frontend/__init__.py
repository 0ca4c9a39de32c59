"""From PyTorch to the IR. This package alone imports torch."""

from pumice.frontend.capture import capture
from pumice.frontend.tensors import from_array, to_array

__all__ = ["capture", "from_array", "to_array"]
