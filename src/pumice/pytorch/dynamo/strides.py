"""Lets a graph take and give dense "vk" tensors whose axes lie in any order, without copying them.

Programs take and give row-major tensors. So the graph is wrapped in permutations, which views undo.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from pumice.ir import Graph, Order, Value, build
from pumice.ir.indexing import inverse_order, row_major
from pumice.ir.signature import Container, InputLeaf, OutputLeaf, Signature
from pumice.ir.types import OPAQUE
from pumice.lowering.layout import natural_orders
from pumice.pytorch.compat import hooks
from pumice.pytorch.device.memory import dense_order
from pumice.spirv import Capabilities


class Permuted:
    def __init__(
        self,
        graph: Graph,
        signature: Signature,
        args: Sequence[Any],
        wanted: Mapping[int, Order | None],
        device: Capabilities,
    ) -> None:
        """Inputs are expected to lie as `args` do. `wanted` has some results' orders, or None for any."""
        self._inputs = {at: order for at in tensor_inputs(graph, signature) if (order := _order_of(args[at]))}
        graph, self.signature = _with_permuted_inputs(graph, signature, self._inputs)
        assert isinstance(signature.result, Container)
        leaves = signature.result.children
        positions = {at: leaf.position for at in wanted if isinstance(leaf := leaves[at], OutputLeaf)}
        natural = natural_orders(graph, device) if None in wanted.values() else {}
        pairs = signature.complex_outputs
        orders = {
            x: wanted[at] or (() if x in pairs else natural.get(graph.outputs[x], ()))
            for at, x in positions.items()
            if graph.outputs[x].type != OPAQUE
        }
        orders = {x: order for x, order in orders.items() if order != row_major(len(order))}
        outputs = [_permuted(x, orders[at]) if at in orders else x for at, x in enumerate(graph.outputs)]
        self.graph = Graph(graph.inputs, tuple(outputs))
        self._results = {at: inverse_order(orders[x]) for at, x in positions.items() if x in orders}
        self._opaque = {at: wanted[at] for at, x in positions.items() if graph.outputs[x].type == OPAQUE}
        """The results that PyTorch makes. The graph cannot permute them, so they are copied."""

    def arguments(self, args: Sequence[Any]) -> list[Any]:
        """One that lies otherwise than expected is still right: the program copies it."""
        return [x.permute(self._inputs[at]) if at in self._inputs else x for at, x in enumerate(args)]

    def results(self, results: list[Any]) -> list[Any]:
        for at, order in self._opaque.items():
            results[at] = with_strides(results[at], order)
        for at, order in self._results.items():
            results[at] = results[at].permute(order).detach()  # autograd forbids writing to a view
        return results


def tensor_inputs(graph: Graph, signature: Signature) -> dict[int, Value]:
    """The real tensors that the IR holds, by their positions among all the arguments."""
    leaves = ((at, x) for at, x in enumerate(signature.parameters.values()) if isinstance(x, InputLeaf))
    pairs = zip(leaves, graph.inputs, strict=True)
    return {at: x for (at, leaf), x in pairs if x.type != OPAQUE and not leaf.as_pairs}


def with_strides(result: Any, order: Order | None) -> Any:
    if order is None or order == row_major(len(order)):
        return result
    return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device).copy_(result)


def _order_of(argument: Any) -> Order | None:
    is_strided = isinstance(argument, torch.Tensor) and argument.layout is torch.strided
    if not is_strided or argument.device.type != hooks.NAME or argument.is_contiguous():
        return None
    order = dense_order(argument.shape, argument.stride())
    return None if order is None else tuple(order)


def _with_permuted_inputs(
    graph: Graph, signature: Signature, orders: Mapping[int, Order]
) -> tuple[Graph, Signature]:
    parameters, inputs, views = dict(signature.parameters), list(graph.inputs), {}
    tensors = [(at, name, x) for at, (name, x) in enumerate(parameters.items()) if isinstance(x, InputLeaf)]
    for number, (at, name, leaf) in enumerate(tensors):
        if (order := orders.get(at)) is not None:
            given = inputs[number]
            inputs[number] = Value(given.op, [], given.dtype, [given.shape[axis] for axis in order])
            inputs[number].origin = given.origin
            views[given] = _permuted(inputs[number], inverse_order(order))
            parameters[name] = replace(leaf, shape=tuple(leaf.shape[axis] for axis in order))
    return graph.with_inputs(inputs, views), replace(signature, parameters=parameters)


def _permuted(value: Value, order: Order) -> Value:
    (view := build.permute_leading(value, order)).origin = value.origin
    return view
