"""Runs `torch.export` and its decompositions, around their known faults."""

import inspect
import math
import operator
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from pumice.errors import InputError, UnsupportedError
from pumice.ir import Array
from pumice.pytorch.capture.assignments import Assignments
from pumice.pytorch.capture.data_attribute import DataAsDetached
from pumice.pytorch.capture.eager_writes import eager_writes
from pumice.pytorch.capture.layouts import LayoutDependence, LayoutRecorder, has_gaps, layout_dependence
from pumice.pytorch.capture.resized_outs import refuse_resized_aliases
from pumice.pytorch.capture.shared_state import separate_unused_names
from pumice.pytorch.compat.dispatcher import pytree
from pumice.pytorch.tensors import from_array
from pumice.pytorch.translate.decompose import core_decompositions
from pumice.pytorch.translate.origin import recording_all_frames


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()

        def forward(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        # Export reads the signature, which `dynamic_shapes` refers to. Built-in functions have none.
        is_python = inspect.isfunction(function) or inspect.ismethod(function)
        if is_python:
            forward.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        self.function, self.forward = function, forward


def as_module(model: object) -> torch.nn.Module:
    if isinstance(model, torch.nn.Module):
        return model
    if not callable(model):
        raise InputError(
            f"model must be a module, a function or an ExportedProgram, not {type(model).__name__}"
        )
    return _Function(model)


def export(
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    as_array: Callable[[object], Array | None],
) -> tuple[ExportedProgram, LayoutDependence]:
    try:
        inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"the example inputs do not fit the model: {error}") from error
    register_caches(module)
    stays_on_vk = any(x.device.type == "vk" for x in (*module.parameters(), *module.buffers()))
    examples, structure = pytree.tree_flatten(
        copy_examples((tuple(args), dict(kwargs)), as_array, stays_on_vk, with_elements=False)
    )
    # Gaps would put guards on dynamic sizes that no call needs, so they are kept only where they matter.
    dense = [x.clone() if isinstance(x, torch.Tensor) and has_gaps(x) else x for x in examples]
    exported, dependence = _export(module, pytree.tree_unflatten(dense, structure), dynamic_shapes)
    given = zip(exported.graph_signature.user_inputs, examples, dense, strict=True)
    faithful = [x if name in dependence.inputs else copy for name, x, copy in given]
    if all(map(operator.is_, faithful, dense)):
        return exported, dependence
    exported, again = _export(module, pytree.tree_unflatten(faithful, structure), dynamic_shapes)
    return exported, again._replace(inputs=again.inputs | dependence.inputs)


def _export(
    module: torch.nn.Module, examples: Any, dynamic_shapes: Any
) -> tuple[ExportedProgram, LayoutDependence]:
    recorder, assignments, (args, kwargs) = LayoutRecorder(), Assignments(module), examples
    try:
        with (
            torch.no_grad(),
            recording_all_frames(),
            _while_running(module, recorder, DataAsDetached()),
            assignments.written_back(),
            warnings.catch_warnings(),
        ):
            # Recurrent layers assign to their lists of weights.
            warnings.filterwarnings("ignore", "The tensor attributes .* were assigned during export")
            exported = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:
        raise UnsupportedError(f"torch.export could not capture the model: {error}") from error
    dependence = layout_dependence(exported.graph_module, recorder.asked)
    assignments.settle(exported, dependence.inputs)
    separate_unused_names(exported)
    return exported, dependence


@contextmanager
def _while_running(module: torch.nn.Module, *modes: TorchFunctionMode) -> Iterator[None]:
    """The modes are active only in the call of `module`: what export itself asks is not the model's."""
    with ExitStack() as running:

        def start(*_: object) -> None:
            for mode in modes:
                running.enter_context(mode)

        with (
            module.register_forward_pre_hook(start, prepend=True),
            module.register_forward_hook(lambda *_: running.close(), always_call=True),
        ):
            yield


def copy_examples(
    tree: Any,
    as_array: Callable[[object], Array | None],
    stays_on_vk: bool = True,
    with_elements: bool = True,
) -> Any:
    """A copy each, with a tensor's strides. Export would take one tensor in two places for one input.

    Export reads no elements, and memory that is never written takes no room.
    """

    def copy(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor):
            device = "cpu" if leaf.device.type == "vk" and not stays_on_vk else leaf.device
            if leaf.layout is not torch.strided or leaf.is_nested or leaf.is_quantized:
                return leaf.detach().clone()
            if not with_elements:
                return leaf.new_empty_strided(leaf.shape, leaf.stride(), device=device)
            return _laid_out(leaf.detach().to(device), leaf.stride())
        return leaf if (array := as_array(leaf)) is None else from_array(array.copy())

    return pytree.tree_map(copy, tree)


def _laid_out(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    copy = tensor.new_empty_strided(tensor.shape, strides)
    # An expanded axis has one element, and copy_ refuses to write it twice.
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[distinct].copy_(tensor[distinct])
    return copy


def decompose(exported: ExportedProgram) -> ExportedProgram:
    """Down to a functional graph of core operators, but for those that are translated whole."""
    refuse_resized_aliases(exported.graph_module)
    try:
        with warnings.catch_warnings(), torch.no_grad(), eager_writes(exported.graph_module):
            warnings.simplefilter("ignore", FutureWarning)  # about PyTorch's own use of its pytrees
            decomposed: ExportedProgram = exported.run_decompositions(core_decompositions())
    except Exception as error:
        raise UnsupportedError(f"torch.export could not make the model functional: {error}") from error
    return decomposed


def asked_ranges(dynamic_shapes: Any) -> set[tuple[float, float]]:
    """The ranges that `dynamic_shapes` spells out."""
    bounds = [(getattr(x, "min", None), getattr(x, "max", None)) for x in pytree.tree_leaves(dynamic_shapes)]
    return {
        (low, high if isinstance(high, int) else math.inf) for low, high in bounds if isinstance(low, int)
    }


def register_caches(module: torch.nn.Module) -> None:
    """Export refuses the caches that transformers' models return until their classes are registered."""
    if "transformers" in sys.modules:
        with suppress(ImportError):
            from transformers.exporters.exporter_dynamo import register_cache_pytrees_for_model

            register_cache_pytrees_for_model(module)  # type: ignore[arg-type]
