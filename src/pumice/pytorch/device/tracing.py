"""One call of one operator as a graph, for the "vk" device."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from pumice.errors import UnsupportedError
from pumice.ir import DType, Graph, Value, ops
from pumice.ir.signature import OutputLeaf
from pumice.pytorch.compat.dispatcher import TreeSpec, is_mutating, pytree
from pumice.pytorch.compat.fake_tracing import FakeTensorMode, ShapeEnv, enable_python_dispatcher, make_fx
from pumice.pytorch.compat.workarounds import mended_tracing, tracing_lock
from pumice.pytorch.translate.boundary import Boundary
from pumice.pytorch.translate.decompose import cached_core_decompositions
from pumice.pytorch.translate.sizes import Symbols

_tracer = ThreadPoolExecutor(1, "pumice-trace")
"""It must last: in a CUDA build without a GPU, fake mode keeps a pointer into the thread that enters it."""
TensorLayout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
"""A tensor's shape, strides and type."""


@dataclass(frozen=True)
class TracedCall:
    graph: Graph
    """Its inputs are the tensors, and then a seed if it is `seeded`. Its outputs are only its checks."""
    results: list[tuple[Value, TensorLayout] | None]
    structure: TreeSpec
    seeded: bool


def trace_call(
    function: Callable[..., Any], layouts: Sequence[TensorLayout], dtypes: Collection[DType]
) -> TracedCall:
    """Raises UnsupportedError, with the reason, unless all of `function` can run on the GPU."""
    # Within a kernel, the calling thread's dispatch keys and modes are set in ways that mislead tracing.
    with tracing_lock:  # taken here, as this thread may hold it already
        return _tracer.submit(_trace, function, layouts, dtypes).result()


@mended_tracing()
def _trace(
    function: Callable[..., Any], layouts: Sequence[TensorLayout], dtypes: Collection[DType]
) -> TracedCall:
    found: list[TreeSpec] = []

    def flat(*tensors: torch.Tensor) -> list[Any]:
        leaves, structure = pytree.tree_flatten(function(*tensors))
        found.append(structure)
        return leaves

    try:
        with (
            FakeTensorMode(shape_env=ShapeEnv()),
            enable_python_dispatcher(),
            torch.no_grad(),
        ):
            examples = [torch.empty_strided(*layout[:2], dtype=layout[2], device="cpu") for layout in layouts]
            eagers = flat(*examples)
            module = make_fx(torch.func.functionalize(flat), cached_core_decompositions())(*examples)
            if _writes(module):  # a decomposition did
                module = make_fx(torch.func.functionalize(module), cached_core_decompositions())(*examples)
    except Exception as error:
        if any(word in type(error).__name__ for word in ("Unbacked", "DynamicOutputShape", "DataDependent")):
            raise UnsupportedError("a size depends on the data") from error
        raise UnsupportedError(f"PyTorch cannot trace it: {repr(error)[:200]}") from error
    boundary = Boundary(module, Symbols({}), dtypes)
    for node in boundary.placeholders:
        boundary.add_argument(node)
    seeded = boundary.add_seed(anywhere=True)
    boundary.translator.run()
    leaves = [boundary.add_result(*pair) for pair in boundary.translator.results()]
    graph = boundary.graph()
    if calls := [x.op for x in graph.values if isinstance(x.op, ops.HostCall)]:
        raise UnsupportedError(next((call.reason for call in calls if call.reason), "it needs the CPU"))
    if any(
        not isinstance(leaf, OutputLeaf) and x is not None for leaf, x in zip(leaves, eagers, strict=True)
    ):
        raise UnsupportedError("it gives something else than tensors")
    results = [
        (graph.outputs[leaf.position], (tuple(x.shape), x.stride(), x.dtype))
        if isinstance(leaf, OutputLeaf) and x is not None
        else None
        for leaf, x in zip(leaves, eagers, strict=True)
    ]
    return TracedCall(Graph(graph.inputs, tuple(boundary.translator.effects)), results, found[0], seeded)


def _writes(module: torch.fx.GraphModule) -> bool:
    return any(is_mutating(node.target) for node in module.graph.nodes)
