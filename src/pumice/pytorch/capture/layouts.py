"""Finds the inputs whose strides decide what a model means.

`contiguous` and `reshape` give a view for some strides and a copy for others. That shows once one of the two
tensors is written and the other is read. `as_strided` shows the strides themselves.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import debug_unwrap
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from pumice.pytorch.capture.size_one import skipped_sums, squeezed_sizes
from pumice.pytorch.compat.dispatcher import tree_leaves
from pumice.pytorch.fallback.host_calls import attribute_of
from pumice.pytorch.translate.registry import aten, written_arguments
from pumice.pytorch.translate.strided import STRIDED

VIEW_OR_COPY = (aten.contiguous, aten.reshape, aten.reshape_as, aten.flatten, aten.ravel)
_ALWAYS_ROW_MAJOR = (aten.contiguous, aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.embedding)
INLINE_REGIONS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


class LayoutRecorder(TorchFunctionMode):
    """Export leaves out a `contiguous` that copies nothing, and every `is_contiguous`. This keeps both."""

    def __init__(self) -> None:
        super().__init__()
        self.asked: set[StorageWeakRef] = set()
        """The memory of the tensors that the model asked `is_contiguous`."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.is_contiguous:
            self.asked |= storages(args[0])
        elif func is Tensor.contiguous and args[0].layout is torch.strided:
            # Through an alias, or the graph could not tell later uses of the result from those of the source.
            return aten.contiguous(aten.alias(args[0]), **kwargs)
        elif func is Tensor.to and _asks_for_format(kwargs):
            return func(aten.alias(args[0]), *args[1:], **kwargs)
        return func(*args, **kwargs)


class LayoutDependence(NamedTuple):
    inputs: set[str]
    """The placeholders whose strides must stay as they were traced."""
    sizes: list[Any]
    """Dynamic sizes that must stay above one: at one, a copy may be a view, or an axis be squeezed."""


def layout_dependence(module: GraphModule, asked: Set[StorageWeakRef] = frozenset()) -> LayoutDependence:
    """For a graph that still has its in-place operators. `asked` is a `LayoutRecorder`'s."""
    operands = dict(_flattened(module))
    deciding = [given[0] for node, given in operands.items() if node.target in STRIDED]
    sizes: list[Any] = squeezed_sizes(module) + skipped_sums(module)
    aliases = _Aliases(operands)
    for root, writes in aliases.writes.items():
        for fork in filter(_is_view_or_copy, aliases.of[root]):
            if aliases.tell_apart(fork, writes):
                deciding.append(source := operands[fork][0])
                was_copied = storages(source.meta["val"]) != storages(fork.meta["val"])
                sizes += source.meta["val"].shape if was_copied else []
        # As in `(x if x.is_contiguous() else x.clone()).abs_()`, whichever branch was traced.
        origin = aliases.roots[operands[root][0]] if _packet(root) is aten.clone else root
        if origin.op == "placeholder" and asked & storages(origin.meta.get("val")):
            deciding.append(origin)
    inputs = {x.name for x in _layout_sources(deciding, operands.__getitem__) if x.graph is module.graph}
    return LayoutDependence(inputs, [size for size in sizes if isinstance(size, torch.SymInt)])


class _Aliases:
    """The nodes that would share memory if each *fork*, an operator that may copy, gave a view."""

    def __init__(self, operands: Mapping[Node, list[Node]]) -> None:
        """`operands` has every node, in running order. A time is a position in that order."""
        self.roots: dict[Node, Node] = {}
        """The node that made each one's memory."""
        self.of: dict[Node, list[Node]] = {}
        self.writes: dict[Node, list[tuple[int, Node]]] = {}
        """By root, the time and the target of each."""
        self._forks: dict[Node, frozenset[Node]] = {}
        self._made: dict[Node, int] = {}
        self._last_read: dict[Node, float] = {}
        for time, (node, given) in enumerate(operands.items()):
            memory, is_fork = storages(node.meta.get("val")), _is_view_or_copy(node)
            viewed = next((x for x in given if is_fork or memory & storages(x.meta.get("val"))), None)
            self.roots[node], self._made[node] = self.roots[viewed] if viewed else node, time
            self.of.setdefault(self.roots[node], []).append(node)
            forks = self._forks[viewed] if viewed else frozenset()
            self._forks[node] = forks | {node} if is_fork else forks
            # The caller can read an input or a buffer after everything.
            self._last_read[node] = math.inf if node.op == "placeholder" and not given else time
            self._last_read |= {x: max(self._last_read[x], time) for x in given}
            for target in tree_leaves(written_arguments(node.target, node.args, node.kwargs)):
                if isinstance(target, Node):
                    self.writes.setdefault(self.roots[target], []).append((time, target))

    def tell_apart(self, fork: Node, writes: Sequence[tuple[int, Node]]) -> bool:
        """Whether one side of `fork` is written, and the other is read afterwards."""
        last_reads = {True: -math.inf, False: -math.inf}
        for alias in self.of[self.roots[fork]]:
            side = fork in self._forks[alias]
            last_reads[side] = max(last_reads[side], self._last_read[alias])
        return any(self._made[fork] < time < last_reads[fork not in self._forks[x]] for time, x in writes)


def _layout_sources(nodes: list[Node], operands_of: Callable[[Node], list[Node]]) -> set[Node]:
    """The placeholders whose strides may carry over to those of `nodes`."""
    seen, pending = set(nodes), list(nodes)
    while pending:
        node = pending.pop()
        if _packet(node) not in _ALWAYS_ROW_MAJOR and storages(node.meta.get("val")):
            pending += set(operands_of(node)) - seen
            seen.update(operands_of(node))
    return {node for node in seen if node.op == "placeholder"}


def _flattened(module: GraphModule, given: Sequence[Any] = ()) -> Iterator[tuple[Node, list[Node]]]:
    """Each node with its operands, in running order, with those of `no_grad` and `autocast` blocks inline."""
    arguments, results = iter(given), dict[Node, Sequence[Any]]()
    for node in module.graph.nodes:
        operands: Sequence[Any] = node.all_input_nodes
        if node.op == "placeholder":
            operands = [next(arguments, None)]
        elif getattr(node.target, "__name__", "") in INLINE_REGIONS:
            body = attribute_of(module, node.all_input_nodes[0])
            yield from _flattened(body, node.args[node.args.index(node.all_input_nodes[0]) + 1 :])
            results[node], operands = tree_leaves(body.graph.output_node().args[0]), []
        elif node.target is operator.getitem and node.args[0] in results:
            operands = [results[node.args[0]][node.args[1]]]
        yield node, [x for x in operands if isinstance(x, Node)]


def _is_view_or_copy(node: Node) -> bool:
    return _packet(node) in VIEW_OR_COPY or (_packet(node) is aten.to and _asks_for_format(node.kwargs))


def _asks_for_format(kwargs: Mapping[str, Any]) -> bool:
    return kwargs.get("memory_format") not in (None, torch.preserve_format)


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def storages(example: Any) -> set[StorageWeakRef]:
    tensors = [x for x in tree_leaves(example) if isinstance(x, Tensor) and x.layout is torch.strided]
    return {StorageWeakRef(debug_unwrap(x).untyped_storage()) for x in tensors}  # vmap and grad wrap theirs


def has_gaps(tensor: Tensor) -> bool:
    """Whether the elements have gaps between them, or overlap."""
    return tensor.layout is torch.strided and not aten.is_non_overlapping_and_dense(tensor)
