"""What compiling made of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pumice.execution.entry_point import EntryPoint
from pumice.ir import ops
from pumice.ir.control import typical_reads
from pumice.runtime import ComputeGraph, NodeKind
from pumice.units import readable_bytes


@dataclass(frozen=True, kw_only=True)
class Report:
    """Figures that depend on shapes are for the example inputs, passed from the host."""

    device: str
    cpu_ops: list[str]
    """The names of operators that run in PyTorch on the CPU."""
    partitions: int
    """The parts that run in turn, on the GPU and on the CPU."""
    dispatches: int
    """Kernel launches in one call, staging included."""
    copies: int
    """Copy nodes left, staging aside. One that shares its source's memory is not dispatched."""
    weight_bytes: int
    """Of the weights and state on the device."""
    activation_bytes: int
    offloaded_bytes: int = 0
    """Of the weights that `offload=True` keeps in host memory."""
    ring_bytes: int = 0
    """Of the device memory through which those are streamed."""

    def __str__(self) -> str:
        rows = {
            "Device": self.device,
            "Operators on the CPU": ", ".join(self.cpu_ops) or "none",
            "Partitions": self.partitions,
            "Dispatches": self.dispatches,
            "Copies": self.copies,
            "Weights": readable_bytes(self.weight_bytes),
            "Activations": readable_bytes(self.activation_bytes),
        }
        if self.offloaded_bytes:
            way = (
                f"streamed through {readable_bytes(self.ring_bytes)}" if self.ring_bytes else "read in place"
            )
            rows["Offloaded weights"] = f"{readable_bytes(self.offloaded_bytes)} on the host, {way}"
        width = max(map(len, rows))
        return "\n".join(f"{name:{width}}  {value}" for name, value in rows.items())


def report_of(entry: EntryPoint, sizes: Mapping[str, int]) -> Report:
    calls = [x.op for x in entry.graph.values if isinstance(x.op, ops.HostCall)]
    sizes = {**sizes, **typical_reads(entry.graph)}
    recordings = [compute.recording(sizes) for compute in entry.computes]
    nodes = [node for compute in entry.computes for node in compute.execute_nodes]
    used = dict.fromkeys(compute.device for compute in entry.computes)
    report = Report(
        device=", ".join(device.info.name for device in used or [entry.device]),
        cpu_ops=list(dict.fromkeys(call.operator for call in calls if call.reason)),
        partitions=entry.partitions,
        dispatches=sum(len(recording.nodes) for recording in recordings),
        copies=sum(node.kind is NodeKind.COPY for node in nodes),
        weight_bytes=0,
        activation_bytes=sum(recording.plan.arena_bytes for recording in recordings),
    )
    return with_weights_of(entry.computes, report)


def with_weights_of(computes: Sequence[ComputeGraph], report: Report) -> Report:
    weights = {memory for compute in computes for memory in compute.weights.values()}
    offloaded = {memory for compute in computes for memory in compute.offloaded.values()}
    return replace(
        report,
        weight_bytes=sum(memory.size for memory in weights - offloaded),
        offloaded_bytes=sum(memory.size for memory in offloaded),
        ring_bytes=sum(ring.size for ring in {compute.ring for compute in computes} if ring is not None),
    )
