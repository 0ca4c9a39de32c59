"""A program's kernels and CPU calls, and what flows between them, worked out without a device.

It shows a kernel for each stored value. A device may merge several of them into one dispatch.
"""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from pumice.archive import Entry
from pumice.cli.calling import named_inputs, named_outputs
from pumice.ir import Value, control, ops
from pumice.ir.graph import ancestors
from pumice.ir.signature import InputLeaf, OutputLeaf
from pumice.ir.symbolic import hint
from pumice.ir.types import OPAQUE
from pumice.lowering import grouped
from pumice.passes.partition import GpuPart, HostPart, partition
from pumice.program.saving import TYPICAL_GPU

_DECISIONS = {
    control.ReadSize: "only the size leaves the GPU",
    control.Cond: "its branches run on the GPU",
    **dict.fromkeys((control.WhileLoop, control.ForLoop), "its body runs on the GPU"),
}


@dataclass(eq=False)
class Box:
    kind: str
    """One of "input", "output", "gpu" and "cpu"."""
    title: str
    lines: list[str]
    sources: list["Box"] = field(default_factory=list)


class Outline:
    def __init__(self, entry: Entry) -> None:
        self.boxes: list[Box] = []
        self.partitions: list[dict[str, Any]] = []
        self.activation_bytes = 0
        self._makers: dict[Value, list[Box]] = {}
        names = [name for name, leaf in named_inputs(entry.signature).items() if isinstance(leaf, InputLeaf)]
        for name, value in zip(names, entry.graph.inputs, strict=False):
            self._makers[value] = [self._add("input", name, [_type(value)], [])]
        for part in partition(entry.graph):
            self.partitions.append(self._on_cpu(part) if isinstance(part, HostPart) else self._on_gpu(part))
        for name, leaf in named_outputs(entry.signature).items():
            if isinstance(leaf, OutputLeaf):
                value = entry.graph.outputs[leaf.position]
                self._add("output", name, [_type(value)], self._makers[value])

    def _add(self, kind: str, title: str, lines: list[str], sources: list[Box]) -> Box:
        self.boxes.append(Box(kind, title, list(filter(None, lines)), list(dict.fromkeys(sources))))
        return self.boxes[-1]

    def _on_cpu(self, part: HostPart) -> dict[str, Any]:
        names: dict[bool, list[str]] = {True: [], False: []}
        for value in part.calls:
            op, sources = value.op, [box for x in value.operands for box in self._makers[x]]
            if isinstance(op, ops.HostCall):
                name, reason = op.operator, op.reason
            else:
                name, reason = type(op).__name__, _DECISIONS.get(type(op), "")
            names[bool(reason)].append(name)
            lines = [reason, _module(value), _type(value)]
            self._makers[value] = [self._add("cpu", f"CPU: {name}", lines, sources)] if reason else sources
        return {"on": "CPU", "operators": list(dict.fromkeys(names[True] or names[False]))}

    def _on_gpu(self, part: GpuPart) -> dict[str, Any]:
        graph, groups = grouped(part.graph, TYPICAL_GPU)
        makers = {x: self._makers[source] for x, source in zip(graph.inputs, part.sources, strict=True)}
        first, last = dict.fromkeys(makers, 0), dict.fromkeys(makers, 0)

        def reads(value: Value, step: int) -> tuple[list[Value], list[Box]]:
            inlined = sorted(ancestors([value], stop=makers.__contains__), key=lambda x: x.serial)
            stored = [x for member in inlined for x in member.operands if x in makers] if inlined else [value]
            last.update(dict.fromkeys(stored, step))
            return inlined, [box for x in stored for box in makers[x]]

        for step, (root, group) in enumerate(groups.items()):
            inlined, sources = reads(root, step)
            main = (group.core or group.epilogue)[0]
            working = [x for x in inlined if x.operands and x.origin and not isinstance(x.op, ops.View)]
            operators = dict.fromkeys(_short(x.origin.operator) for x in working if x.origin)
            title = type(main.op).__name__.lower() if group.core else "pointwise"
            makers[root] = [
                self._add("gpu", title, [" + ".join(operators), _module(main), _type(root)], sources)
            ]
            first[root] = last[root] = step
        for result, output in zip(part.results, graph.outputs, strict=False):
            self._makers[result] = reads(output, len(groups))[1]
        changes = [0] * (len(groups) + 2)
        for value in first:
            changes[first[value]] += hint(value.type.nbytes)
            changes[last[value] + 1] -= hint(value.type.nbytes)
        self.activation_bytes += max(accumulate(changes))
        return {"on": "GPU", "kernels": len(groups)}


def _type(value: Value) -> str:
    return "" if value.type == OPAQUE else str(value.type)


def _module(value: Value) -> str:
    return f"in {value.origin.module}" if value.origin and value.origin.module else ""


def _short(operator: str) -> str:
    return operator.split(".")[1] if operator.count(".") == 2 else operator
