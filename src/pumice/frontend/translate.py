"""Walks a graph of ATen operators and builds the IR for it."""

import operator
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

import pumice.frontend.operators  # noqa: F401 (fills the table)
from pumice.errors import UnsupportedError
from pumice.frontend.registry import TRANSLATIONS
from pumice.frontend.sizes import Symbols
from pumice.ir import Origin, Value, fill
from pumice.ir.graph import attribute
from pumice.ir.indexing import axes
from pumice.ir.ops import View
from pumice.ir.symbolic import hint

_TORCH_FOLDER = str(Path(torch.__file__).parent)


def translate(graph: Graph, given: Mapping[Node, Any], symbols: Symbols) -> list[Any]:
    """The graph's outputs, from what its placeholders stand for."""
    known = dict(given)
    refusals: dict[str, str] = {}
    for node in graph.nodes:
        if node.op != "call_function" or not all(
            x in known for x in node.all_input_nodes if x.op != "get_attr"
        ):
            continue
        try:
            known[node] = translate_node(node, known, symbols)
        except UnsupportedError as error:
            refusals.setdefault(str(node.target), describe(node, str(error)))
            _stand_in(node, known, symbols)
    if refusals:
        raise UnsupportedError("These operators cannot run on the GPU:\n" + "\n".join(refusals.values()))
    return list(map_arg(graph.output_node().args[0], known.__getitem__))  # type: ignore[arg-type]


def translate_node(node: Node, known: Mapping[Node, Any], symbols: Symbols) -> Any:
    example = node.meta.get("val")
    if isinstance(example, torch.SymInt):
        return symbols.size(example)
    if node.target is operator.getitem:
        return known[node.all_input_nodes[0]][node.args[1]]
    if node.target not in TRANSLATIONS:
        raise UnsupportedError("it has no translation")
    args, kwargs = map_arg((node.args, dict(node.kwargs)), known.__getitem__)
    several = isinstance(example, tuple | list)
    examples = list(example) if isinstance(example, tuple | list) else [example]
    first = symbols.type_of(examples[0]) if examples and isinstance(examples[0], torch.Tensor) else None
    result = TRANSLATIONS[node.target](args, dict(kwargs), first)
    results = [
        _conformed(*pair, symbols) for pair in zip(result if several else [result], examples, strict=True)
    ]
    for value in filter(lambda value: value is not None, results):
        attribute(value, origin_of(node))
    return results if several else results[0]


def origin_of(node: Node) -> Origin:
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    frames = re.findall(r'File "(.*)", line (\d+), in .*\n\s*(.*)', node.meta.get("stack_trace") or "")
    lines = [f"{file}:{line}: {code}" for file, line, code in frames if not file.startswith(_TORCH_FOLDER)]
    return Origin(str(node.target), modules[-1] if modules else "", lines[-1] if lines else "")


def describe(node: Node, reason: str) -> str:
    origin = origin_of(node)
    return f"  {origin.operator}: {reason}" + (f"\n    at {origin.line}" if origin.line else "")


def _conformed(value: Any, example: Any, symbols: Symbols) -> Any:
    """`value` with the type that PyTorch gives this result, and its shape in PyTorch's terms."""
    if not isinstance(example, torch.Tensor):
        return None
    type = symbols.type_of(example)
    if 0 in type.shape:
        return fill(0, type.dtype, type.shape)
    if value.shape != type.shape:
        assert list(map(hint, value.shape)) == list(map(hint, type.shape)), f"made {value.type}, not {type}"
        value = Value(View(axes(type.shape)), [value], value.dtype, type.shape)
    return value.to(type.dtype)


def _stand_in(node: Node, known: dict[Node, Any], symbols: Symbols) -> None:
    """Carry on past a refused node whose results' types are known, so that one error can list them all."""
    example = node.meta.get("val")
    try:
        examples = example if isinstance(example, tuple | list) else [example]
        types = [symbols.type_of(x) for x in examples if isinstance(x, torch.Tensor)]
    except UnsupportedError:
        return
    values = [fill(1, type.dtype, type.shape) for type in types]
    if len(values) == len(examples):
        known[node] = values if isinstance(example, tuple | list) else values[0]
