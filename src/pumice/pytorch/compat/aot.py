"""AOTAutograd, as a back end of `torch.compile` uses it."""

from collections.abc import Callable
from typing import Any

from torch._dynamo.backends.common import aot_autograd as aot_autograd
from torch._functorch import partitioners
from torch._guards import TracingContext as TracingContext

min_cut_rematerialization_partition = partitioners.min_cut_rematerialization_partition


def boxed(call: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Marks a function that takes its arguments as one list."""
    call._boxed_call = True  # type: ignore[attr-defined]
    return call
