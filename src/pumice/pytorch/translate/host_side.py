"""The nodes of a graph that PyTorch computes: once while compiling, or in host calls."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from pumice.ir import DType, TensorType, Value, ops
from pumice.ir.graph import attribute
from pumice.ir.types import OPAQUE
from pumice.pytorch.compat.dispatcher import OperatorBase, without_dispatch_modes
from pumice.pytorch.fallback.host_calls import encode_call, for_any_strides, name_of
from pumice.pytorch.tensors import to_array
from pumice.pytorch.translate.clones import storage_of
from pumice.pytorch.translate.complex_numbers import Complex
from pumice.pytorch.translate.origin import origin_of
from pumice.pytorch.translate.registry import aten, is_random
from pumice.pytorch.translate.strided import STRIDED

ON_HOST_ONLY = object()
"""A constant or symbolic number that the IR cannot hold, and that host calls make for themselves."""
_BOOKKEEPING = (
    aten._assert_scalar.default,
    aten.sym_size.int,
    aten.sym_numel.default,
    aten.sym_constrain_range_for_size.default,
)


class HostSide:
    def __init__(self, known: Mapping[Node, Any], type_of: Callable[[Any], TensorType]) -> None:
        """`known` has what each node has been translated to."""
        self._known, self._type_of = known, type_of
        self.fixed: dict[Node, Any] = {}
        """The nodes that depend on constants alone, with their values once those are needed."""
        self.read: set[Node] = set()
        """Those of them whose values have been needed."""
        self._calls: dict[Node, Value] = {}
        self._last_random: list[Value] = []

    def call(self, node: Node, reason: str = "") -> Value:
        call, operands = encode_call(node, self._argument)
        if is_random(node.target):  # they draw in the model's order
            operands += self._last_random
        is_glue = not isinstance(node.target, OperatorBase) or node.target in _BOOKKEEPING
        is_glue = is_glue or self._computes_a_python_float(node)
        type = self._type_of(node.meta.get("val"))
        value = Value(replace(call, reason="" if is_glue else reason), operands, type.dtype, type.shape)
        attribute(value, origin_of(node))
        if is_random(node.target):
            self._last_random = [value]
        return value

    def _computes_a_python_float(self, node: Node) -> bool:
        """Dynamo passes one as a float64 tensor, which stays on the host if the device has no such type."""
        varying = [x for x in node.all_input_nodes if x not in self.fixed]
        result, *given = (x.meta.get("val") for x in (node, *varying))
        if node.target is aten.scalar_tensor.default:
            given = [result]
        if not (given and all(isinstance(x, torch.Tensor) and x.ndim == 0 for x in (result, *given))):
            return False

        def is_float(x: Any) -> bool:
            return bool(x.dtype == torch.float64) and self._type_of(x) == OPAQUE

        return all(map(is_float, given)) or (is_float(result) and self._comes_from_numbers(node))

    def _comes_from_numbers(self, node: Node) -> bool:
        """Such as sizes, on which Dynamo computes with tensors too."""
        pending, seen = [node], {node}
        while pending:
            example = (current := pending.pop()).meta.get("val")
            if current in self.fixed or not isinstance(example, torch.Tensor | tuple | list):
                continue
            if current.op != "call_function" or getattr(example, "ndim", None) != 0:
                return False
            pending += set(current.all_input_nodes) - seen
            seen.update(current.all_input_nodes)
        return True

    def _argument(self, node: Node) -> Any:
        """What a host call takes for `node`. Constants, and views of what the host has, skip the GPU."""
        result = self._known[node]
        if node in self.fixed:
            return self.value_of(node)
        if isinstance(result, Complex):
            return _glue(node, "aten.view_as_complex.default", result.pairs(), OPAQUE)
        is_number = isinstance(node.meta.get("val"), torch.SymFloat | torch.SymBool)
        base = self._known[storage_of(node)]
        is_view = (
            isinstance(base, Value) and isinstance(base.op, ops.Input | ops.HostCall) and base is not result
        )
        is_there = (
            isinstance(result, Value) and isinstance(result.op, ops.Input | ops.HostCall) and not is_view
        )
        if is_there or not (is_number or is_view or result is ON_HOST_ONLY) or node.target in STRIDED:
            return result
        if node not in self._calls:
            self._calls[node] = self.call(node)
        return self._calls[node]

    def as_complex(self, node: Node, type: TensorType) -> Complex:
        """For the GPU, a complex tensor that a host call has made."""
        resolved = _glue(node, "aten.resolve_conj.default", self._known[node], OPAQUE)
        pairs = _glue(node, "aten.view_as_real.default", resolved, TensorType(type.dtype, (*type.shape, 2)))
        return Complex.from_pairs(pairs)

    def as_float32(self, node: Node) -> Value:
        """For the GPU, a float that the host works out."""
        named = {"dtype": {"torch": "float32"}, "device": {"device": "cpu"}}
        type = TensorType(DType.FLOAT32, ())
        return _glue(node, "aten.scalar_tensor.default", self._argument(node), type, **named)

    def result(self, node: Node) -> Any:
        """What the graph returns for `node`. A constant is copied on each call."""
        found = self._argument(node)
        if not isinstance(found, torch.Tensor):
            return found
        weight = ops.Weight("result", to_array(found).copy())
        call = ops.HostCall("aten.clone.default", [{"constant": 0}], {"dict": {}}, (), (weight,))
        return Value(call, [], OPAQUE.dtype, OPAQUE.shape)

    def value_of(self, node: Node) -> Any:
        self.read.add(node)
        if self.fixed[node] is None:
            args, kwargs = map_arg((node.args, node.kwargs), self.value_of)
            with without_dispatch_modes(), torch.no_grad():
                self.fixed[node] = for_any_strides(name_of(node.target))(*args, **kwargs)
        return self.fixed[node]


def _glue(node: Node, operator: str, operand: Value, type: TensorType, **named: Any) -> Value:
    value = Value(
        ops.HostCall(operator, [{"operand": 0}], {"dict": named}), [operand], type.dtype, type.shape
    )
    attribute(value, origin_of(node))
    return value
