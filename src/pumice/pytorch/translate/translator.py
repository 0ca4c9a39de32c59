"""Walks a graph of ATen operators and builds the IR for it, with host calls for what the GPU cannot run."""

import operator
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

import pumice.pytorch.translate.operators  # noqa: F401 (fills the table)
from pumice.errors import UnsupportedError
from pumice.ir import DType, Origin, TensorType, Value, build, fill, ops
from pumice.ir.graph import ancestors, attribute, behind_views
from pumice.ir.indexing import axes
from pumice.ir.symbolic import hint
from pumice.ir.types import OPAQUE
from pumice.ir.verify import verify_values
from pumice.pytorch.compat.dispatcher import tree_leaves, without_dispatch_modes
from pumice.pytorch.compat.workarounds import bounds_a_masked_select
from pumice.pytorch.fallback.host_calls import attribute_of
from pumice.pytorch.tensors import to_array
from pumice.pytorch.translate.decompose import can_decompose, decompose_node
from pumice.pytorch.translate.host_side import ON_HOST_ONLY, HostSide
from pumice.pytorch.translate.operators.random import DRAWS, Draw
from pumice.pytorch.translate.origin import origin_of
from pumice.pytorch.translate.registry import TRANSLATIONS, aten, is_random
from pumice.pytorch.translate.sizes import SYMBOLIC, Symbols
from pumice.pytorch.translate.strided import STRIDED, StridesLostError, translate_strided
from pumice.pytorch.weights.changes import unexposed

_DEEPEST_DECOMPOSITION = 4


