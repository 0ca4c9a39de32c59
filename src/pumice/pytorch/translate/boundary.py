"""A translated graph's inputs and outputs, which `torch.export` and `torch.compile` describe alike."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pumice.errors import UnsupportedError
from pumice.ir import DType, Expr, Graph, Origin, Value, ops
from pumice.ir.graph import attribute
from pumice.ir.signature import FixedLeaf, InputLeaf, OutputLeaf, SizeLeaf, Tree
from pumice.ir.symbolic import product
from pumice.pytorch.compat.dispatcher import tree_leaves
from pumice.pytorch.translate.clones import drop_clones
from pumice.pytorch.translate.complex_numbers import Complex, ComplexType
from pumice.pytorch.translate.operators.random import DRAWS, Rng
from pumice.pytorch.translate.origin import origin_of
from pumice.pytorch.translate.registry import aten
from pumice.pytorch.translate.sizes import SYMBOLIC, Symbols
from pumice.pytorch.translate.translator import Translator


class Boundary:
    def __init__(self, module: GraphModule, symbols: Symbols, dtypes: Collection[DType]) -> None:
        _unwrap_effects(module)
        _drop_offset_checks(module)
        drop_clones(module.graph)
        self.symbols, self.translator = symbols, Translator(module, symbols, dtypes)
        self.placeholders: list[Node] = list(module.graph.find_nodes(op="placeholder"))
        self.graph_nodes = module.graph.nodes
        self.inputs: dict[Any, Value] = {}
        self.outputs: dict[object, Value] = {}

    def add_argument(self, node: Node, keeps_strides: bool = False) -> Tree:
        """With `keeps_strides`, a call must bring a tensor that is laid out as the example is."""
        example, known = node.meta["val"], self.translator.known
        if not isinstance(example, torch.Tensor | torch.SymInt):
            known[node] = example
            return FixedLeaf(example)
        self.symbols.declare(example)
        if isinstance(example, torch.SymInt):
            known[node] = self.symbols.size(example)
            return SizeLeaf(known[node])
        if example.layout != torch.strided:
            raise UnsupportedError(f"the argument {node.name} is a {example.layout} tensor; pass a dense one")
        type = self.translator.type_or_opaque(example, or_complex=True)
        as_pairs = isinstance(type, ComplexType)
        given = self.inputs[node] = Value(ops.Input(node.name), [], type.dtype, type.shape + (2,) * as_pairs)
        given.origin, known[node] = origin_of(node), Complex.from_pairs(given) if as_pairs else given
        shape = tuple(map(self.symbols.size, example.shape))
        leaf = InputLeaf(str(example.dtype).removeprefix("torch."), shape, as_pairs=as_pairs)
        if not keeps_strides:
            return leaf
        strides = self.symbols.strides(example)
        steps = zip(shape, strides, (product(shape[at + 1 :]) for at in range(len(shape))), strict=True)
        if all(size == 1 or own == dense for size, own, dense in steps):
            return replace(leaf, contiguous=True)
        return replace(leaf, strides=strides)

    def add_seed(self, anywhere: bool = False) -> bool:
        """If the graph draws numbers for "vk" tensors, or `anywhere`, it gets a seed as its last input."""
        nodes = [x for x in self.graph_nodes if x.target in DRAWS and (anywhere or is_on_vk(x))]
        if nodes:
            seed = self.inputs[None] = Value(ops.Input("seed"), [], DType.INT32, [2])
            seed.origin, self.translator.draws = Origin("seed"), dict.fromkeys(nodes, Rng(seed))
        return bool(nodes)

    def add_result(self, node: Any, result: Any) -> Tree:
        """A node that is returned twice is one output, as it is one tensor in PyTorch."""
        if as_pairs := isinstance(result, Complex):
            attribute(result := result.pairs(), replace(origin_of(node), keeps_precision=True))
        if not isinstance(result, Value):
            return SizeLeaf(result) if isinstance(result, Expr) else FixedLeaf(result)
        self.outputs.setdefault(node, result)
        return OutputLeaf(
            list(self.outputs).index(node), str(getattr(node.meta["val"], "device", "cpu")), as_pairs
        )

    def graph(self) -> Graph:
        return Graph(tuple(self.inputs.values()), (*self.outputs.values(), *self.translator.effects))


def is_on_vk(node: Node) -> bool:
    return any(
        getattr(getattr(x, "device", None), "type", "") == "vk" for x in tree_leaves(node.meta.get("val"))
    )


def _unwrap_effects(module: GraphModule) -> None:
    """`with_effects(token, operator, ...)` only keeps a call alive, which `has_effects` does here."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
        token, operator, *args = node.args
        with graph.inserting_before(node):
            call = graph.call_function(operator, tuple(args), node.kwargs)
        results = node.meta["val"][1:]
        call.meta = node.meta | {"val": results[0] if len(results) == 1 else results, "has_effects": True}
        for user in list(node.users):
            position = user.args[1]
            if position > 0 and len(results) > 1:
                user.args = (call, position - 1)
            else:
                user.replace_all_uses_with(call if position else token)
                graph.erase_node(user)
        graph.erase_node(node)


def _drop_offset_checks(module: GraphModule) -> None:
    """Export asserts where a slice with bounds from the data lies in its storage. The IR has no storages."""
    for offset in module.graph.find_nodes(op="call_function", target=aten.sym_storage_offset.default):
        found = [offset]
        for node in found:
            found += [x for x in node.users if x not in found]
        if all(
            x.target is aten._assert_scalar.default or isinstance(x.meta.get("val"), SYMBOLIC) for x in found
        ):
            for node in sorted(found, reverse=True):
                module.graph.erase_node(node)
