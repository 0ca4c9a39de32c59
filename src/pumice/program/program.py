"""A compiled model."""

from collections.abc import Mapping, Sequence
from typing import Any

from pumice.ir import Graph
from pumice.ir.signature import Container, FixedLeaf, Signature, TensorLeaf, Tree
from pumice.ir.symbolic import Symbol, evaluate, leaves
from pumice.program.arguments import Arguments
from pumice.program.report import Report
from pumice.program.tensor import Tensor
from pumice.runtime import ComputeGraph, NodeKind


class Program:
    """Call it as you would the model. Made by `pumice.compile`.

    Results are `pumice.Tensor`s if any argument is one, else PyTorch tensors if any is, else NumPy arrays.
    """

    def __init__(self, graph: Graph, signature: Signature, compute: ComputeGraph) -> None:
        self._graph, self._signature, self._compute = graph, signature, compute
        self._input_types = [value.type for value in graph.inputs]
        symbols = (leaf for type in self._input_types for size in type.shape for leaf in leaves(size))
        recording = compute.recording({leaf.name: leaf.hint for leaf in symbols if isinstance(leaf, Symbol)})
        self._report = Report(
            device=compute.device.info.name,
            cpu_ops=[],
            partitions=1,
            dispatches=len(recording.nodes),
            copies=sum(node.kind is NodeKind.COPY for node in compute.execute_nodes),
            weight_bytes=sum(memory.size for memory in compute.weights.values()),
            activation_bytes=recording.plan.arena_bytes,
        )

    @property
    def report(self) -> Report:
        return self._report

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        compute = self._compute
        call = Arguments(self._signature, self._input_types, compute.device, args, kwargs)
        results: Sequence[Any]
        if call.has_device_tensor:
            memories = compute.execute_on_device(call.inputs, call.sizes)
            results = [
                Tensor(compute.device, x.dtype, tuple(evaluate(size, call.sizes) for size in x.shape), memory)
                for x, memory in zip(self._graph.outputs, memories, strict=True)
            ]
        else:
            results = compute.execute(call.inputs, call.sizes)
            if call.has_torch_tensor or not call.inputs:
                from pumice import frontend

                results = [frontend.from_array(array) for array in results]
        return _assemble(self._signature.result, results, call.sizes)

    def __repr__(self) -> str:
        return f"<pumice.Program({', '.join(self._signature.parameters)}) on {self._report.device}>"


def _assemble(tree: Tree, tensors: Sequence[Any], sizes: Mapping[str, int]) -> Any:
    if isinstance(tree, TensorLeaf):
        return tensors[tree.position]
    if isinstance(tree, Container):
        return tree.join([_assemble(child, tensors, sizes) for child in tree.children.values()])
    return tree.value if isinstance(tree, FixedLeaf) else evaluate(tree.size, sizes)
