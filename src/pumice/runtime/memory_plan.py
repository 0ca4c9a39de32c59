"""Where each value lives during a call: which share their memory outright, and which take turns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from pumice.runtime.nodes import ExecuteNode, GraphValue, Role
from pumice.vulkan.memory import aligned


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
) -> MemoryPlan:
    """Staging values are `on_host`, or in device memory `from_caller`, or else in the arena like the rest."""
    owners, remaining = _share_copies(nodes, list(sizes), on_host, from_caller)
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
    elsewhere = {*on_host, *from_caller, *(value for value in sizes if value.role is Role.WEIGHT)}
    tenants = {value: steps for value, steps in lifetimes.items() if value not in elsewhere}
    offsets = _pack(tenants, sizes)
    end = max((offset + aligned(sizes[value]) for value, offset in offsets.items()), default=0)
    return MemoryPlan(remaining, owners, offsets, end)


def _share_copies(
    nodes: Sequence[ExecuteNode],
    values: Sequence[GraphValue],
    on_host: Collection[GraphValue],
    from_caller: Collection[GraphValue],
) -> tuple[dict[GraphValue, GraphValue], list[ExecuteNode]]:
    """Point the result of a verbatim copy at its source's memory, wherever nobody could tell."""
    last_write = {value: step for step, node in enumerate(nodes) for value in node.writes}
    families = {value: [value] for value in values}

    def anchors(family: list[GraphValue]) -> list[GraphValue]:
        return [value for value in family if value.role is Role.WEIGHT or value in from_caller]

    def may_share(family: list[GraphValue], step: int) -> bool:
        written_later = any(last_write.get(value, -1) > step for value in family)
        movable = all(value.indirect for value in family) or not any(x in from_caller for x in family)
        near = not any(value in on_host for value in family)
        return len(anchors(family)) <= 1 and movable and near and not written_later

    remaining = []
    for step, node in enumerate(nodes):
        family = families[node.reads[0]] + families[node.writes[0]] if node.verbatim else []
        if family and may_share(family, step):
            families.update(dict.fromkeys(family, family))
        else:
            remaining.append(node)
    return {value: (anchors(family) or family)[0] for value, family in families.items()}, remaining


def _pack(lifetimes: Mapping[GraphValue, range], sizes: Mapping[GraphValue, int]) -> dict[GraphValue, int]:
    """Largest first, each at the lowest offset that is free for its whole life."""
    offsets: dict[GraphValue, int] = {}
    live: dict[int, list[tuple[int, int]]] = {}
    for value in sorted(lifetimes, key=lambda value: -sizes[value]):
        size, offset = aligned(sizes[value]), 0
        for start, end in sorted({taken for step in lifetimes[value] for taken in live.get(step, ())}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[value] = offset
        for step in lifetimes[value]:
            live.setdefault(step, []).append((offset, offset + size))
    return offsets
