"""AOTAutograd, as a back end of `torch.compile` uses it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd as aot_autograd
from torch._functorch import partitioners
from torch._functorch._aot_autograd import graph_compile
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta
from torch._guards import TracingContext as TracingContext
from torch.fx import GraphModule
from torch.fx.node import map_arg
from torch.nn import Parameter

from pumice.pytorch.compat.patching import replaced

min_cut_rematerialization_partition = partitioners.min_cut_rematerialization_partition


def boxed(call: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Marks a function that takes its arguments as one list."""
    call._boxed_call = True  # type: ignore[attr-defined]
    return call


@contextmanager
def dense_tangents() -> Iterator[None]:
    """PyTorch 2.13 copies a gradient into its result's strides, even if they overlap as `unfold`'s do."""
    stock = MemoryFormatMeta.from_tensor

    def from_tensor(result: Tensor, *args: Any, **kwargs: Any) -> Any:
        found = stock(result, *args, **kwargs)
        if found is None or found.stride is None or torch.ops.aten.is_non_overlapping_and_dense(result):
            return found
        return MemoryFormatMeta(memory_format=torch.contiguous_format)

    with replaced(MemoryFormatMeta, "from_tensor", staticmethod(from_tensor)):
        yield


@contextmanager
def exact_integers() -> Iterator[None]:
    """PyTorch does arithmetic on Python's floats in float64 tensors, but rounds integers to float32."""
    stock = graph_compile.tensorify_python_scalars  # type: ignore[attr-defined]

    def tensorify(module: GraphModule, environment: Any, mode: Any) -> None:
        before, widened = set(module.graph.nodes), set[Any]()
        stock(module, environment, mode)
        for node in (x for x in module.graph.nodes if x not in before):
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
            if node.target is torch.ops.aten.scalar_tensor.default and isinstance(args[0], torch.SymInt):
                node.kwargs = kwargs = {"dtype": torch.float64}
            elif widened.isdisjoint(node.all_input_nodes):
                continue
            with mode:
                old, node.meta["val"] = node.meta["val"], node.target(*args, **kwargs)
            if node.meta["val"].dtype is not old.dtype:
                widened.add(node)
        module.recompile()

    with replaced(graph_compile, "tensorify_python_scalars", tensorify):
        yield


def static_inputs(module: GraphModule, examples: Sequence[Any]) -> list[bool]:
    """For each input of a Dynamo graph, whether it is one of a module's own tensors.

    AOTAutograd has their positions too, but only some of its versions count the effect tokens before them.
    """
    given = zip(module.graph.find_nodes(op="placeholder"), examples, strict=True)
    return [
        isinstance(x, Parameter) or bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))
        for node, x in given
    ]
