"""Translates a functional `ExportedProgram` to the IR."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from pumice.errors import UnsupportedError
from pumice.ir import Array, DType, Graph, Value, ops
from pumice.ir.attention_passes import without_passes
from pumice.ir.signature import Guard, OutputLeaf, Tree
from pumice.ir.symbolic import at_most
from pumice.ir.weight import LazyWeight, Weight, pieces_of
from pumice.pytorch.capture.layouts import LayoutDependence
from pumice.pytorch.capture.size_one import guards_for_size_one
from pumice.pytorch.tensors import to_array
from pumice.pytorch.translate.boundary import Boundary
from pumice.pytorch.translate.sizes import Symbols

_STATE_CHANGES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


@dataclass(frozen=True)
class Settings:
    """All that `translate` is told, besides the program."""

    dependence: LayoutDependence
    ranges: Collection[tuple[float, float]]
    """Of dynamic sizes, as the user spelled them out."""
    dtypes: Collection[DType]
    """Operators on other types become host calls."""


@dataclass(frozen=True)
class Translation:
    """A graph, with its arguments and results as flat lists. The other fields are a `Signature`'s."""

    graph: Graph
    arguments: list[Tree]
    results: list[Tree]
    written: dict[int, int]
    guards: tuple[Guard, ...]


@dataclass(frozen=True)
class TensorUses:
    """What a translation did with the program's own tensors."""

    held: set[Weight]
    """The weights that are one of them, and have its name."""
    read: set[str]
    """The names of those whose elements may have decided something."""


def tensors_of(exported: ExportedProgram) -> dict[str, Any]:
    """Its parameters, buffers and constants."""
    return {**exported.state_dict, **exported.constants}


def translate(
    exported: ExportedProgram, settings: Settings, names_values: bool = False
) -> tuple[Translation, TensorUses]:
    """With `names_values`, the graph names its values after the program's nodes."""
    symbols = Symbols(exported.range_constraints, settings.ranges)
    boundary = Boundary(exported.graph_module, symbols, settings.dtypes)
    translator = boundary.translator
    arguments, states = _declare_inputs(exported, boundary, settings.dependence.inputs)
    for size in filter(symbols.is_known, settings.dependence.sizes):
        symbols.assume(size > 1 if at_most(1, symbols.size(size)) else (size - 1) * (size - 1) > 0)
    given = [x.op for x in translator.known.values() if isinstance(x, Value)]
    held = {op.weight for op in given if isinstance(op, ops.Constant | ops.State)}
    with _noting_reads(held) as read:
        translator.run()
        results, written = _declare_outputs(exported, boundary, states)
    specs = zip(boundary.placeholders, exported.graph_signature.input_specs, strict=True)
    read |= {str(spec.target) for node, spec in specs if node in translator.read}
    known = translator.known.items() if names_values else ()
    graph = replace(boundary.graph(), names={node.name: x for node, x in known if isinstance(x, Value)})
    guards = (*symbols.guards(), *(guards_for_size_one(graph) if exported.range_constraints else ()))
    return Translation(without_passes(graph), arguments, results, written, guards), TensorUses(held, read)


@contextmanager
def _noting_reads(weights: Collection[Weight]) -> Iterator[set[str]]:
    """Gives the names of the weights whose elements the block looks at."""
    read: set[str] = set()
    arrays = {weight: weight.array for weight in weights}

    def pieces(weight: Weight) -> Iterator[Array]:
        read.add(weight.name)
        return pieces_of(arrays[weight])

    for weight in arrays:
        weight.elements = LazyWeight(weight.dtype, weight.shape, partial(pieces, weight))
    yield read
    for weight, array in arrays.items():
        weight.elements = array


def _declare_inputs(
    exported: ExportedProgram, boundary: Boundary, strided: Collection[str]
) -> tuple[list[Tree], dict[str, ops.Weight]]:
    """Export passes parameters, buffers and constants as placeholders. Here they become constants again."""
    specs, translator = exported.graph_signature, boundary.translator
    tensors: dict[Any, Any] = tensors_of(exported)
    changed = {spec.target for spec in specs.output_specs if spec.kind in _STATE_CHANGES}
    arguments: list[Tree] = []
    states: dict[str, ops.Weight] = {}
    used = {
        spec.target: node
        for node, spec in zip(boundary.placeholders, specs.input_specs, strict=True)
        if node.users
    }
    for node, spec in zip(boundary.placeholders, specs.input_specs, strict=True):
        name = str(spec.target)
        if spec.kind is InputKind.USER_INPUT:
            arguments.append(boundary.add_argument(node, keeps_strides=node.name in strided))
        elif spec.kind is InputKind.TOKEN:
            translator.known[node] = None
        elif name in changed and tensors[name].numel():
            array, type = to_array(tensors[name]), translator.type_of(tensors[name], or_complex=False)
            for other in used.keys() - {name, None}:
                if np.shares_memory(array, to_array(tensors[other])):
                    raise UnsupportedError(
                        f"the model changes {name} in place, which shares memory with {other}"
                    )
            states[name] = ops.Weight(name, array.copy())
            translator.known[node] = Value(ops.State(states[name]), [], type.dtype, type.shape)
        else:
            translator.set_constant(node, name, tensors[name])
    return arguments, states


def _declare_outputs(
    exported: ExportedProgram, boundary: Boundary, states: Mapping[str, ops.Weight]
) -> tuple[list[Tree], dict[int, int]]:
    results: list[Tree] = []
    written: dict[int, int] = {}
    translator, names = boundary.translator, [node.name for node in boundary.inputs]
    for (node, result), spec in zip(translator.results(), exported.graph_signature.output_specs, strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            results.append(boundary.add_result(node, result))
        elif spec.kind is OutputKind.USER_INPUT_MUTATION:
            leaf = boundary.add_result(node, result)
            assert isinstance(leaf, OutputLeaf)
            given = next(x for x in boundary.inputs if x.name == spec.target)
            if boundary.outputs[node].shape != boundary.inputs[given].shape:
                raise UnsupportedError(f"the model changes the shape of its input {spec.target} in place")
            written[names.index(str(spec.target))] = leaf.position
        elif spec.kind in _STATE_CHANGES and spec.target in states:
            weight = states[spec.target]
            new = translator.known[node]
            if (new.dtype.numpy, new.shape) != (weight.dtype, weight.shape):
                raise UnsupportedError(
                    f"the model replaces {spec.target} by a tensor of another shape or type"
                )
            translator.effects.append(Value(ops.Assign(weight), [new], new.dtype, new.shape))
    return results, written
