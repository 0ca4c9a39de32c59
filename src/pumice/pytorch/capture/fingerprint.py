"""A digest of all that decides how an `ExportedProgram` is decomposed and translated.

Export has run the model's Python by then, so whatever that code looked at shows in the graph. Anything that
this module cannot describe in full is refused.
"""

import hashlib
import struct
import sys
from collections.abc import Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.fx import GraphModule, Node

from pumice import cache
from pumice.errors import UnsupportedError
from pumice.ir import Origin
from pumice.ir.weight import Weight
from pumice.pytorch.capture.nodes import may_have_been_written
from pumice.pytorch.capture.translation import Settings, tensors_of
from pumice.pytorch.compat.dispatcher import HigherOrderOperator, OpOverload
from pumice.pytorch.compat.fake_tracing import FakeTensor
from pumice.pytorch.compat.tensor_internals import storage_identity
from pumice.pytorch.compat.tracing_state import global_settings, guard_texts, runs_foreign_code, shape_facts
from pumice.pytorch.fallback.host_calls import attribute_of, name_of
from pumice.pytorch.tensors import extent, to_array
from pumice.pytorch.translate.origin import origin_of
from pumice.pytorch.translate.sizes import SYMBOLIC
from pumice.pytorch.weights.changes import unexposed

_NAMESPACES = ("aten", "prims", "pumice")
"""Any other operator is defined by code that no version number stands for."""
_REGIONS = ("wrap_with_set_grad_enabled", "wrap_with_autocast", "cond", "while_loop", "scan", "map_impl")
"""The higher-order operators that their arguments describe in full."""
_PRINTED = (
    bool,
    int,
    str,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)


class Fingerprint:
    """Making one raises `UnsupportedError` for a program that must not be cached."""

    def __init__(self, exported: ExportedProgram, settings: Settings) -> None:
        self.tensors, fake = tensors_of(exported), traced_as_fake(exported)
        self.by_value = {name for name, x in self.tensors.items() if name not in fake or x.dim() == 0}
        """The names of the tensors whose elements count. Of the others, only the layout does.

        A scalar is among them, because tracing may take it as a number.
        """
        self.places: dict[Origin, int] = {}
        """The modules and lines that nodes come from. Only their numbers count, so lines may move."""
        self._storages: dict[int, int] = {}
        self._environments: dict[int, Any] = {}
        self._operators: dict[Any, str] = {}
        specs, describe = exported.graph_signature, self._describe
        program = (
            describe(exported.graph_module),
            [(x.kind, x.target, x.persistent, self._argument(x.arg)) for x in specs.input_specs],
            [(x.kind, x.target, self._argument(x.arg)) for x in specs.output_specs],
            str(exported.range_constraints),
            guard_texts(exported),
            _own_tensors(self.tensors, self.by_value),
            sorted(settings.dependence.inputs),
            describe(settings.dependence.sizes),
            sorted(settings.ranges),
            sorted(dtype.value for dtype in settings.dtypes),
        )
        if runs_foreign_code(self._operators):
            raise UnsupportedError("PyTorch has been patched")
        self.key: Hashable = (
            hashlib.sha256(repr(program).encode()).digest(),
            tuple(map(shape_facts, self._environments.values())),
            global_settings(),
            (cache.source_version(), sys.version, np.__version__, sympy.__version__),
        )

    def _argument(self, argument: Any) -> Any:
        value = self._describe(argument.value) if isinstance(argument, ConstantArgument) else None
        return type(argument).__name__, argument.name, value

    def _describe(self, item: Any) -> Any:
        """As nested lists and tuples, whose `repr` leaves nothing out."""
        if type(item) in _PRINTED:
            return item
        match item:
            case Node():
                return "node", item.name
            case FakeTensor():
                return self._example(item)
            case tuple() | list():
                return type(item).__name__, list(map(self._describe, item))
            case dict():
                return "dict", self._describe(list(item.items()))
            case slice():
                return "slice", self._describe((item.start, item.stop, item.step))
            case GraphModule():
                return "graph", [self._node(node, item) for node in item.graph.nodes]
            case Tensor():
                return "tensor", _layout(item), _contents(item)
        if type(item) in (float, complex):  # `repr` hides the sign of a NaN
            return type(item).__name__, struct.pack("dd", item.real, item.imag)
        if isinstance(item, SYMBOLIC):
            self._environments[id(item.node.shape_env)] = item.node.shape_env
            return type(item).__name__, str(item.node.expr), item.node.hint
        raise UnsupportedError(f"it holds a {type(item).__name__}")

    def _node(self, node: Node, module: GraphModule) -> Any:
        if node.op == "get_attr":
            target = node.target, self._describe(attribute_of(module, node))
        elif node.op == "call_function":
            target = self._operator(node.target)
        elif node.op in ("placeholder", "output"):
            target = None
        else:
            raise UnsupportedError(f"it has a {node.op} node")
        place = self.places.setdefault(place_of(origin_of(node)), len(self.places))
        return (
            node.name,
            node.op,
            target,
            place,
            self._describe((node.args, node.kwargs, node.meta.get("val"))),
        )

    def _operator(self, target: Any) -> Any:
        if target not in self._operators:
            if isinstance(target, OpOverload) and target.namespace not in _NAMESPACES:
                raise UnsupportedError(f"{target} is a custom operator")
            if isinstance(target, HigherOrderOperator) and target.name() not in _REGIONS:
                raise UnsupportedError(f"{target} may depend on more than its arguments")
            self._operators[target] = name_of(target)
        return self._operators[target]

    def _example(self, example: Tensor) -> Any:
        storage = self._storages.setdefault(storage_identity(example), len(self._storages))
        layout = self._describe((*_layout(example), example.storage_offset()))
        return "example", layout, storage, may_have_been_written(example)


def place_of(origin: Origin) -> Origin:
    return Origin("", origin.module, origin.line)


def traced_as_fake(exported: ExportedProgram) -> set[str | None]:
    """Decomposing makes parameters and buffers fake, but not constants."""
    specs = exported.graph_signature.input_specs
    return {x.target for x in specs if x.kind in (InputKind.PARAMETER, InputKind.BUFFER)}


def _own_tensors(tensors: Mapping[str, Any], by_value: set[str]) -> Any:
    layouts, names = {name: _layout(x) for name, x in tensors.items()}, sorted(by_value)
    with ThreadPoolExecutor() as pool:
        contents = list(pool.map(_contents, (tensors[name] for name in names)))
    return layouts, _overlaps(tensors), names, contents


def _layout(tensor: Any) -> tuple[Any, ...]:
    if type(tensor) not in (Tensor, torch.nn.Parameter, FakeTensor):
        raise UnsupportedError(f"it holds a {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise UnsupportedError("it holds a tensor that is not dense")
    flags = tensor.is_conj(), tensor.is_neg(), tensor.requires_grad
    return tensor.dtype, tensor.device, tuple(tensor.shape), tensor.stride(), flags


def _contents(tensor: Tensor) -> Hashable:
    return Weight("", to_array(unexposed(tensor))).fingerprint()


def _overlaps(tensors: Mapping[str, Tensor]) -> Any:
    """Where each tensor starts, from the first of those that overlap it. That tells which are tied."""
    found, first, start, end = {}, "", 0, 0
    for name, x in sorted(tensors.items(), key=lambda pair: pair[1].data_ptr()):
        if x.numel():
            if x.data_ptr() >= end:
                first, start = name, x.data_ptr()
            end = max(end, x.data_ptr() + extent(x.shape, x.stride()) * x.element_size())
            found[name] = first, x.data_ptr() - start
    return sorted(found.items())
