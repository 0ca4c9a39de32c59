"""Where each value lives during a call: which share their memory outright, and which take turns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from pumice.runtime.arena import within_page
from pumice.runtime.nodes import ExecuteNode, GraphValue, Role
from pumice.vulkan.block import aligned

_PERSISTENT = (Role.WEIGHT, Role.STATE)


@dataclass(frozen=True)
class MemoryPlan:
    nodes: list[ExecuteNode]
    """Those that still have work to do."""
    owners: dict[GraphValue, GraphValue]
    """For each value, the one in whose memory it lives; often itself."""
    offsets: dict[GraphValue, int]
    """For each owner that lives in the arena, where."""
    arena_bytes: int


def plan_memory(
    nodes: Sequence[ExecuteNode],
    sizes: Mapping[GraphValue, int],
    on_host: Collection[GraphValue],
    from_caller: Collection[GraphValue],
    near: Collection[GraphValue] = (),
    page: int = 1 << 62,
) -> MemoryPlan:
    """Staging values may lie outside the arena: `on_host`, where only staging nodes may reach them, or where
    any kernel may use them in place: in memory that each call brings `from_caller`, or in `near` host memory.

    The arena may be made of pieces of `page` bytes, so no value lies across a multiple of that.
    """
    owners, remaining = share_memory(nodes, list(sizes), on_host, from_caller, near)
    lifetimes: dict[GraphValue, range] = {}
    for step, node in enumerate(remaining):
        for value in node.arguments:
            owner = owners[value]
            lifetimes[owner] = range(lifetimes[owner].start if owner in lifetimes else step, step + 1)
    written = {value for node in nodes for value in node.writes}
    for value in sizes:
        if value.role is Role.STAGING:  # filled before the first node, or read after the last
            used = lifetimes.get(owners[value], range(1))
            start, stop = (used.start, len(remaining) + 1) if value in written else (-1, used.stop)
            lifetimes[owners[value]] = range(start, stop)
    elsewhere = {*on_host, *from_caller, *near, *(value for value in sizes if value.role in _PERSISTENT)}
    tenants = {value: steps for value, steps in lifetimes.items() if value not in elsewhere}
    offsets = _pack(tenants, sizes, page)
    end = max((offset + aligned(sizes[value]) for value, offset in offsets.items()), default=0)
    return MemoryPlan(remaining, owners, offsets, end)


def share_memory(
    nodes: Sequence[ExecuteNode],
    values: Sequence[GraphValue],
    on_host: Collection[GraphValue],
    from_caller: Collection[GraphValue],
    near: Collection[GraphValue] = (),
) -> tuple[dict[GraphValue, GraphValue], list[ExecuteNode]]:
    """Give a node's result the memory of its source, wherever nobody could tell.

    For a verbatim copy, that is so if neither is written afterwards. For it and for a kernel that can work in
    place, it is so if the source is never read again and may be overwritten.
    """
    last_read = {value: step for step, node in enumerate(nodes) for value in node.reads}
    last_write = {value: step for step, node in enumerate(nodes) for value in node.writes}
    families = {value: [value] for value in values}

    def anchors(family: list[GraphValue]) -> list[GraphValue]:
        return [value for value in family if value.role in _PERSISTENT or value in (*from_caller, *near)]

    def may_be_the_callers(value: GraphValue) -> bool:
        """Copies to and from the host are recorded with fixed addresses."""
        return value.indirect and (value.role is not Role.STAGING or value in from_caller)

    def is_spent(value: GraphValue, step: int) -> bool:
        if value.role is Role.STATE:
            may_overwrite = nodes[step].may_overwrite_state or value in dict(nodes[step].overwrites)
            return may_overwrite and last_read.get(value, -1) <= step
        return not anchors([value]) and max(last_read.get(value, -1), last_write.get(value, -1)) <= step

    def may_share(source: list[GraphValue], result: list[GraphValue], step: int) -> bool:
        family = source + result
        if len(anchors(family)) > 1 or any(value in on_host for value in family):
            return False
        if any(value in from_caller for value in family) and not all(map(may_be_the_callers, family)):
            return False
        if result[0].role is Role.STATE:  # its memory holds the old contents until this step
            return False
        unchanged = nodes[step].verbatim and all(last_write.get(value, -1) <= step for value in family)
        return unchanged or all(is_spent(value, step) for value in source)

    remaining = []
    for step, node in enumerate(nodes):
        if node.verbatim:
            source, result = families[node.reads[0]], families[node.writes[0]]
            if source is result:
                continue
            if may_share(source, result, step):
                families.update(dict.fromkeys(source + result, source + result))
                continue
        for old, new in node.overwrites:
            source, result = families[old], families[new]
            # Another name for the same memory may be read at other indices.
            if [x for x in node.reads if x in source] == [old] and may_share(source, result, step):
                families.update(dict.fromkeys(source + result, source + result))
        remaining.append(node)
    return {value: (anchors(family) or family)[0] for value, family in families.items()}, remaining


def _pack(
    lifetimes: Mapping[GraphValue, range], sizes: Mapping[GraphValue, int], page: int
) -> dict[GraphValue, int]:
    """Largest first, each at the lowest offset that is free for its whole life."""
    offsets: dict[GraphValue, int] = {}
    live: dict[int, list[tuple[int, int]]] = {}
    for value in sorted(lifetimes, key=lambda value: -sizes[value]):
        size, offset = aligned(sizes[value]), 0
        for start, end in sorted({taken for step in lifetimes[value] for taken in live.get(step, ())}):
            if offset + size <= start:
                break
            offset = within_page(max(offset, end), size, page)
        offsets[value] = offset
        for step in lifetimes[value]:
            live.setdefault(step, []).append((offset, offset + size))
    return offsets
