"""Finds the results of a pointwise kernel that may be written over one of its sources."""

from collections.abc import Callable, Collection, Mapping

from pumice.ir import Order, Value
from pumice.lowering.merging import FusedKernel, computed_for, loaded_by, read_at_other_indices


def overwritable(
    kernel: FusedKernel,
    stored: Collection[Value],
    orders: Mapping[Value, Order],
    is_wanted: Callable[[Value, Value], bool],
) -> dict[Value, Value]:
    """For some results, a source that `is_wanted(result, source)`, each of whose elements is read only by
    the thread that then writes the result there.
    """
    if kernel.core:
        return {}
    sections = [[group.root for group in section] for section in kernel.sections]
    computed = [computed_for(results, stored, {*kernel.inlined_roots, *results}) for results in sections]
    loaded = [loaded_by(values) for values in computed]
    found: dict[Value, Value] = {}
    for results, values, sources in zip(sections, computed, loaded, strict=True):
        shared = read_at_other_indices(results, values).union(*(x for x in loaded if x is not sources))
        for result in results:
            for source in sources:
                is_alike = (orders[source], source.dtype.itemsize) == (orders[result], result.dtype.itemsize)
                if is_alike and source not in shared and is_wanted(result, source):
                    found[result] = source
                    shared.add(source)
                    break
    return found
