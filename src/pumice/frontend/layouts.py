"""Finds the inputs whose strides decide what a model means.

`contiguous` and `reshape` give a view for some strides and a copy for others. That shows once one of the two
tensors is written and the other is read. `as_strided` shows the strides themselves.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from pumice.frontend.host_calls import attribute_of
from pumice.frontend.registry import aten, written_arguments
from pumice.frontend.strided import STRIDED

_VIEW_OR_COPY = (aten.contiguous, aten.reshape, aten.reshape_as, aten.flatten, aten.ravel)
_ALWAYS_ROW_MAJOR = (aten.contiguous, aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.embedding)
_INLINE_REGIONS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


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
            self.asked |= _storages(args[0])
        elif func is Tensor.contiguous and args[0].layout is torch.strided:
            # Through an alias, or the graph could not tell later uses of the result from those of the source.
            return aten.contiguous(aten.alias(args[0]), **kwargs)
        elif func is Tensor.to and _asks_for_format(kwargs):
            return func(aten.alias(args[0]), *args[1:], **kwargs)
        return func(*args, **kwargs)

    @contextmanager
    def watching(self, module: torch.nn.Module) -> Iterator[None]:
        """Active only while `module` runs: export's own questions about strides are not the model's."""
        with ExitStack() as running:

            def start(*_: object) -> None:
                running.enter_context(self)

            with (
                module.register_forward_pre_hook(start),
                module.register_forward_hook(lambda *_: running.close(), always_call=True),
            ):
                yield


class LayoutDependence(NamedTuple):
    inputs: set[str]
    """The placeholders whose strides must stay as they were traced."""
    sizes: list[Any]
    """Dynamic sizes that must stay above one: at one, a tensor that was copied may be viewed instead."""


def layout_dependence(module: GraphModule, asked: Set[StorageWeakRef] = frozenset()) -> LayoutDependence:
    """For a graph that still has its in-place operators. `asked` is a `LayoutRecorder`'s."""
    sources = dict(_flattened(module))
    position = {node: at for at, node in enumerate(sources)}
    paths: dict[Node, tuple[Node, ...]] = {}  # from the node that made the memory, through each view
    last_reads: dict[Node, int] = {}
    writes: list[tuple[int, Node]] = []
    for node, operands in sources.items():
        memory = _storages(node.meta.get("val"))
        viewed = [x for x in operands if memory & _storages(x.meta.get("val"))]
        viewed = operands[:1] if _is_view_or_copy(node) else viewed
        paths[node] = (*paths[viewed[0]], node) if viewed else (node,)
        last_reads |= dict.fromkeys(operands, position[node])
        targets = tree_leaves(written_arguments(node.target, node.args, node.kwargs))
        writes += [(position[node], x) for x in targets if isinstance(x, Node)]
    families: dict[Node, list[Node]] = {}
    for node, path in paths.items():
        families.setdefault(path[0], []).append(node)

    def shows(fork: Node, written: Node, time: int) -> bool:
        """Whether the model or its caller reads the other side of `fork` after the write."""
        others = [x for x in families[paths[fork][0]] if (fork in paths[x]) != (fork in paths[written])]
        return any((x.op == "placeholder" and not sources[x]) or last_reads.get(x, 0) > time for x in others)

    deciding = [operands[0] for node, operands in sources.items() if node.target in STRIDED]
    sizes: list[Any] = []
    for time, written in writes:
        root = paths[written][0]
        for fork in families[root]:
            if _is_view_or_copy(fork) and position[fork] < time and shows(fork, written, time):
                deciding.append(sources[fork][0])
                before, after = sources[fork][0].meta["val"], fork.meta["val"]
                sizes += before.shape if _storages(before) != _storages(after) else []
        # As in `(x if x.is_contiguous() else x.clone()).abs_()`, whichever branch was traced.
        origin = paths[sources[root][0]][0] if _packet(root) is aten.clone else root
        if origin.op == "placeholder" and asked & _storages(origin.meta.get("val")):
            deciding.append(origin)
    inputs = {x.name for x in _layout_sources(deciding, sources.__getitem__) if x.graph is module.graph}
    return LayoutDependence(inputs, [size for size in sizes if isinstance(size, torch.SymInt)])


def _layout_sources(nodes: list[Node], operands_of: Callable[[Node], list[Node]]) -> set[Node]:
    """The placeholders whose strides may carry over to those of `nodes`."""
    seen, pending = set(nodes), list(nodes)
    while pending:
        node = pending.pop()
        if _packet(node) not in _ALWAYS_ROW_MAJOR and _storages(node.meta.get("val")):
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
        elif getattr(node.target, "__name__", "") in _INLINE_REGIONS:
            body = attribute_of(module, node.all_input_nodes[0])
            yield from _flattened(body, node.args[node.args.index(node.all_input_nodes[0]) + 1 :])
            results[node], operands = tree_leaves(body.graph.output_node().args[0]), []
        elif node.target is operator.getitem and node.args[0] in results:
            operands = [results[node.args[0]][node.args[1]]]
        yield node, [x for x in operands if isinstance(x, Node)]


def _is_view_or_copy(node: Node) -> bool:
    return _packet(node) in _VIEW_OR_COPY or (_packet(node) is aten.to and _asks_for_format(node.kwargs))


def _asks_for_format(kwargs: Mapping[str, Any]) -> bool:
    return kwargs.get("memory_format") not in (None, torch.preserve_format)


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _storages(example: Any) -> set[StorageWeakRef]:
    tensors = [x for x in tree_leaves(example) if isinstance(x, Tensor) and x.layout is torch.strided]
    return {StorageWeakRef(x.untyped_storage()) for x in tensors}
