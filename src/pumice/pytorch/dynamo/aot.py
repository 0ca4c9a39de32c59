"""The graphs of `torch.compile`: split into forward and backward by AOTAutograd, then translated."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pumice.ir import DType, Graph, Order
from pumice.ir.indexing import row_major
from pumice.ir.signature import Container, InputLeaf, Signature
from pumice.pytorch.capture.eager_writes import eager_writes
from pumice.pytorch.compat.aot import (
    TracingContext,
    aot_autograd,
    boxed,
    dense_tangents,
    exact_integers,
    static_inputs,
)
from pumice.pytorch.compat.resampling import integer_resampling_whole
from pumice.pytorch.compat.workarounds import guard_tensors_of_modules, tracing
from pumice.pytorch.dynamo.input_aliases import InputAliases
from pumice.pytorch.dynamo.output_views import split_off_views
from pumice.pytorch.dynamo.partition import partition
from pumice.pytorch.dynamo.strides import with_strides
from pumice.pytorch.translate.boundary import Boundary, is_on_vk
from pumice.pytorch.translate.clones import storage_of
from pumice.pytorch.translate.decompose import training_decompositions
from pumice.pytorch.translate.registry import is_random
from pumice.pytorch.translate.sizes import Symbols, hint_of

SEED = "(seed)"
Runner = Callable[[Sequence[Any]], list[Any]]


@dataclass(frozen=True)
class Traced:
    """A graph that takes one flat list of arguments, weights among them, and returns another."""

    graph: Graph
    signature: Signature
    persistent: frozenset[int]
    """The arguments that are a module's own tensors, and that the graph does not change."""
    stage: str
    """Either "inference", or in training "forward" or "backward"."""
    on_vk: bool
    """Whether it works on "vk" tensors. If it draws random numbers there, its last argument is a seed."""
    draws_for_cpu: bool
    """Whether it draws random numbers for CPU tensors, which must follow the CPU's generator."""
    orders: Mapping[int, Order | None]
    """How the results on "vk" should lie. None for one that only the backward pass sees."""


def compile_graph(
    module: GraphModule,
    examples: Sequence[Any],
    dtypes: Collection[DType],
    make_runner: Callable[[Traced], Runner],
) -> Callable[..., Any]:
    def compiler(stage: str) -> Callable[[GraphModule, Any], Callable[[list[Any]], list[Any]]]:
        def compile_stage(functional: GraphModule, _examples: Any) -> Callable[[list[Any]], list[Any]]:
            tokens = _effect_tokens(functional)
            visible = _visible_results(stage, len(tokens))
            seen = {storage_of(x) for x in _returned(functional)[:visible] if isinstance(x, Node)}
            take_views, returned = split_off_views(functional, visible), _returned(functional)
            on_vk = [isinstance(x, Node) and is_on_vk(x) for x in returned]
            orders = {
                at: None if stage == "forward" and on_vk[at] and storage_of(x) not in seen else order
                for at, x in enumerate(returned)
                if (order := _stride_order(x)) is not None
            }
            graph, signature = _translate(functional, dtypes)
            run = make_runner(
                Traced(
                    graph,
                    signature,
                    _persistent(stage, static, len(tokens)),
                    stage,
                    any(map(is_on_vk, functional.graph.nodes)),
                    any(is_random(x.target) and not is_on_vk(x) for x in functional.graph.nodes),
                    {at: order for at, order in orders.items() if on_vk[at]},
                )
            )

            elsewhere = [(at, orders.get(at)) for at, stays in enumerate(on_vk) if not stays]

            def call(args: list[Any]) -> list[Any]:
                for at in tokens:  # which only order effects, and may arrive as None
                    args[at] = torch.empty(0)
                results = run(args)
                for at, order in elsewhere:
                    results[at] = with_strides(_off_vk(results[at]), order)
                return take_views(args, results)

            return boxed(call)

        return compile_stage

    guard_tensors_of_modules()
    static = static_inputs(module, examples)
    backend = aot_autograd(
        inference_compiler=compiler("inference"),
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        decompositions=training_decompositions(),
        partition_fn=partition,
    )
    with tracing(), eager_writes(module), integer_resampling_whole(), dense_tangents(), exact_integers():
        return InputAliases(module).corrected(backend(module, examples))


@tracing()  # a backward graph arrives later, at its first use
def _translate(module: GraphModule, dtypes: Collection[DType]) -> tuple[Graph, Signature]:
    boundary = Boundary(module, Symbols({}), dtypes)
    parameters = {node.name: boundary.add_argument(node) for node in boundary.placeholders}
    if boundary.add_seed():
        parameters[SEED] = InputLeaf("int32", (2,))
    boundary.translator.run()
    results = [boundary.add_result(*pair) for pair in boundary.translator.results()]
    result = Container(list, dict(enumerate(results)), lambda items: dict(enumerate(items)), list)
    return boundary.graph(), Signature(parameters, tuple(parameters), result, {}, ())  # Dynamo has the guards


def _effect_tokens(module: GraphModule) -> list[int]:
    """Their positions among the arguments."""
    calls = module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects)
    given = enumerate(module.graph.find_nodes(op="placeholder"))
    return [at for at, node in given if any(call.args[0] is node for call in calls)]


def _returned(module: GraphModule) -> list[Any]:
    return list(module.graph.output_node().args[0])  # type: ignore[arg-type]


def _forward_facts(stage: str) -> Any:
    """What AOTAutograd knows of a forward graph's inputs and outputs, or None."""
    context = TracingContext.try_get()
    return None if stage == "backward" or context is None else context.fw_metadata


def _visible_results(stage: str, tokens: int) -> int:
    """Effect tokens come first among the results too, and AOTAutograd's count leaves them out."""
    facts = _forward_facts(stage)
    return 0 if facts is None else tokens + int(facts.num_forward)


def _persistent(stage: str, static: Sequence[bool], tokens: int) -> frozenset[int]:
    """The arguments are the effect tokens, any tensors that the graph itself holds, and then its inputs."""
    facts = _forward_facts(stage)
    if facts is None or len(facts.input_info) < len(static):  # written inputs that overlap have been merged
        return frozenset()
    flags = [True] * (len(facts.input_info) - len(static)) + list(static)
    given = enumerate(zip(flags, facts.input_info, strict=True), start=tokens)
    return frozenset(at for at, (is_static, info) in given if is_static and not info.mutates_data)


def _stride_order(node: Any) -> Order | None:
    """How eager PyTorch would lay this output out. Later views of it count on that."""
    example = node.meta.get("val") if isinstance(node, Node) else None
    if not isinstance(example, torch.Tensor) or example.layout is not torch.strided:
        return None
    strides = [hint_of(x) for x in example.stride()]
    if None in strides or 0 in strides:  # they depend on the data, or it is expanded
        return row_major(example.dim())
    return tuple(sorted(range(example.dim()), key=lambda axis: -strides[axis]))


def _off_vk(result: Any) -> Any:
    return result.cpu() if isinstance(result, torch.Tensor) and result.device.type == "vk" else result
