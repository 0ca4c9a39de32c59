"""Captures a model with `torch.export`, and brings it down to the IR."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from pumice.errors import InputError, UnsupportedError
from pumice.frontend.clones import drop_clones
from pumice.frontend.registry import TRANSLATIONS
from pumice.frontend.sizes import Symbols
from pumice.frontend.structure import build_signature, positional_names
from pumice.frontend.tensors import dtype_of, from_array, to_array
from pumice.frontend.translate import translate
from pumice.ir import Array, Expr, Graph, Value, build, ops
from pumice.ir.signature import FixedLeaf, Signature, SizeLeaf, TensorLeaf, Tree


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()

        def forward(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        # Export reads the signature, which `dynamic_shapes` refers to. Built-in functions have none.
        self.forward = function if inspect.isfunction(function) or inspect.ismethod(function) else forward


def capture(
    model: object,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any = None,
    as_array: Callable[[object], Array | None] = lambda _: None,
) -> tuple[Graph, Signature]:
    """`as_array` gives the elements of an example that is a tensor, but not PyTorch's."""

    def example(leaf: object) -> object:
        # A copy each: export would take one tensor in two places for one input, and may keep what it gets.
        if isinstance(leaf, torch.Tensor):
            return leaf.detach().clone()
        return (
            leaf
            if (array := as_array(leaf)) is None
            else from_array(array.astype(array.dtype.newbyteorder("=")))
        )

    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise InputError("an ExportedProgram has its shapes already: give dynamic_shapes to torch.export")
        exported, names = model, list(model.module_call_graph[0].signature.forward_arg_names or [])
    elif callable(model):
        module = model if isinstance(model, torch.nn.Module) else _Function(model)
        _check_call(module.forward, args, kwargs)
        args, kwargs = pytree.tree_map(example, (tuple(args), dict(kwargs)))
        exported, names = _export(module, args, kwargs, dynamic_shapes), positional_names(module.forward)
    else:
        raise InputError(
            f"model must be a module, a function or an ExportedProgram, not {type(model).__name__}"
        )
    return _to_ir(_decompose(exported), names)


def _check_call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # built-in functions have no signature
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"the example inputs do not fit the model: {error}") from error


def _export(module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    try:
        with torch.no_grad():
            return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:
        raise UnsupportedError(f"torch.export could not capture the model: {error}") from error


def _decompose(exported: ExportedProgram) -> ExportedProgram:
    """Down to a functional graph of core operators, but for those that are translated whole."""
    table = torch.export.default_decompositions()
    for operator in TRANSLATIONS:
        table.pop(operator, None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # about PyTorch's own use of its pytrees
        decomposed: ExportedProgram = exported.run_decompositions(table)
    return decomposed


def _to_ir(exported: ExportedProgram, names: Sequence[str]) -> tuple[Graph, Signature]:
    specs = exported.graph_signature
    for written in (spec for spec in specs.output_specs if spec.kind is not OutputKind.USER_OUTPUT):
        raise UnsupportedError(
            f"the model changes {written.target} in place, which is not supported. Is it in training mode?"
        )
    drop_clones(exported.graph)
    symbols, tensors = Symbols(exported.range_constraints), {**exported.state_dict, **exported.constants}
    given: dict[Node, Any] = {}
    constants: dict[object, Value] = {}
    inputs: list[Value] = []
    arguments: list[Tree] = []
    for node, spec in zip(exported.graph.find_nodes(op="placeholder"), specs.input_specs, strict=True):
        example = node.meta["val"]
        if spec.kind is not InputKind.USER_INPUT:
            if node.users:
                given[node] = _constant(str(spec.target), tensors[str(spec.target)], constants)
        elif isinstance(example, torch.Tensor):
            symbols.declare(example)
            type = symbols.type_of(example)
            given[node] = Value(ops.Input(node.name), [], type.dtype, type.shape)
            arguments.append(TensorLeaf(len(inputs)))
            inputs.append(given[node])
        elif isinstance(example, torch.SymInt):
            raise UnsupportedError(f"the integer argument {node.name} cannot be dynamic; only shapes can")
        else:
            given[node] = example
            arguments.append(FixedLeaf(example))

    returned = exported.graph.output_node().args[0]
    outputs: dict[object, Value] = {}
    results: list[Tree] = []
    for node, result in zip(returned, translate(exported.graph, given, symbols), strict=True):
        if isinstance(result, Value):
            outputs.setdefault(node, result)
            results.append(TensorLeaf(list(outputs).index(node)))
        else:
            results.append(SizeLeaf(result) if isinstance(result, Expr) else FixedLeaf(result))
    call = exported.call_spec
    signature = build_signature(call.in_spec, arguments, call.out_spec, results, names)
    return Graph(tuple(inputs), tuple(outputs.values())), signature


def _constant(name: str, tensor: Any, seen: dict[object, Value]) -> Value:
    """Tied weights become one constant."""
    if not isinstance(tensor, torch.Tensor):
        raise UnsupportedError(f"{name} is a {type(tensor).__name__}, not a tensor")
    key = (tensor.data_ptr(), dtype_of(tensor.dtype), tensor.shape, tensor.stride())
    if key not in seen:
        seen[key] = build.constant(name, to_array(tensor))
    return seen[key]
