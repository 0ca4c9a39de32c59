"""One callable graph. Sizes that outgrow the device's buffers get a variant, and so does determinism."""

from collections.abc import Sequence
from typing import Any

from pumice.errors import FormatError, InputError
from pumice.execution.budget import DeviceBudget
from pumice.execution.lifetime import Lifetime
from pumice.execution.variant import OnDevice, Variant
from pumice.ir import Array, Graph
from pumice.ir.control import READ_PREFIX, read_symbols
from pumice.ir.symbolic import Sizes
from pumice.ir.verify import InvalidGraphError, ShapeConstraints
from pumice.passes.sharding import WeightShards
from pumice.runtime import ComputeGraph
from pumice.runtime.compute_graph import Allocate, Progress, release_unused
from pumice.runtime.nodes import Timing
from pumice.vulkan import Allocation

_VARIANTS_KEPT = 4


class EntryPoint:
    """Inputs and results that are device memory are the first device's. Others trade through the host."""

    def __init__(
        self,
        graph: Graph,
        budgets: Sequence[DeviceBudget],
        shards: WeightShards,
        lifetime: Lifetime,
        sizes: Sizes,
        progress: Progress,
        tune: bool,
        constraints: ShapeConstraints | None,
        on_device: OnDevice,
    ) -> None:
        """Made by `Executable.add`."""
        if constraints is None and read_symbols(graph):
            constraints = ShapeConstraints(graph, is_trusted=True)
        self._lifetime, self._constraints = lifetime, constraints
        self._budgets, self._shards, self._on_device = budgets, shards, on_device
        self.graph, self.device = graph, budgets[0].device
        self.states = graph.states()
        if sizes:
            self._check(sizes)
        self._variants = [Variant(graph, budgets, shards, sizes, progress, tune, on_device)]
        """The one that ran last comes first. Only it holds activations."""

    @property
    def partitions(self) -> int:
        return sum(len(variant.schedule.steps) for variant in self._variants[:1])

    @property
    def computes(self) -> list[ComputeGraph]:
        return [compute for variant in self._variants[:1] for compute in variant.schedule.computes]

    def run(
        self,
        inputs: Sequence[Array | Allocation],
        sizes: Sizes,
        on_device: bool,
        timings: list[Timing] | None = None,
        allocate: Allocate | None = None,
    ) -> list[Any]:
        """The graph's outputs: arrays, device memory, or what a host call gave. None for an assignment, and
        the number for a size that was read.

        Those that stay `on_device` get their memory from `allocate`, if there is one.
        """
        self._lifetime.require()
        with self._lifetime.lock:  # `in_use`, without the microseconds that a context manager costs
            self._lifetime.require()
            if self._constraints is not None and sizes:
                self._check(sizes)
            if not self._variants[0].serves(sizes):
                self._switch_to(sizes)
            return self._variants[0].run(inputs, sizes, on_device, timings, allocate, self._check)

    def let_go(self) -> None:
        self.graph, self.states, self._constraints = Graph((), ()), {}, None
        self._variants, self._budgets = [], []

    def _switch_to(self, sizes: Sizes) -> None:
        for compute in self.computes:
            compute.release()
        for budget in self._budgets:
            release_unused(budget.device)
        found = next((variant for variant in self._variants if variant.serves(sizes)), None) or Variant(
            self.graph, self._budgets, self._shards, sizes, lambda *_: None, False, self._on_device
        )
        self._variants = [found, *(x for x in self._variants if x is not found)][:_VARIANTS_KEPT]

    def _check(self, sizes: Sizes) -> None:
        if self._constraints is None:
            return
        try:
            self._constraints.check(sizes)
        except InvalidGraphError as error:
            if any(name.startswith(READ_PREFIX) for name in sizes):
                raise InputError(
                    f"The model cannot take the sizes that the data gave, {sizes}: {error}"
                ) from error
            raise FormatError(
                f"The loaded graph is not valid for the sizes {dict(sizes)}: {error}"
            ) from error
