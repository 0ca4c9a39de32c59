"""Captures a model with `torch.export`, and runs it in eager PyTorch for comparison."""

from pumice.pytorch.capture.archives import load_exported
from pumice.pytorch.capture.export import copy_examples
from pumice.pytorch.capture.graph import capture
from pumice.pytorch.capture.reference import arrays_in, example_inputs, repeatably, run_eager, run_steps

__all__ = [
    "arrays_in",
    "capture",
    "copy_examples",
    "example_inputs",
    "load_exported",
    "repeatably",
    "run_eager",
    "run_steps",
]
