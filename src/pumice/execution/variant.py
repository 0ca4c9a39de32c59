"""A graph compiled for some of its sizes: as it is, or in shards where a tensor would outgrow a buffer."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pumice.environment import wants_determinism
from pumice.execution.budget import DeviceBudget
from pumice.execution.oversize import holds, limit_of, sharded_if_oversize
from pumice.execution.schedule import Schedule
from pumice.execution.sharded_call import ShardedCall
from pumice.ir import Array, Graph, TensorType, ops
from pumice.ir.control import typical_reads
from pumice.ir.symbolic import Sizes, bounds
from pumice.lowering import offers_of
from pumice.lowering.counts import large_counts
from pumice.passes.sharding import WeightShards
from pumice.runtime.compute_graph import Allocate, Progress
from pumice.runtime.nodes import Timing
from pumice.vulkan import Allocation


class OnDevice(NamedTuple):
    """What calls are expected to keep in device memory of their own, so that no room is set aside for it."""

    inputs: Collection[int] = ()
    """Their positions."""
    outputs: bool = False


FROM_THE_HOST = OnDevice()


class Variant:
    def __init__(
        self,
        graph: Graph,
        budgets: Sequence[DeviceBudget],
        shards: WeightShards,
        sizes: Sizes,
        progress: Progress,
        tune: bool,
        on_device: OnDevice,
    ) -> None:
        self._typical_reads = typical_reads(graph)
        sizes = {**sizes, **self._typical_reads}
        self._graph, self._limit = graph, limit_of(budgets, dict(sizes))
        offers = [offers_of(x.device) for x in budgets]
        self._is_deterministic = offers[0].deterministic
        sharding = sharded_if_oversize(graph, self._limit, offers, shards)
        self._sharded = sharding.sharded if sharding else None
        self._is_specialized = sharding is not None and sharding.is_specialized
        lowered = self._sharded.graph if self._sharded else graph
        brought = {lowered.inputs[at] for at in on_device.inputs}
        if self._sharded:
            brought |= {x.value for at in on_device.inputs for x in self._sharded.inputs[at]}
        elif on_device.outputs:
            brought.update(lowered.outputs)
        self.schedule = Schedule(lowered, budgets, sizes, progress, tune, brought)
        computes = self.schedule.computes
        self._types = set(filter(self._may_outgrow, {x.type for compute in computes for x in compute.values}))
        self._counts = [count for compute in computes for count in compute.counts]
        self._served = deque([self._limit.sizes], maxlen=64)
        if self._sharded:
            self._counts += large_counts(graph)
            uploaded = {weight for budget in budgets for weight in budget.residents}
            for constant in {x.op.weight for x in graph.values if isinstance(x.op, ops.Constant)}:
                shards.let_go(constant, uploaded)

    def serves(self, sizes: Sizes) -> bool:
        if not self._is_deterministic and wants_determinism():
            return False
        sizes = {**sizes, **self._typical_reads} if self._typical_reads else sizes
        if not sizes or sizes in self._served or not (self._is_specialized or self._types or self._counts):
            return True
        if self._is_specialized or not holds(replace(self._limit, sizes=sizes), self._types, self._counts):
            return False
        self._served.appendleft(dict(sizes))
        return True

    def run(
        self,
        inputs: Sequence[Array | Allocation],
        sizes: Sizes,
        on_device: bool,
        timings: list[Timing] | None,
        allocate: Allocate | None,
        check: Callable[[Sizes], None],
    ) -> list[Any]:
        if self._sharded is None:
            return self.schedule.run(inputs, sizes, on_device, timings, allocate, check)
        call = ShardedCall(self._graph, self._sharded, self.schedule.device, sizes, on_device)
        return call.joined(self.schedule.run(call.cut(inputs), sizes, on_device, timings))

    def _may_outgrow(self, type: TensorType) -> bool:
        most = bounds(type.numel)[1]
        return most > min(self._limit.elements, self._limit.nbytes / type.dtype.itemsize)
