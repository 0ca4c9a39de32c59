"""A model's arguments and results as JSON."""

import re
from typing import Any

from pumice.archive import fields
from pumice.archive.containers import read_container, write_container
from pumice.archive.sizes import SizeReader, SizeWriter
from pumice.ir import Graph, Shape, ops
from pumice.ir.signature import (
    Container,
    FixedLeaf,
    Guard,
    InputLeaf,
    OutputLeaf,
    Signature,
    SizeLeaf,
    Tree,
    leaves_of,
)
from pumice.ir.types import OPAQUE

_PARTS = {"complex64": "float32", "complex128": "float64"}


def write_signature(signature: Signature, sizes: SizeWriter) -> dict[str, Any]:
    return {
        "parameters": [[name, write_tree(tree, sizes)] for name, tree in signature.parameters.items()],
        "positional": list(signature.positional),
        "result": write_tree(signature.result, sizes),
        "written": list(map(list, signature.written.items())),
        "guards": [[sizes.size(guard.slack), guard.text] for guard in signature.guards],
        "defaults": {name: fields.write_plain(x) for name, x in signature.defaults.items()},
    }


def read_signature(document: Any, sizes: SizeReader, graph: Graph) -> Signature:
    signature = Signature(
        {fields.of(str, name): read_tree(tree, sizes) for name, tree in document["parameters"]},
        tuple(fields.of(str, name) for name in document["positional"]),
        read_tree(document["result"], sizes),
        {fields.of(int, given): fields.of(int, made) for given, made in document["written"]},
        tuple(Guard(sizes.size(slack), fields.of(str, text)) for slack, text in document["guards"]),
        {name: fields.read_plain(x) for name, x in fields.of(dict, document.get("defaults", {})).items()},
    )
    _check_against(signature, graph)
    return signature


def write_tree(tree: Tree, sizes: SizeWriter) -> dict[str, Any]:
    match tree:
        case InputLeaf(dtype, shape, contiguous, strides, as_pairs):
            leaf = {"input": dtype, "shape": sizes.sizes(shape), "contiguous": contiguous} | _pairs(as_pairs)
            return leaf if strides is None else leaf | {"strides": sizes.sizes(strides)}
        case OutputLeaf(position, device, as_pairs):
            return {"output": position, "device": device} | _pairs(as_pairs)
        case SizeLeaf(size):
            return {"size": sizes.size(size)}
        case FixedLeaf(value):
            return {"fixed": fields.write_plain(value)}
    assert isinstance(tree, Container)
    return {
        "container": write_container(tree),
        "children": [write_tree(x, sizes) for x in tree.children.values()],
    }


def _pairs(as_pairs: bool) -> dict[str, Any]:
    return {"as_pairs": True} if as_pairs else {}


def read_tree(item: Any, sizes: SizeReader) -> Tree:
    as_pairs = fields.of(bool, fields.of(dict, item).get("as_pairs", False))
    if "input" in item:
        shape, strides = (
            sizes.shape(item["shape"]),
            sizes.shape(item["strides"]) if "strides" in item else None,
        )
        if strides is not None and len(strides) != len(shape):
            raise ValueError("an argument does not have one stride for each axis")
        return InputLeaf(
            fields.of(str, item["input"]), shape, fields.of(bool, item["contiguous"]), strides, as_pairs
        )
    if "output" in item:
        if not re.fullmatch("[a-z]+(:[0-9]+)?", fields.of(str, item["device"])):
            raise ValueError("a result's device has a bad name")
        return OutputLeaf(fields.of(int, item["output"]), item["device"], as_pairs)
    if "size" in item:
        return SizeLeaf(sizes.size(item["size"]))
    if "fixed" in item:
        return FixedLeaf(fields.read_plain(item["fixed"]))
    return read_container(item["container"], [read_tree(x, sizes) for x in fields.of(list, item["children"])])


def _check_against(signature: Signature, graph: Graph) -> None:
    """Calls check their tensors against the signature, and kernels trust the graph."""
    given = [leaf for tree in signature.parameters.values() for _, leaf in leaves_of(tree)]
    made = [leaf for _, leaf in leaves_of(signature.result)]
    if any(isinstance(x, OutputLeaf) for x in given) or any(isinstance(x, InputLeaf) for x in made):
        raise ValueError("arguments and results are mixed up")
    tensors = [leaf for leaf in given if isinstance(leaf, InputLeaf)]
    if len(tensors) != len(graph.inputs) or not all(
        value.type == OPAQUE or (value.dtype.value, value.shape) == _in_the_graph(leaf)
        for leaf, value in zip(tensors, graph.inputs, strict=True)
    ):
        raise ValueError("its arguments are not the graph's inputs")
    for position in signature.written:
        fields.numbered(tensors, position)
    for position in *signature.written.values(), *(x.position for x in made if isinstance(x, OutputLeaf)):
        if isinstance(fields.numbered(graph.outputs, position).op, ops.Assign):
            raise ValueError("an assignment is returned")
    for value in (graph.outputs[at] for at in signature.complex_outputs):
        if value.type != OPAQUE and not (value.dtype.value in _PARTS.values() and value.shape[-1:] == (2,)):
            raise ValueError("a complex result is no pairs of floats")


def _in_the_graph(leaf: InputLeaf) -> tuple[str | None, Shape]:
    return (_PARTS.get(leaf.dtype), (*leaf.shape, 2)) if leaf.as_pairs else (leaf.dtype, leaf.shape)
