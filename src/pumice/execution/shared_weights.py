"""Lets programs that have equal constants hold them on the device once."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from weakref import WeakValueDictionary

from pumice.execution.budget import DeviceBudget
from pumice.ir import Graph, ops
from pumice.lowering import Resident

_held: WeakValueDictionary[Hashable, Resident] = WeakValueDictionary()


@contextmanager
def shared_residents(graph: Graph, budgets: Sequence[DeviceBudget]) -> Iterator[None]:
    """Reuses the constants that the devices hold already, and shares those that the block uploads.

    They are known by their contents, because folding makes new arrays for each graph.
    """
    prints = {x.op.weight: x.op.weight.fingerprint() for x in graph.values if isinstance(x.op, ops.Constant)}
    for budget, (weight, contents) in product(budgets, prints.items()):
        if (found := _held.get((budget.device, contents))) is not None:
            budget.residents[weight] = found
    yield
    for budget, (weight, contents) in product(budgets, prints.items()):
        if weight in budget.residents:
            _held[budget.device, contents] = budget.residents[weight]
