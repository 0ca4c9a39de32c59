"""Decides which values reach memory. Each of those is the root of one group; the rest are inlined.

A heavy primitive, which has an algorithm of its own, first takes the elementwise work after it as its
epilogue. Then, from the outputs backwards, each other value is inlined if its reader computes it once.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pumice.ir import Graph, Index, Scalar, Value, ops
from pumice.ir.graph import behind_views
from pumice.ir.indexing import axes, broadcast_index, invert
from pumice.ir.size_classes import is_guarded
from pumice.ir.symbolic import hint
from pumice.kernels.registry import Algorithm, supporting
from pumice.spirv import Capabilities

MOST_PARTS = 32
"""Of a concatenation. Each read of it branches on every part, so one that has this many is stored."""
_MOST_MEMBERS = 64
_DEEPEST = 48
"""Both bound the size of a kernel, and the recursion that emits it."""
_MOST_PATHS = 2
_MOST_STORER_VIEWS = 4
"""A storer composes their inverses, and each can double the size of its index."""


@dataclass(frozen=True, eq=False)
class Group:
    """What is computed for one stored value, its root."""

    core: tuple[Value, ...]
    """The heavy primitive, a pair of them, or reductions and the work between them. Empty if pointwise."""
    epilogue: tuple[Value, ...]
    """What the storer does to the core's last value: elementwise work and invertible views."""

    @property
    def head(self) -> Value:
        """What the kernel hands to the storer."""
        return (self.core or self.epilogue)[-1]

    @property
    def root(self) -> Value:
        return (self.epilogue or self.core)[-1]


class _Reading(NamedTuple):
    group: Group
    path: int
    """Stands for the views on the way: readings with equal paths are at the same index."""
    repeated: bool


def fuse(graph: Graph, device: Capabilities) -> dict[Value, Group]:
    """The groups by their roots, in an order in which they can run. Inputs and constants are in none."""
    needed = results_of(graph) | {x.operands[0] for x in graph.values if isinstance(x.op, ops.Copy)}
    heavy = {x: able[0] for x in graph.values if (able := supporting(x, device))}
    owners = _grow_heavy_groups(graph, heavy, needed)
    readings: dict[Value, set[_Reading]] = {value: set() for value in graph.values}
    depths = dict.fromkeys(graph.values, 0)
    groups, uniform = {}, _uniform(graph)
    for value in reversed(graph.values):
        if isinstance(value.op, ops.Input | ops.Persistent):
            continue
        group = owners.get(value)
        is_cheap = is_free(value) or value in uniform
        is_cheap |= _is_widened_and_shifted(value) and not any(x.repeated for x in readings[value])
        if group is None and (
            value in needed or not _can_inline(value, readings[value], depths[value], is_cheap)
        ):
            group = Group((), (value,))
        if group is not None:
            readings[value], depths[value] = {_Reading(group, 0, False)}, 0
            if value is group.root:
                groups[value] = group
        for position, operand in enumerate(value.operands):
            rereads = value in heavy and heavy[value].rereads(value, position)
            readings[operand] |= {_through(reading, value, position, rereads) for reading in readings[value]}
            depths[operand] = max(depths[operand], depths[value] + 1)
    return dict(reversed(groups.items()))


def results_of(graph: Graph) -> set[Value]:
    """What must be in memory at the end. Staging and assignments apply the views."""
    return {behind_views(x.operands[0] if isinstance(x.op, ops.Assign) else x) for x in graph.outputs}


def is_free(value: Value) -> bool:
    """Whether computing `value` again for each reader is never worse than storing it."""
    if isinstance(value.op, ops.Cast):
        source = value.operands[0].dtype
        return source.is_float and value.dtype.is_float and source.itemsize < value.dtype.itemsize
    if isinstance(value.op, ops.Gather):
        return value.op.is_paged
    return isinstance(value.op, ops.View | ops.Argument | ops.Fill | ops.Iota | ops.Dequantize)


def _is_widened_and_shifted(value: Value) -> bool:
    """As a norm's input less its mean is. Each reader is better off with the narrow tensor."""
    if value.op not in (ops.Elementwise(Scalar.SUB), ops.Elementwise(Scalar.ADD)):
        return False
    whole = [x for x in value.operands if behind_views(x).numel == value.numel]
    return len(whole) == 1 and isinstance(whole[0].op, ops.Cast) and is_free(whole[0])


def inverse_of(view: Value) -> Index | None:
    assert isinstance(view.op, ops.View)
    return invert(view.op.index, view.shape, view.operands[0].shape)


def _can_inline(value: Value, readings: set[_Reading], depth: int, is_cheap: bool) -> bool:
    if (
        isinstance(value.op, ops.Copy)
        or (depth > _DEEPEST and value.operands)
        or len(value.operands) >= MOST_PARTS
    ):
        return False
    once = len({reading.group for reading in readings}) == 1 and len(readings) <= _MOST_PATHS
    return is_cheap or (once and not any(reading.repeated for reading in readings))


def _through(reading: _Reading, value: Value, position: int, rereads: bool) -> _Reading:
    """How an operand is read, given how `value` is."""
    operand, op = value.operands[position], value.op
    if isinstance(op, ops.Scatter):
        return _Reading(reading.group, position, False)
    if rereads:
        return _Reading(reading.group, 0, True)
    moves = isinstance(op, ops.View | ops.Pad | ops.Concat) or (isinstance(op, ops.Gather) and position == 0)
    path = hash((reading.path, value.serial, position)) if moves else reading.path
    reads_once = isinstance(op, ops.Pad | ops.Concat | ops.Recurrence | ops.PartialAttention)
    widens = not reads_once and hint(value.numel) > hint(operand.numel)
    # Where little is computed in all, as in one eager operator, redoing it beats another dispatch.
    is_costly = hint(value.numel) > 1 << 14 and not is_guarded()
    return _Reading(reading.group, path, reading.repeated or (widens and is_costly))


