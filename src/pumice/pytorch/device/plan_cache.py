"""Plans on disk, as JSON. With them, a later process neither traces nor generates code."""

import base64
import json
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from pumice import cache
from pumice.archive.sizes import SizeReader, SizeWriter
from pumice.ir import DType, TensorType
from pumice.lowering.kernel_cache import describe_binary, reader_of, restore_binary
from pumice.pytorch.device import memory
from pumice.pytorch.device.plans import Plan, Result
from pumice.runtime import ExecuteNode, GraphValue, Role
from pumice.runtime.immediate import DirectGraph


def load(key: Hashable) -> list[Plan]:
    if cache.folder() is None:
        return []
    return cache.load("plans", _complete(key), lambda data: list(map(_restore, json.loads(data)))) or []


def store(key: Hashable, plans: Sequence[Plan]) -> None:
    """Those with constant tensors are left out. They are rare, and their elements are on the device."""
    kept = [plan for plan in plans if plan.graph is None or not plan.graph.constants]
    if kept and cache.folder() is not None:
        cache.store("plans", _complete(key), json.dumps(list(map(_describe, kept))).encode())


def _complete(key: Hashable) -> Hashable:
    return cache.source_version(), str(torch.__version__), memory.device().capabilities, key


def _describe(plan: Plan) -> dict[str, Any]:
    writer = SizeWriter()
    return {
        "units": plan.units,
        "guards": [writer.size(guard) for guard in plan.guards],
        "graph": plan.graph and _describe_graph(plan.graph, writer),
        "results": [
            (str(x.dtype).removeprefix("torch."), writer.sizes(x.shape), x.order) for x in plan.results
        ],
        "structure": plan.structure,
        "seeded": plan.seeded,
        "symbols": writer.symbols,
    }


def _restore(entry: dict[str, Any]) -> Plan:
    reader = reader_of(entry["symbols"])
    return Plan(
        entry["units"],
        [reader.size(guard) for guard in entry["guards"]],
        entry["graph"] and _restore_graph(entry["graph"], reader),
        [
            Result(getattr(torch, x), reader.sizes(shape), tuple(order))
            for x, shape, order in entry["results"]
        ],
        entry["structure"],
        entry["seeded"],
    )


def _describe_graph(graph: DirectGraph, writer: SizeWriter) -> dict[str, Any]:
    values = graph.values

    def typed(type: TensorType) -> Any:
        return type.dtype.value, writer.sizes(type.shape)

    return {
        "values": [typed(value.type) for value in values],
        "given": [values.index(value) for value in graph.given],
        "words": graph.words,
        "counts": [(writer.size(count), typed(type)) for count, type in graph.counts],
        "nodes": [
            {
                "binary": describe_binary(node.kernel, writer),
                "code": base64.b64encode(node.kernel.code).decode(),
                "arguments": [values.index(value) for value in node.arguments],
                "label": node.label,
                "sizes": [
                    writer.size(x) for x in (node.groups, node.flops, node.instructions, *node.traffic)
                ],
            }
            for node in graph.nodes
        ],
    }


def _restore_graph(entry: dict[str, Any], reader: SizeReader) -> DirectGraph:
    def typed(dtype: str, shape: Any) -> TensorType:
        return TensorType(DType(dtype), reader.sizes(shape))

    def node(item: dict[str, Any]) -> ExecuteNode:
        groups, flops, instructions, *traffic = map(reader.size, item["sizes"])
        return ExecuteNode(
            restore_binary(item["binary"], base64.b64decode(item["code"]), reader),
            tuple(values[at] for at in item["arguments"]),
            groups,
            label=item["label"],
            flops=flops,
            instructions=instructions,
            traffic=tuple(traffic),
        )

    values = [GraphValue(typed(*type), Role.ACTIVATION) for type in entry["values"]]
    counts = [(reader.size(count), typed(*type)) for count, type in entry["counts"]]
    return DirectGraph(
        list(map(node, entry["nodes"])), [values[at] for at in entry["given"]], entry["words"], counts
    )
