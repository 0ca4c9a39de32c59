"""Entry points over the same weights and state. A `Program` has one, and a `CausalLM` several."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

import numpy as np

from pumice.execution.budget import DeviceBudget, placement_of
from pumice.execution.entry_point import EntryPoint
from pumice.execution.freeing import register
from pumice.execution.lifetime import Lifetime
from pumice.execution.variant import FROM_THE_HOST, OnDevice
from pumice.ir import Array, DType, Graph, TensorType
from pumice.ir.indexing import row_major
from pumice.ir.ops import Weight
from pumice.ir.symbolic import Sizes
from pumice.ir.verify import ShapeConstraints
from pumice.lowering import Resident
from pumice.passes.sharding import WeightShards
from pumice.passes.sharding.boxes import slices_of
from pumice.passes.sharding.weights import part_of
from pumice.runtime.compute_graph import Progress
from pumice.runtime.transfer import addressable_bytes, download, upload_pieces
from pumice.vulkan import Span


class Executable:
    """It owns the device memory of all its entry points, and runs one call at a time."""

    def __init__(self, budgets: Sequence[DeviceBudget], tune: bool = False, noun: str = "program") -> None:
        """Errors call it by the `noun`."""
        self.budgets, self.device, self._tune = list(budgets), budgets[0].device, tune
        self.lifetime = Lifetime([budget.device for budget in budgets], noun)
        self.entry_points: dict[Hashable, EntryPoint] = {}
        self.shards = WeightShards()
        register(self)

    def __del__(self) -> None:
        self.lifetime.collect(self._let_go)

    @property
    def states(self) -> dict[Weight, TensorType]:
        return {weight: type for entry in self.entry_points.values() for weight, type in entry.states.items()}

    def add(
        self,
        name: Hashable,
        graph: Graph,
        sizes: Sizes,
        progress: Progress = lambda *_: None,
        constraints: ShapeConstraints | None = None,
        on_device: OnDevice = FROM_THE_HOST,
    ) -> EntryPoint:
        """Compile `graph`, and upload the weights and state that no other entry point has brought.

        Memory is set aside for a call with `sizes`. A graph from a file comes with `constraints`, which each
        call's sizes must meet.
        """
        entry = EntryPoint(
            graph,
            self.budgets,
            self.shards,
            self.lifetime,
            sizes,
            progress,
            self._tune,
            constraints,
            on_device,
        )
        self.entry_points[name] = entry
        return entry

    def remove(self, names: Collection[Hashable]) -> None:
        """Free their activations, and the state that only they use."""
        states = self.states.keys()
        for name in names:
            self.entry_points.pop(name).let_go()
        for state in states - self.states.keys():
            for budget in self.budgets:
                for weight in state, *self.shards.of(state).values():
                    budget.residents.pop(weight, None)
        self.lifetime.trim()

    def on_host(self, state: Weight, type: TensorType) -> Span:
        """The memory of a state that the host reads without a copy. Ask before any entry point uses it."""
        residents = self.budgets[0].residents
        if state not in residents:
            memory = self.device.allocate(addressable_bytes(type), on_host=True)
            residents[state] = Resident(memory, row_major(len(type.shape)))
        return residents[state].memory.span()

    def snapshot(self, only: Collection[Weight] | None = None) -> dict[Weight, Weight]:
        """What each state holds now, or `only` some."""
        with self.lifetime.in_use():
            wanted = {weight: x for weight, x in self.states.items() if only is None or weight in only}
            return {weight: Weight(weight.name, self._read(weight, x.dtype)) for weight, x in wanted.items()}

    def restore(self, contents: Mapping[Weight, Weight]) -> None:
        """States that no entry point uses are passed over."""
        with self.lifetime.in_use():
            parts = dict(contents)
            for state, new in contents.items():
                parts |= {shard: part_of(new, box) for box, shard in self.shards.of(state).items()}
            for budget in self.budgets:
                for state, new in parts.items():
                    if resident := budget.residents.get(state):
                        upload_pieces(budget.device, new.pieces(), resident.memory)

    def reset(self) -> None:
        self.restore({weight: weight for weight in self.states})

    def close(self, let_go_of_more: Callable[[], None]) -> None:
        """The owner drops whatever else holds memory in `let_go_of_more`, which no call can overlap."""

        def let_go() -> None:
            let_go_of_more()
            self._let_go()

        self.lifetime.close(let_go)

    def let_go_if_failed(self) -> None:
        devices = self.lifetime.devices
        if self.budgets and any(x.has_failed for x in devices) and self.lifetime.lock.acquire(blocking=False):
            for budget in self.budgets:
                budget.residents.clear()
                budget.ring = None
            self._let_go()
            self.lifetime.lock.release()
            for device in devices:
                device.trim()

    def _read(self, state: Weight, dtype: DType) -> Array:
        if shards := self.shards.of(state):
            contents = np.empty(state.shape, state.dtype)
            for box, shard in shards.items():
                contents[slices_of(box)] = self._read(shard, dtype)
            return contents
        if not any(state in budget.residents for budget in self.budgets):  # a shard that no kernel touches
            return state.array
        return download(*placement_of(state, self.budgets), TensorType(dtype, state.shape))

    def _let_go(self) -> None:
        for entry in self.entry_points.values():
            entry.let_go()
        self.budgets, self.entry_points = [], {}