class Translator:
    def __init__(
        self, module: GraphModule, symbols: Symbols, dtypes: Collection[DType], depth: int = 0
    ) -> None:
        """`dtypes` are those that the device computes with. Within a decomposition, `depth` is positive."""
        self._module, self._symbols, self._dtypes, self._depth = module, symbols, dtypes, depth
        self.known: dict[Node, Any] = {}
        self.effects: list[Value] = []
        """What must be computed although nothing reads it."""
        self._host = HostSide(self.known, self.type_or_opaque)
        self._fixed = self._host.fixed
        self.read = self._host.read
        """The constants whose elements were used, rather than just passed on."""
        self.draws: dict[Node, Draw] = {}
        """The random operators that run on the GPU."""
        self._weights: dict[object, Any] = {}
        self._origin: Origin | None = None  # of the node that this graph decomposes

    def type_of(self, example: Any) -> TensorType:
        if not isinstance(example, torch.Tensor):
            raise UnsupportedError(f"it gives a {type(example).__name__} that depends on the data")
        found = self._symbols.type_of(example)
        if any(isinstance(size, int) and size >= 2**31 for size in found.shape):
            raise UnsupportedError(f"a tensor of {found} is too large: kernels count to 2^31")
        if found.dtype not in self._dtypes:
            raise UnsupportedError(f"this device cannot compute with {found.dtype}")
        return found

    def type_or_opaque(self, example: Any) -> TensorType:
        try:
            return self.type_of(example)
        except UnsupportedError:
            return OPAQUE

    def set_constant(self, node: Node, name: str, constant: Any) -> None:
        self._fixed[node], self.known[node] = constant, self._as_constant(name, constant)

    def run(self) -> None:
        """Translate every node. The placeholders must be `known`."""
        for node in self._module.graph.nodes:
            if node.op == "get_attr":
                self.set_constant(node, str(node.target), attribute_of(self._module, node))
            elif node.op == "call_function":
                self.known[node] = result = self._translate(node)
                for value in tree_leaves(result):
                    if isinstance(value, Value):
                        attribute(value, self._origin_of(node))

    def results(self) -> Iterator[tuple[Any, Any]]:
        """Each of the graph's outputs: its node, and a value, a size or a plain object."""
        for node in tree_leaves(self._module.graph.output_node().args[0]):
            result = self.known[node] if isinstance(node, Node) else node
            if isinstance(node, Node) and self._depth == 0 and not self._is_made_on_gpu(node):
                result = self._host.result(node)
            yield node, result

    def _origin_of(self, node: Node) -> Origin:
        origin, translation = self._origin or origin_of(node), TRANSLATIONS.get(node.target)
        return (
            replace(origin, keeps_precision=True) if translation and translation.keeps_precision else origin
        )

    def _is_made_on_gpu(self, node: Node) -> bool:
        result = self.known[node]
        if not isinstance(result, Value) or isinstance(node.meta.get("val"), SYMBOLIC):
            return False
        return not isinstance(behind_views(result).op, ops.HostCall)

    def _translate(self, node: Node) -> Any:
        example, inputs = node.meta.get("val"), node.all_input_nodes
        is_aten = getattr(node.target, "namespace", "") == "aten" or node.target is operator.getitem
        if is_aten and not is_random(node.target) and all(x in self._fixed for x in inputs):
            self._fixed[node] = None
        if isinstance(example, SYMBOLIC) and self._symbols.is_known(example):
            return self._symbolic(example)
        if node.target is operator.getitem and isinstance(self.known[inputs[0]], list | tuple):
            return self.known[inputs[0]][node.args[1]]
        if node.target is aten._assert_scalar.default and self._assumes(node.args[0]):
            return None
        if node.target is aten._assert_tensor_metadata.default:  # tracing has checked it
            return None
        try:
            result = self._on_gpu(node)
        except Exception as error:
            # A translation that fails for any reason has not accepted the node, and PyTorch still can.
            reason = (
                str(error) if isinstance(error, UnsupportedError) else f"translating it failed: {error!r}"
            )
            if node in self._fixed:
                with suppress(Exception):  # a call then raises it again, as PyTorch would
                    return self._as_constant(node.name, self._host.value_of(node))
                del self._fixed[node]
            if isinstance(error, StridesLostError):
                raise
            if self._depth:
                raise UnsupportedError(reason) from error
            result = self._host.call(node, reason)
        if (example is None or node.meta.get("has_effects")) and isinstance(result, Value):
            self.effects.append(result)
        return result

    def _symbolic(self, number: Any) -> Any:
        with suppress(UnsupportedError):
            if isinstance(number, torch.SymInt):
                return self._symbols.size(number)
            if isinstance(number, torch.SymFloat):
                return self._symbols.scalar(number)
        return ON_HOST_ONLY

    def _assumes(self, condition: Any) -> bool:
        """A condition on the inputs' sizes is checked before a call begins."""
        example = condition.meta["val"] if isinstance(condition, Node) else condition
        if isinstance(example, torch.SymBool) and self._symbols.is_known(example):
            self._symbols.assume(example)
            return True
        return example is True or bounds_a_masked_select(condition)

    def _on_gpu(self, node: Node) -> Any:
        example = node.meta.get("val")
        for source in node.all_input_nodes:
            given = self.known[source]
            if given is ON_HOST_ONLY or (isinstance(given, Value) and given.type == OPAQUE):
                if isinstance(source.meta.get("val"), torch.Tensor):
                    self.type_of(source.meta["val"])
                raise UnsupportedError("it takes something that only the CPU has")
        several = isinstance(example, tuple | list)
        examples = list(example) if isinstance(example, tuple | list) else [example]
        types = [None if x is None else self.type_of(x) for x in examples]
        is_empty = bool(types) and all(type is not None and 0 in type.shape for type in types)
        # Only an operator that is understood is skipped: tracing gets some others' types wrong.
        if is_empty and (
            node.target in TRANSLATIONS or node.target in STRIDED or node in self.draws or can_decompose(node)
        ):
            results: list[Any] = [None] * len(types)
        else:
            result = self._apply(node, types)
            results = list(result) if several else [result]
        results = [x if type is None else _conformed(x, type) for x, type in zip(results, types, strict=True)]
        if any(results[user.args[1]] is None and user.users for user in node.users if several):  # type: ignore[index]
            raise UnsupportedError("one of its results has no translation")
        made = ancestors((x for x in results if isinstance(x, Value)), stop=lambda x: x.origin is not None)
        verify_values(made)
        if any(value.dtype not in self._dtypes for value in made):
            raise UnsupportedError("it needs a type that this device cannot compute with")
        return results if several else results[0]

    def _apply(self, node: Node, types: Sequence[TensorType | None]) -> Any:
        if node.target in STRIDED:
            return translate_strided(node, self.known, self._symbols)
        if node.target in TRANSLATIONS:
            args, kwargs = map_arg((node.args, dict(node.kwargs)), self.known.__getitem__)
            return TRANSLATIONS[node.target](args, dict(kwargs), types)
        if node in self.draws and node.kwargs.get("generator") is None:
            return DRAWS[node.target](self.draws[node], types[0], *map_arg(node.args, self.known.__getitem__))
        if is_random(node.target):
            raise UnsupportedError("it draws random numbers; is the model in training mode?")
        if self._depth >= _DEEPEST_DECOMPOSITION:
            raise UnsupportedError("it has no translation")
        module = decompose_node(node)
        inner = Translator(module, self._symbols, self._dtypes, self._depth + 1)
        placeholders = module.graph.find_nodes(op="placeholder")
        inner._origin = self._origin_of(node)
        inner.known.update(zip(placeholders, (self.known[x] for x in node.all_input_nodes), strict=True))
        inner.run()
        self.effects += inner.effects
        results = [result for _, result in inner.results()]
        return results if isinstance(node.meta["val"], tuple | list) else results[0]

    def _as_constant(self, name: str, constant: Any) -> Any:
        """Tied weights become one constant."""
        if isinstance(constant, tuple | list):
            return [self._as_constant(name, item) for item in constant]
        if not isinstance(constant, torch.Tensor):
            return constant
        if self.type_or_opaque(constant) == OPAQUE:
            return ON_HOST_ONLY
        with without_dispatch_modes():
            key = (constant.data_ptr(), constant.dtype, constant.shape, constant.stride())
            if key not in self._weights:
                self._weights[key] = build.constant(name, to_array(unexposed(constant)))
        return self._weights[key]


def _conformed(value: Value | None, type: TensorType) -> Value | None:
    """`value` with the type that PyTorch gives this result, and its shape in PyTorch's terms."""
    if 0 in type.shape:
        return fill(0, type.dtype, type.shape)
    if value is None:
        return None
    if value.shape != type.shape:
        assert list(map(hint, value.shape)) == list(map(hint, type.shape)), f"made {value.type}, not {type}"
        value = Value(ops.View(axes(type.shape)), [value], value.dtype, type.shape)
    return value.to(type.dtype)