def _uniform(graph: Graph) -> set[Value]:
    """Scalars, and a seed's two words, that follow from sizes and arguments. No memory is read for them."""
    found: set[Value] = set()
    for value in graph.values:
        reads_memory = isinstance(value.op, ops.Input | ops.Persistent | ops.Copy)
        if value.numel in (1, 2) and not reads_memory and found.issuperset(value.operands):
            found.add(value)
    return found


def _grow_heavy_groups(
    graph: Graph, heavy: Mapping[Value, Algorithm[Any, Any]], needed: set[Value]
) -> dict[Value, Group]:
    owners: dict[Value, Group] = {}

    def grow(start: Value, admits: Callable[[Value, list[Value], bool], bool]) -> list[Value]:
        """`start` and the most of what follows that `admits` accepts, with only the last used elsewhere."""
        members, waiting, closed = [start], set(graph.users[start]), 1
        while waiting and len(members) < _MOST_MEMBERS and members[-1] not in needed:
            value = min(waiting, key=lambda value: value.serial)
            waiting.remove(value)
            if value in owners or _is_prologue(graph, start, value):
                break
            if not admits(value, members, not waiting and closed == len(members)):
                break
            members.append(value)
            closed = closed if waiting else len(members)
            waiting.update(graph.users[value])
        return members[:closed]

    reductions = [value for value in graph.values if isinstance(value.op, ops.Reduce)]
    others = [value for value in heavy if not isinstance(value.op, ops.Reduce)]
    pairable = {value for value, algorithm in heavy.items() if algorithm.can_pair(value)}
    # Of two matmuls that meet in a sum, the later takes it: the earlier is then in memory in time.
    for start in [*reductions, *reversed(others)]:
        if start in owners:
            continue
        core = grow(start, _same_rows(start)) if isinstance(start.op, ops.Reduce) else [start]
        # Most of a scatter's result is never touched, and a sequential kernel reads its own again.
        has_storer = not isinstance(start.op, ops.Scatter | ops.Sequential)
        members = [*core, *grow(core[-1], _fits_storer)[1:]] if has_storer else core
        while _is_loose_end(members) and members[-1] not in needed:
            members.pop()
        core, epilogue = members[: len(core)], members[len(core) :]
        paired = _paired(graph, start, epilogue, pairable, lambda x: x not in owners and x not in needed)
        group = Group((*paired[:1], *core), (*paired[1:], *epilogue))
        owners.update(dict.fromkeys([*paired, *members], group))
    return owners


def _paired(
    graph: Graph, first: Value, epilogue: list[Value], pairable: set[Value], is_open: Callable[[Value], bool]
) -> list[Value]:
    """A like primitive on the same input that only `epilogue` needs, as in a gated MLP, with its epilogue."""
    if first not in pairable or not epilogue or any(isinstance(x.op, ops.View) for x in epilogue):
        return []
    for other in graph.users[first.operands[0]]:
        is_alike = (other.op, other.operands[0], other.shape) == (first.op, first.operands[0], first.shape)
        if other is first or other not in pairable or not is_alike:
            continue
        found = [other]
        for value in found:
            found += [x for x in graph.users[value] if x not in epilogue and x not in found]
            is_plain = value is other or isinstance(value.op, ops.Elementwise | ops.Cast)
            if not (
                is_plain and is_open(value) and value.shape == first.shape and len(found) < _MOST_MEMBERS
            ):
                break
        else:
            return sorted(found, key=lambda value: value.serial)
    return []


def _is_prologue(graph: Graph, start: Value, value: Value) -> bool:
    """Whether `value`, work on the results of the reduction `start`, only leads to reducing them further.

    Left to that reduction it costs the same, and `start` need not wait for its other operands.
    """
    if not isinstance(start.op, ops.Reduce):
        return False
    for _ in range(_MOST_MEMBERS):
        is_plain = isinstance(value.op, ops.Elementwise | ops.Cast | ops.View) and value.numel == start.numel
        if not is_plain or (user := graph.only_user(value)) is None:
            break
        if isinstance(user.op, ops.Reduce):
            return True
        value = user
    return False


def _is_loose_end(members: list[Value]) -> bool:
    """Whether the last member is a view or a widening of the one before, and so best left to readers."""
    return len(members) > 1 and is_free(members[-1]) and members[-1].operands == (members[-2],)


def _fits_storer(value: Value, members: list[Value], alone: bool) -> bool:
    if isinstance(value.op, ops.View):
        views = sum(isinstance(member.op, ops.View) for member in members)
        return alone and views < _MOST_STORER_VIEWS and inverse_of(value) is not None
    return isinstance(value.op, ops.Elementwise | ops.Cast) and value.shape == members[-1].shape


def _same_rows(first: Value) -> Callable[[Value, list[Value], bool], bool]:
    return lambda value, _members, _alone: keeps_rows(first, value)


def keeps_rows(reduction: Value, value: Value) -> bool:
    """Whether each of the reduction's rows is computed, in `value`, from the same row of its operands."""
    assert isinstance(reduction.op, ops.Reduce)
    whole, reduced = reduction.operands[0].shape, reduction.shape
    match value.op:
        case ops.Reduce(_, over):
            return over == reduction.op.axes and value.operands[0].shape == whole
        case ops.View(index):
            is_broadcast = (value.shape, value.operands[0].shape) == (whole, reduced)
            return is_broadcast and index == broadcast_index(axes(whole), reduced)
    return isinstance(value.op, ops.Elementwise | ops.Cast) and value.shape in (whole, reduced)
