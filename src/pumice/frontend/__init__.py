"""From PyTorch to the IR, and the running of what stays in PyTorch. This package alone imports torch."""

from pumice.frontend.capture import capture
from pumice.frontend.host_calls import run_host_call
from pumice.frontend.tensors import from_array, to_array, write_into

__all__ = ["capture", "from_array", "run_host_call", "to_array", "write_into"]
