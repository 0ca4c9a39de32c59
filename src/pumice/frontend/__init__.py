"""From PyTorch to the IR, and the running of what stays in PyTorch. This package alone imports torch."""

from pumice.frontend.archives import load_exported
from pumice.frontend.capture import capture
from pumice.frontend.export import copy_examples
from pumice.frontend.host_calls import run_host_call
from pumice.frontend.reference import arrays_in, example_inputs, repeatably, run_eager, run_steps
from pumice.frontend.tensors import from_array, to_array, write_into

__all__ = [
    "arrays_in",
    "capture",
    "copy_examples",
    "example_inputs",
    "from_array",
    "load_exported",
    "repeatably",
    "run_eager",
    "run_host_call",
    "run_steps",
    "to_array",
    "write_into",
]
