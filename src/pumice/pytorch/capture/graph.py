"""Captures a model with `torch.export`, and brings it down to the IR."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch.export import ExportedProgram

from pumice.errors import InputError
from pumice.garbage import collector_paused
from pumice.ir import Array, DType, Graph
from pumice.ir.signature import Signature
from pumice.pytorch.capture.example_aliases import aliased_examples
from pumice.pytorch.capture.export import as_module, asked_ranges, decompose, export
from pumice.pytorch.capture.graph_cache import cached_translation
from pumice.pytorch.capture.layouts import layout_dependence
from pumice.pytorch.capture.size_one import recording_branches, warn_of_branches, warn_of_sizes_from_data
from pumice.pytorch.capture.structure import (
    argument_trees,
    call_specs,
    plain_defaults,
    positional_names,
    tree_of,
)
from pumice.pytorch.capture.translation import Settings, translate
from pumice.pytorch.compat.workarounds import keeping_guards, tracing


@tracing()
@collector_paused()
def capture(
    model: object,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any = None,
    as_array: Callable[[object], Array | None] = lambda _: None,
    dtypes: Collection[DType] = frozenset(DType),
    observe: Callable[[ExportedProgram], None] | None = None,
) -> tuple[Graph, Signature]:
    """`as_array` gives the elements of an example that is a tensor, but not PyTorch's.

    Operators on types other than `dtypes` become host calls. `observe` is shown the functional graph, and
    the result then names its values after that graph's nodes.
    """
    asked = asked_ranges(dynamic_shapes)
    with ExitStack() as stack:
        if isinstance(model, ExportedProgram):
            if dynamic_shapes is not None:
                raise InputError(
                    "an ExportedProgram has its shapes already: give dynamic_shapes to torch.export"
                )
            exported = keeping_guards(model)
            names = list(exported.module_call_graph[0].signature.forward_arg_names or [])
            stack.enter_context(aliased_examples(exported.graph_module))
            dependence, defaults = layout_dependence(exported.graph_module), {}
        else:
            module = as_module(model)
            with recording_branches() as branches:
                exported, dependence = export(module, args, kwargs, dynamic_shapes, as_array)
            warn_of_branches(branches, exported.range_constraints, asked)
            names, defaults = positional_names(module.forward), plain_defaults(module.forward)
        warn_of_sizes_from_data(dependence.sizes)
        settings = Settings(dependence, asked, dtypes)
        if observe is None:
            made = cached_translation(exported, settings)
        else:
            observe(functional := decompose(exported))
            made, _ = translate(functional, settings, names_values=True)
    if isinstance(model, ExportedProgram) and made.written:
        warnings.warn(
            "this ExportedProgram writes to an input, and torch.export drops a contiguous() that copies "
            "nothing for the example. If the model has one, give that input the example's strides in every "
            "call, or compile the model itself",
            stacklevel=2,
        )
    given, returned = call_specs(exported)
    parameters, positional = argument_trees(given, made.arguments, names)
    result = tree_of(returned, iter(made.results))
    return made.graph, Signature(parameters, positional, result, made.written, made.guards, defaults)
