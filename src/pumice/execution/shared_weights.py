"""Lets programs that have equal constants hold them on the device once."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from weakref import WeakValueDictionary

from pumice.execution.budget import Site
from pumice.ir import Graph, ops
from pumice.lowering import Resident

_held: WeakValueDictionary[Hashable, Resident] = WeakValueDictionary()


@contextmanager
def shared_residents(graph: Graph, sites: Sequence[Site]) -> Iterator[None]:
    """Gives `sites` the constants that their devices have already. Those that the block adds are offered on.

    They are known by their contents, because folding makes new arrays for each graph.
    """
    prints = {x.op.weight: x.op.weight.fingerprint() for x in graph.values if isinstance(x.op, ops.Constant)}
    for site, (weight, contents) in product(sites, prints.items()):
        if (found := _held.get((site.device, contents))) is not None:
            site.residents[weight] = found
    yield
    for site, (weight, contents) in product(sites, prints.items()):
        if weight in site.residents:
            _held[site.device, contents] = site.residents[weight]
