"""Tells whether lowering would store a tensor that one buffer cannot hold, and shards the graph if so."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from pumice.errors import UnsupportedError
from pumice.execution.budget import DeviceBudget
from pumice.ir import DType, Graph, Size, TensorType, Value, build, control, ops
from pumice.ir.attention_passes import without_passes
from pumice.ir.symbolic import Sizes, evaluate
from pumice.kernels.registry import supporting
from pumice.lowering import grouped
from pumice.lowering.counts import large_counts
from pumice.passes.find_attention import find_attention
from pumice.passes.partition import GpuPart, partition
from pumice.passes.sharding import Limit, ShardedGraph, WeightShards, shard
from pumice.passes.sharding.search import MAY_EXPAND
from pumice.passes.specialize import specialize
from pumice.runtime.arena import page_of
from pumice.runtime.transfer import MOST_BYTES, MOST_ELEMENTS, check_counts, concrete
from pumice.spirv import Capabilities

_NEGLIGIBLE = 1 / 16
"""Of the limit. A primitive whose tensors are this small has no temporary that matters."""
_MAY_VANISH = (ops.View, ops.Pad, ops.Concat, ops.Scatter, ops.Reduce, ops.Scan)


class Sharding(NamedTuple):
    sharded: ShardedGraph
    is_specialized: bool
    """It holds only for the sizes at which it was made."""


def limit_of(budgets: Sequence[DeviceBudget], sizes: Sizes) -> Limit:
    """The least of the devices' limits, so that any shard can go to any of them."""
    return Limit(min(MOST_BYTES, *(page_of(budget.device) for budget in budgets)), MOST_ELEMENTS, sizes)


def sharded_if_oversize(
    graph: Graph, limit: Limit, devices: Sequence[Capabilities], weights: WeightShards
) -> Sharding | None:
    """None if the graph can be lowered as it is. Sizes stay dynamic where cutting static axes is enough."""
    temporaries = _Temporaries(limit, devices)
    if not any(limit.refuses(type) for x in graph.values for type in (x.type, *temporaries(x))):
        return None
    if not any(_is_oversize(graph, limit, device) for device in devices):  # the large ones are fused away
        return None

    if any(isinstance(x.op, control.Control | control.ReadSize) for x in graph.values):
        raise UnsupportedError(
            "A tensor is too large for one buffer, and a graph with branches, loops or sizes that depend on "
            "the data cannot be sharded"
        )

    def has_kernel(attention: Value) -> bool:
        return all(supporting(attention, device) for device in devices)

    def is_worth_fusing(attention: Value) -> bool:
        return limit.refuses(_scores(attention)) and has_kernel(attention)

    def sharded(graph: Graph) -> ShardedGraph:
        # Shards of written-out attention would no longer be recognised, and all its scores would be stored.
        found = shard(find_attention(graph, is_worth_fusing), limit, temporaries, weights)
        if all(has_kernel(x) for x in found.graph.values if _has_score_mods(x)):
            return found
        return shard(graph, limit, temporaries, weights)

    graph = _with_distinct_outputs(without_passes(graph), limit)
    if not limit.sizes:
        return Sharding(sharded(graph), False)
    if not any(_convolves_dynamic_image(x, limit) for x in graph.values):
        with suppress(UnsupportedError):
            check_counts(large_counts(graph), limit.sizes)  # the pass checks only static positions
            return Sharding(sharded(graph), False)
    return Sharding(sharded(_specialized(graph, limit.sizes)), True)


def holds(limit: Limit, types: Iterable[TensorType], counts: Iterable[tuple[Size, TensorType]]) -> bool:
    """Whether a buffer holds each of the `types`, and kernels can count so far."""
    return not any(map(limit.refuses, types)) and all(
        evaluate(count, limit.sizes) <= limit.elements for count, _ in counts
    )


class _Temporaries:
    """What lowering stores on the way to a primitive's result, found by lowering it alone."""

    def __init__(self, limit: Limit, devices: Sequence[Capabilities]) -> None:
        self._limit, self._devices = limit, devices
        self._known: dict[Hashable, list[TensorType]] = {}

    def __call__(self, value: Value) -> list[TensorType]:
        if not isinstance(value.op, MAY_EXPAND) or _has_score_mods(value):
            return []
        types = value.type, *(x.type for x in value.operands)
        scores = [_scores(value)] if isinstance(value.op, ops.Attention) else []
        if all(self._limit.share(x.dtype, x.shape) <= _NEGLIGIBLE for x in (*types, *scores)):
            return []
        if (key := (value.op, types)) not in self._known:
            inputs = tuple(Value(ops.Input("operand"), [], x.dtype, x.shape) for x in value.operands)
            alone = Graph(inputs, (Value(value.op, inputs, value.dtype, value.shape),))
            self._known[key] = [x.type for device in self._devices for x in grouped(alone, device)[1]]
        return self._known[key]


def _is_oversize(graph: Graph, limit: Limit, device: Capabilities) -> bool:
    for part in partition(graph):
        if isinstance(part, GpuPart):
            expanded, groups = grouped(part.graph, device)
            weights = [x for x in expanded.values if isinstance(x.op, ops.Persistent)]
            stored = *weights, *expanded.inputs, *groups, *expanded.outputs
            if not holds(limit, (x.type for x in stored), large_counts(expanded)):
                return True
    return False


def _convolves_dynamic_image(value: Value, limit: Limit) -> bool:
    """Cut by channels alone, each shard of a convolution would need a partial sum from every other."""
    images = (value, value.operands[0]) if isinstance(value.op, ops.Conv) else ()
    return any(limit.refuses(x.type) and not isinstance(x.numel, int) for x in images)


def _scores(attention: Value) -> TensorType:
    query, key, *_ = attention.operands
    return TensorType(DType.FLOAT32, (*query.shape[:-1], key.shape[-2]))


def _has_score_mods(value: Value) -> bool:
    """Such attention has a fused kernel or none."""
    return isinstance(value.op, ops.Attention) and bool(value.op.score_mods)


def _with_distinct_outputs(graph: Graph, limit: Limit) -> Graph:
    """A slice may turn out to be a whole shard or tensor, and two results would then share memory."""
    outputs = [
        build.copy(x) if isinstance(x.op, _MAY_VANISH) and not limit.refuses(x.type) else x
        for x in graph.outputs
    ]
    return Graph(graph.inputs, tuple(outputs))


def _specialized(graph: Graph, sizes: Sizes) -> Graph:
    inputs = tuple(Value(x.op, [], x.dtype, concrete(x.type, sizes).shape) for x in graph.inputs)
    return Graph(inputs, tuple(specialize(graph, inputs, sizes)))
