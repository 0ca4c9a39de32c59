"""AOTAutograd, as a back end of `torch.compile` uses it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd as aot_autograd
from torch._functorch import partitioners
from torch._guards import TracingContext as TracingContext
from torch.fx import GraphModule
from torch.nn import Parameter

min_cut_rematerialization_partition = partitioners.min_cut_rematerialization_partition


def boxed(call: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Marks a function that takes its arguments as one list."""
    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def static_inputs(module: GraphModule, examples: Sequence[Any]) -> list[bool]:
    """For each input of a Dynamo graph, whether it is one of a module's own tensors.

    AOTAutograd has their positions too, but only some of its versions count the effect tokens before them.
    """
    given = zip(module.graph.find_nodes(op="placeholder"), examples, strict=True)
    return [
        isinstance(x, Parameter) or bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))
        for node, x in given
    ]
