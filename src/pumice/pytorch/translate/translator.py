"""Walks a graph of ATen operators and builds the IR for it, with host calls for what the GPU cannot run."""

import operator
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from pumice.errors import UnsupportedError
from pumice.ir import (
    DType,
    Origin,
    TensorType,
    Value,
    build,
    ops,
)
from pumice.ir.graph import ancestors, attribute, behind_views
from pumice.ir.types import OPAQUE
from pumice.ir.verify import verify_values
from pumice.pytorch.compat.dispatcher import HigherOrderOperator, tree_leaves, without_dispatch_modes
from pumice.pytorch.fallback.host_calls import attribute_of
from pumice.pytorch.tensors import to_array
from pumice.pytorch.translate.complex_numbers import Complex, ComplexType
from pumice.pytorch.translate.conforming import Conforming
from pumice.pytorch.translate.control_flow import CONTROL_FLOW
from pumice.pytorch.translate.decompose import can_decompose, decompose_node, own_decomposition
from pumice.pytorch.translate.host_side import ON_HOST_ONLY, HostSide
from pumice.pytorch.translate.operators.random import DRAWS, Draw
from pumice.pytorch.translate.origin import origin_of
from pumice.pytorch.translate.registry import COMPLEX_TRANSLATIONS, TRANSLATIONS, aten, is_random
from pumice.pytorch.translate.sizes import SYMBOLIC, Symbols, hint_of, magnifies_rounding
from pumice.pytorch.translate.strided import STRIDED, StridesLostError, translate_strided
from pumice.pytorch.weights.changes import unexposed

_DEEPEST_DECOMPOSITION = 6
_READS = (aten._local_scalar_dense.default, aten.item.default, torch.ops.pumice.read_size.default)


