"""Operators that stay in PyTorch: written down as names and JSON, and run from that."""

import builtins
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node

from pumice.errors import UnsupportedError
from pumice.ir import Expr, Size, Value, ops
from pumice.ir.symbolic import evaluate
from pumice.pytorch.compat.dispatcher import HigherOrderOperator, OpOverload, without_dispatch_modes
from pumice.pytorch.tensors import from_array, to_array

_MODULES = {"_operator": operator, "math": math, "torch": torch, "builtins": builtins}
_OWN_STRIDES = {
    "aten.view.default": "aten.reshape.default",
    "aten._unsafe_view.default": "aten.reshape.default",
}
"""Strides may differ from the traced ones: clones are dropped, and tensors from the GPU are contiguous."""


def encode_call(node: Node, resolve: Callable[[Node], Any]) -> tuple[ops.HostCall, list[Value]]:
    """The call and its operands. `resolve` gives what a node stands for: a value, a size or an object."""
    operands: list[Value] = []
    sizes: list[Size] = []
    constants: list[ops.Weight] = []

    def numbered(kind: str, table: list[Any], entry: object) -> dict[str, int]:
        table.append(entry)
        return {kind: len(table) - 1}

    def encode(argument: Any, local: bool = False) -> Any:
        match argument:
            case Node():
                return {"local": argument.name} if local else encode(resolve(argument))
            case Value():
                return numbered("operand", operands, argument)
            case Expr():
                return numbered("size", sizes, argument)
            case torch.Tensor():
                with without_dispatch_modes():  # torch.compile's would refuse a real tensor
                    return numbered("constant", constants, ops.Weight(node.name, to_array(argument).copy()))
            case GraphModule():
                return {"graph": [step(inner, argument) for inner in argument.graph.nodes]}
            case tuple() | list():
                items = [encode(item, local) for item in argument]
                return {"tuple": items} if isinstance(argument, tuple) else items
            case dict():
                return {"dict": {name: encode(item, local) for name, item in argument.items()}}
        return _encode_plain(argument)

    def step(inner: Node, module: GraphModule) -> dict[str, Any]:
        entry: dict[str, Any] = {"name": inner.name, "kind": inner.op}
        if inner.op == "get_attr":
            return entry | {"arguments": [encode(attribute_of(module, inner))]}
        arguments = {
            "arguments": encode(list(inner.args), True),
            "keywords": encode(dict(inner.kwargs), True),
        }
        return (
            entry | arguments | ({"operator": name_of(inner.target)} if inner.op == "call_function" else {})
        )

    arguments, keywords = encode(list(node.args)), encode(dict(node.kwargs))
    return ops.HostCall(name_of(node.target), arguments, keywords, tuple(sizes), tuple(constants)), operands


def run_host_call(call: ops.HostCall, operands: Sequence[Any], sizes: Mapping[str, int]) -> Any:
    """Operands that are arrays become tensors. The result stays as PyTorch gives it."""

    def decode(argument: Any, local: Mapping[str, Any]) -> Any:
        if isinstance(argument, list):
            return [decode(item, local) for item in argument]
        if not isinstance(argument, dict):
            return argument
        ((kind, content),) = argument.items()
        match kind:
            case "operand":
                operand = operands[content]
                return from_array(operand) if isinstance(operand, np.ndarray) else operand
            case "size":
                return evaluate(call.sizes[content], sizes)
            case "constant":
                return from_array(call.constants[content].array)
            case "local":
                return local[content]
            case "tuple":
                return tuple(decode(content, local))
            case "dict":
                return {name: decode(item, local) for name, item in content.items()}
            case "graph":
                return lambda *inputs: run_graph(content, inputs)
        return _PLAIN[kind](content)

    def run_graph(steps: Sequence[Mapping[str, Any]], inputs: Sequence[Any]) -> Any:
        local: dict[str, Any] = {}
        pending = iter(inputs)
        for step in steps:
            if step["kind"] == "call_function":
                result = apply(step["operator"], step["arguments"], step["keywords"], local)
            else:
                result = (
                    next(pending) if step["kind"] == "placeholder" else decode(step["arguments"][0], local)
                )
            local[step["name"]] = result
        return result

    def apply(name: str, arguments: Any, keywords: Any, local: Mapping[str, Any]) -> Any:
        return for_any_strides(name)(*decode(arguments, local), **decode(keywords, local))

    with torch.no_grad():
        return apply(call.operator, call.arguments, call.keywords, {})


def attribute_of(module: torch.nn.Module, node: Node) -> Any:
    return reduce(getattr, str(node.target).split("."), module)


def name_of(target: Any) -> str:
    if isinstance(target, OpOverload):
        return str(target)
    if isinstance(target, HigherOrderOperator):
        return f"higher_order.{target.name()}"
    module, name = getattr(target, "__module__", None), getattr(target, "__name__", "")
    if module not in _MODULES or getattr(_MODULES[module], name, None) is not target:
        raise UnsupportedError(f"{target} is not an operator, so it cannot run on the CPU either")
    return f"{module}:{name}"


@cache
def function_named(name: str) -> Any:
    module, is_plain, function = name.partition(":")
    return getattr(_MODULES[module], function) if is_plain else reduce(getattr, name.split("."), torch.ops)


def for_any_strides(name: str) -> Any:
    return function_named(_OWN_STRIDES.get(name, name))


def _encode_plain(argument: Any) -> Any:
    match argument:
        case float() if not math.isfinite(argument):
            return {"float": str(argument)}
        case None | bool() | int() | float() | str():
            return argument
        case complex():
            return {"complex": str(argument)}
        case torch.device():
            return {"device": "cpu"}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {"torch": str(argument).removeprefix("torch.")}
        case OpOverload() | HigherOrderOperator():
            return {"operator": name_of(argument)}
    raise UnsupportedError(f"an argument of type {type(argument).__name__} cannot be passed to the CPU")


_PLAIN: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "device": torch.device,
    "torch": lambda name: getattr(torch, name),
    "operator": function_named,
}