class Translator:
    def __init__(
        self, module: GraphModule, symbols: Symbols, dtypes: Collection[DType], depth: int = 0
    ) -> None:
        """`dtypes` are those that the device computes with. Within a decomposition, `depth` is positive."""
        self._module, self._symbols, self._dtypes, self._depth = module, symbols, dtypes, depth
        self.known: dict[Node, Any] = {}
        self.effects: list[Value] = []
        """What must be computed although nothing reads it."""
        self._conforming = Conforming(symbols, self.effects)
        self._host = HostSide(self.known, self.type_or_opaque)
        self._fixed = self._host.fixed
        self.read = self._host.read
        """The constants whose elements were used, rather than just passed on."""
        self.draws: dict[Node, Draw] = {}
        """The random operators that run on the GPU."""
        self._weights: dict[object, Any] = {}
        self._origin: Origin | None = None  # of the node that this graph decomposes

    def type_of(self, example: Any, or_complex: bool = True) -> TensorType:
        if not isinstance(example, torch.Tensor):
            raise UnsupportedError(f"it gives a {type(example).__name__} that depends on the data")
        found = self._symbols.type_of(example)
        if isinstance(found, ComplexType) and not or_complex:
            raise UnsupportedError(f"the GPU has no tensors of {example.dtype}")
        if any(isinstance(size, int) and size >= 2**31 for size in found.shape):
            raise UnsupportedError(f"a tensor of {found} is too large: kernels count to 2^31")
        if found.dtype not in self._dtypes:
            raise UnsupportedError(f"this device cannot compute with {found.dtype}")
        return found

    def type_or_opaque(self, example: Any, or_complex: bool = False) -> TensorType:
        try:
            return self.type_of(example, or_complex)
        except UnsupportedError:
            return OPAQUE

    def set_constant(self, node: Node, name: str, constant: Any) -> None:
        self._fixed[node], self.known[node] = constant, self._as_constant(name, constant)
        if isinstance(self.known[node], Complex):  # it has become another weight than the model's
            self.read.add(node)

    def run(self) -> None:
        """Translate every node. The placeholders must be `known`."""
        for node in self._module.graph.nodes:
            if node.op == "get_attr":
                self.set_constant(node, str(node.target), attribute_of(self._module, node))
            elif node.op == "call_function":
                self.known[node] = result = self._translate(node)
                for value in _values_in(result):
                    attribute(value, self._origin_of(node))

    def results(self) -> Iterator[tuple[Any, Any]]:
        """Each of the graph's outputs: its node, and a value, a size or a plain object."""
        for node in tree_leaves(self._module.graph.output_node().args[0]):
            result = self.known[node] if isinstance(node, Node) else node
            if isinstance(node, Node) and self._depth == 0 and not self._is_made_on_gpu(node):
                result = self._host.result(node)
            yield node, result

    def _origin_of(self, node: Node) -> Origin:
        origin = self._origin or origin_of(node)
        return replace(origin, keeps_precision=True) if _keeps_precision(node) else origin

    def _is_made_on_gpu(self, node: Node) -> bool:
        result = self.known[node]
        if isinstance(result, Complex):
            return True
        if not isinstance(result, Value) or isinstance(node.meta.get("val"), SYMBOLIC):
            return False
        return not isinstance(behind_views(result).op, ops.HostCall)

    def _translate(self, node: Node) -> Any:
        example, inputs = node.meta.get("val"), node.all_input_nodes
        is_aten = getattr(node.target, "namespace", "") == "aten" or node.target is operator.getitem
        if is_aten and not is_random(node.target) and all(x in self._fixed for x in inputs):
            self._fixed[node] = None
        if node.target in _READS and self._is_size(node):
            return self._conforming.size(self.known[inputs[0]], node.meta["val"])
        if isinstance(example, SYMBOLIC) and self._symbols.is_known(example):
            return self._symbolic(example)
        if node.target is operator.getitem and isinstance(self.known[inputs[0]], list | tuple):
            return self.known[inputs[0]][node.args[1]]
        if node.target is aten._assert_scalar.default and self._conforming.assumes(node.args[0]):
            return None
        if node.target is aten._assert_tensor_metadata.default:  # tracing has checked it
            return None
        if node in self._fixed and inputs and (_keeps_precision(node) or own_decomposition(node)):
            with suppress(Exception):  # the passes could not fold all of its steps
                return self._as_constant(node.name, self._host.value_of(node))
        sizes, effects = len(self._symbols.from_data), len(self.effects)
        try:
            result = self._on_gpu(node)
        except Exception as error:
            self._symbols.forget(sizes)
            del self.effects[effects:]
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

    def _is_size(self, node: Node) -> bool:
        """Whether to read an element as a size. Any other integer may need 64 bits, and stays PyTorch's."""
        source = self.known[node.all_input_nodes[0]]
        is_integer = isinstance(source, Value) and source.type != OPAQUE and source.dtype.is_integer
        is_symbolic = isinstance(node.meta.get("val"), torch.SymInt)
        return is_integer and is_symbolic and (self._depth > 0 or self._has_sizes_from_data)

    @cached_property
    def _has_sizes_from_data(self) -> bool:
        examples = tree_leaves([x.meta.get("val") for x in self._module.graph.nodes])
        return any(hint_of(size) is None for x in examples if isinstance(x, torch.Tensor) for size in x.shape)

    def _symbolic(self, number: Any) -> Any:
        with suppress(UnsupportedError):
            if isinstance(number, torch.SymInt):
                return self._symbols.size(number)
            if isinstance(number, torch.SymFloat) and (
                DType.FLOAT64 in self._dtypes or not magnifies_rounding(number)
            ):
                return self._symbols.scalar(number)
        return ON_HOST_ONLY

    def _operand(self, source: Node, takes_functions: bool) -> Any:
        given, example = self.known[source], source.meta.get("val")
        if takes_functions and isinstance(example, torch.SymBool) and self._symbols.is_known(example):
            return self._symbols.truth(example)
        if given is ON_HOST_ONLY and isinstance(example, torch.SymFloat) and not self._depth:
            return self._host.as_float32(source)
        if given is ON_HOST_ONLY or (isinstance(given, Value) and given.type == OPAQUE):
            if isinstance(example, torch.Tensor) and isinstance(type := self.type_of(example), ComplexType):
                return self._host.as_complex(source, type)
            raise UnsupportedError("it takes something that only the CPU has")
        return given

    def _on_gpu(self, node: Node) -> Any:
        example, is_control = node.meta.get("val"), _control_flow_of(node) is not None
        operands = {x: self._operand(x, is_control) for x in node.all_input_nodes}
        operands |= self._in_float64(node, operands)
        several = isinstance(example, tuple | list)
        examples = list(example) if isinstance(example, tuple | list) else [example]
        finds_sizes = is_control or own_decomposition(node) or node.target is aten.slice.Tensor
        is_open = finds_sizes and not all(map(self._has_known_size, examples))
        types = [None if x is None or is_open else self.type_of(x) for x in examples]
        is_empty = bool(types) and all(type is not None and 0 in type.shape for type in types)
        # Only an operator that is understood is skipped: tracing gets some others' types wrong.
        if is_empty and (
            node.target in _table_for(node)
            or node.target in STRIDED
            or node in self.draws
            or can_decompose(node)
        ):
            results: list[Any] = [None] * len(types)
        else:
            result = self._apply(node, operands, types)
            results = list(result) if several else [result]
        results = [self._as_traced(*pair) for pair in zip(results, examples, strict=True)]
        if any(results[user.args[1]] is None and user.users for user in node.users if several):  # type: ignore[index]
            raise UnsupportedError("one of its results has no translation")
        made = ancestors(_values_in(results), stop=lambda x: x.origin is not None)
        verify_values(made)
        if any(value.dtype not in self._dtypes for value in made):
            raise UnsupportedError("it needs a type that this device cannot compute with")
        return results if several else results[0]

    def _in_float64(self, node: Node, operands: dict[Node, Any]) -> dict[Node, Value]:
        """Floats that follow from sizes are rounded to float32, unless the node needs more digits."""
        floats = [x for x in operands if isinstance(x.meta.get("val"), torch.SymFloat)]
        if not (floats and _outgrows_float32(node)):
            return {}
        known = (x for x in floats if self._symbols.is_known(x.meta["val"]))
        return {x: self._symbols.scalar(x.meta["val"], DType.FLOAT64) for x in known}

    def _has_known_size(self, example: Any) -> bool:
        sizes = example.shape if isinstance(example, torch.Tensor) else ()
        return not isinstance(example, int | torch.SymInt) and all(
            isinstance(x, int) or self._symbols.is_known(x) for x in sizes
        )

    def _as_traced(self, result: Any, example: Any) -> Any:
        if isinstance(example, torch.SymInt):
            return self._conforming.size(result, example)
        if not isinstance(example, torch.Tensor):
            return result if example is None else example
        self._conforming.learn_sizes(result, example)
        return self._conforming.tensor(result, self.type_of(example))

    def _apply(self, node: Node, operands: dict[Node, Any], types: Sequence[TensorType | None]) -> Any:
        args, kwargs = map_arg((node.args, dict(node.kwargs)), operands.__getitem__)
        if node.target in STRIDED:
            return translate_strided(node, self.known, self._symbols)
        if translation := _control_flow_of(node):
            step, results = translation(partial(self._function, node), *args)
            verify_values([step])
            attribute(step, self._origin_of(node))
            self.effects.append(step)
            return results
        if node.target in (table := _table_for(node)) and own_decomposition(node) is None:
            return table[node.target](args, dict(kwargs), types)
        if node in self.draws and node.kwargs.get("generator") is None:
            return DRAWS[node.target](self.draws[node], types[0], *args)
        if is_random(node.target):
            raise UnsupportedError("it draws random numbers; is the model in training mode?")
        if self._depth >= _DEEPEST_DECOMPOSITION:
            raise UnsupportedError("it has no translation")
        inner = self._inner(node, decompose_node(node), self._depth + 1)
        results = inner._inlined(list(operands.values()))
        self.effects += inner.effects
        return results if isinstance(node.meta["val"], tuple | list) else results[0]

    def _inner(self, node: Node, module: GraphModule, depth: int) -> "Translator":
        inner = Translator(module, self._symbols, self._dtypes, depth)
        inner._origin = self._origin_of(node)
        return inner

    def _inlined(self, arguments: Sequence[Any]) -> list[Any]:
        for node, given in zip(self._module.graph.find_nodes(op="placeholder"), arguments, strict=True):
            is_read = isinstance(node.meta.get("val"), torch.SymInt) and isinstance(given, Value)
            self.known[node] = self._conforming.size(given, node.meta["val"]) if is_read else given
        self.run()
        return [self._operand(node, True) if isinstance(node, Node) else x for node, x in self.results()]

    def _function(self, node: Node, module: GraphModule, arguments: Sequence[Any]) -> Any:
        """The results and the effects of a branch, or of a loop's body. What it reads holds only there."""
        inner, sizes = self._inner(node, module, max(self._depth, 1)), len(self._symbols.from_data)
        results = inner._inlined(arguments)
        self._symbols.forget(sizes)
        return results, inner.effects

    def _as_constant(self, name: str, constant: Any) -> Any:
        """Tied weights become one constant."""
        if isinstance(constant, tuple | list):
            return [self._as_constant(name, item) for item in constant]
        if not isinstance(constant, torch.Tensor):
            return constant
        if self.type_or_opaque(constant, or_complex=True) == OPAQUE:
            return ON_HOST_ONLY
        with without_dispatch_modes():
            key = (constant.data_ptr(), constant.dtype, constant.shape, constant.stride())
            if constant.is_complex():
                pairs = torch.view_as_real(unexposed(constant).resolve_conj())
                return Complex.from_pairs(build.constant(name, to_array(pairs)))
            if key not in self._weights:
                self._weights[key] = build.constant(name, to_array(unexposed(constant)))
        return self._weights[key]


def _tensors_of(node: Node) -> list[torch.Tensor]:
    """The examples of its operands and results."""
    examples = tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    return [x for x in examples if isinstance(x, torch.Tensor)]


def _outgrows_float32(node: Node) -> bool:
    """Whether it meets a wider tensor, or gives integers that float32 cannot all hold."""
    gives_integers = getattr(node.meta.get("val"), "dtype", None) in (torch.int32, torch.int64)
    return gives_integers or any(x.dtype in (torch.float64, torch.complex128) for x in _tensors_of(node))


def _table_for(node: Node) -> Any:
    return COMPLEX_TRANSLATIONS if any(x.is_complex() for x in _tensors_of(node)) else TRANSLATIONS


def _keeps_precision(node: Node) -> bool:
    return bool((translation := _table_for(node).get(node.target)) and translation.keeps_precision)


def _control_flow_of(node: Node) -> Any:
    return CONTROL_FLOW.get(node.target.name()) if isinstance(node.target, HigherOrderOperator) else None


def _values_in(result: Any) -> list[Value]:
    parts = (y for x in tree_leaves(result) for y in ((x.real, x.imag) if isinstance(x, Complex) else (x,)))
    return [x for x in parts if isinstance(x, Value)]
