"""Merges fusion's groups into kernels with several results.

Groups that read the same tensors, or each other at the same index, become one section, whose threads compute
them all. Then small independent sections share a dispatch, each with workgroups of its own. A group only ever
moves to an earlier place, so whatever reads it still finds it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from pumice.ir import Order, Value, ops
from pumice.ir.graph import ancestors
from pumice.lowering.fusion import Group, keeps_rows

_MOST_RESULTS, _MOST_VALUES, _MOST_REDUCTIONS = 8, 96, 4
"""For one kernel. They bound its code, its registers and its arguments."""
_WINDOW = 8
"""How many kernels earlier an intermediate tensor may be made, since it holds its memory from then on."""
_LONGEST_ROW = 4096
"""That stays in registers, so that it is computed once."""
_SMALL = 1 << 16
"""Elements that take about as long to compute as a dispatch takes to start."""


@dataclass(frozen=True)
class FusedKernel:
    """What one dispatch computes."""

    sections: tuple[tuple[Group, ...], ...]
    """The groups whose roots it stores. Only pointwise work has several sections."""
    core: tuple[Value, ...]
    """The heavy primitives of all its groups, and the work between them."""
    inlined_roots: frozenset[Value] = frozenset()
    """Roots that it computes itself instead of loading them. They are rounded as if they had been stored."""
    prologue: tuple[Value, ...] = ()
    """The cores of earlier kernels whose work it has taken on."""

    @staticmethod
    def of(group: Group) -> "FusedKernel":
        return FusedKernel(((group,),), group.core)

    @property
    def results(self) -> list[Value]:
        return [group.root for section in self.sections for group in section]

    def computed(self, stored: Collection[Value]) -> set[Value]:
        """`stored` may have its own results too."""
        return computed_for(self.results, stored, {*self.inlined_roots, *self.results})


def computed_for(
    results: Iterable[Value], stored: Collection[Value], inlined: Collection[Value]
) -> set[Value]:
    """The values that a kernel computes, given those in memory and the ones among them that it `inlined`."""
    return ancestors(results, stop=lambda value: value in stored and value not in inlined)


def loaded_by(computed: Collection[Value]) -> list[Value]:
    ordered = sorted(computed, key=lambda value: value.serial)
    return list(dict.fromkeys(x for value in ordered for x in value.operands if x not in computed))


@dataclass(eq=False)
class _Section:
    groups: list[Group]
    computed: set[Value]
    core: list[Value] = field(default_factory=list)

    @property
    def leader(self) -> Value:
        return self.groups[0].root


def merge(
    groups: Mapping[Value, Group], given: Collection[Value], needed: set[Value], orders: Mapping[Value, Order]
) -> list[FusedKernel]:
    """The kernels, in order. `given` are in memory before them, and `needed` must be afterwards."""
    stored = {*groups, *given}
    sections = _without_unread(_Merger(groups, stored, needed, orders).sections, needed)
    kernels = []
    for packed in _packed(sections):
        read = {x for section in packed for value in section.computed for x in value.operands}
        inlined = {x for section in packed for x in section.computed if x in stored and x in read}
        kernels.append(
            FusedKernel(tuple(tuple(x.groups) for x in packed), tuple(packed[0].core), frozenset(inlined))
        )
    return kernels


class _Merger:
    def __init__(
        self,
        groups: Mapping[Value, Group],
        stored: set[Value],
        needed: set[Value],
        orders: Mapping[Value, Order],
    ) -> None:
        self._stored, self._needed, self._orders = stored, needed, orders
        self.sections: list[_Section] = []
        self._made_at: dict[Value, int] = {}
        self._last_read_at: dict[Value, int] = {}
        self._scalars = {x for x, group in groups.items() if _is_pointwise(group) and x.numel == 1}
        for group in groups.values():
            self._add(group)

    def _add(self, group: Group) -> None:
        own = computed_for([group.root], self._stored, [group.root])
        tries = [own]
        if _is_pointwise(group) and group.root.numel != 1:
            # Each thread can work out a scalar, such as Adam's bias correction, rather than wait for it.
            tries.insert(0, self._with_scalars(own))
        found = next(((at, x) for x in tries if (at := self._place_for(group, x)) is not None), None)
        at, computed = found or (len(self.sections), own)
        if found is None:
            self.sections.append(_Section([], set()))
        section = self.sections[at]
        section.groups.append(group)
        section.computed |= computed
        section.core += group.core
        self._made_at[group.root] = at
        for source in loaded_by(computed):
            self._last_read_at[source] = max(self._last_read_at.get(source, 0), at)

    def _with_scalars(self, computed: set[Value]) -> set[Value]:
        while len(computed) <= _MOST_VALUES and (scalars := self._scalars.intersection(loaded_by(computed))):
            computed = computed | computed_for(scalars, self._stored, scalars)
        return computed

    def _place_for(self, group: Group, computed: set[Value]) -> int | None:
        """The section that makes the last of its sources, or a later one that reads a large source too."""
        sources = loaded_by(computed)
        ready = max((self._made_at.get(x, -1) for x in sources), default=-1)
        readers = {self._last_read_at.get(x, -1) for x in sources if x.numel != 1 or group.root.numel == 1}
        earliest = 0 if group.root in self._needed else len(self.sections) - _WINDOW
        for at in sorted({ready, *readers}):
            if at >= max(ready, earliest, 0) and self._can_join(self.sections[at], group, computed):
                return at
        return None

    def _can_join(self, section: _Section, group: Group, computed: set[Value]) -> bool:
        together, root, leader = section.computed | computed, group.root, section.leader
        if len(section.groups) >= _MOST_RESULTS or len(together) > _MOST_VALUES:
            return False
        if not section.core:
            is_alike = (root.shape, self._orders[root]) == (leader.shape, self._orders[leader])
            siblings = {x.root for x in section.groups}
            if self._normalizes(section, group, computed):
                return True
            return (
                is_alike
                and _is_pointwise(group)
                and _is_pointwise(section.groups[0])
                and siblings.isdisjoint(read_at_other_indices([root], computed))
            )
        reductions = [x for x in (*section.core, *group.core) if isinstance(x.op, ops.Reduce)]
        if not isinstance(section.core[0].op, ops.Reduce) or len(reductions) > _MOST_REDUCTIONS:
            return False
        return self._shares_rows(section, group, together)

    def _normalizes(self, section: _Section, group: Group, computed: set[Value]) -> bool:
        """Whether `group` reduces short rows of a pointwise section's one result, as after a residual."""
        if not (group.core and isinstance(op := group.core[0].op, ops.Reduce) and len(section.groups) == 1):
            return False
        rows, made = group.core[0].operands[0], section.leader
        order, readers = self._orders[made], [x for x in computed if made in x.operands]
        return (
            _is_pointwise(section.groups[0])
            and (rows.shape, self._orders[rows], op.axes) == (made.shape, order, order[-1:])
            and isinstance(length := made.shape[order[-1]], int)
            and 1 < length <= _LONGEST_ROW
            and length != made.numel  # a lone row's norm is a prologue
            and bool(readers)
            and all(isinstance(x.op, ops.Elementwise | ops.Cast | ops.Reduce) for x in readers)
        )

    def _shares_rows(self, section: _Section, group: Group, computed: set[Value]) -> bool:
        """Whether the threads that reduce a row have all that `group` needs of the section for that row."""
        first, chain = section.core[0], {*group.core[-1:], *group.epilogue}
        if not (group.core or _is_pointwise(group)):
            return False
        reduced: set[Value] = set()  # computed from a reduction
        in_row: set[Value] = set()  # and still indexed like the rows
        for value in sorted(computed, key=lambda value: value.serial):
            operands = reduced.intersection(value.operands)
            if not (operands or value in section.core or value in group.core):
                continue
            reduced.add(value)
            if keeps_rows(first, value) and operands <= in_row:
                in_row.add(value)
            elif value not in section.computed and not (
                group.core and value in group.epilogue and operands <= chain
            ):
                return False
        head, rows = group.head, first.operands[0]
        # A result of the rows' size is written in the order in which they are read.
        is_coalesced = head.shape == first.shape or self._orders[head] == self._orders[rows]
        swept = [x.operands[0] for x in group.core if isinstance(x.op, ops.Reduce)]
        return head in in_row and is_coalesced and all(self._orders[x] == self._orders[rows] for x in swept)


def read_at_other_indices(results: Sequence[Value], computed: Collection[Value]) -> set[Value]:
    """What a pointwise kernel reads anywhere but at the index of the element that it is computing."""
    found: set[Value] = set()
    for value in sorted(computed, key=lambda value: -value.serial):
        is_direct = isinstance(value.op, ops.Elementwise | ops.Cast) and value not in found
        found.update(x for x in value.operands if not is_direct or x.shape != results[0].shape)
    return found


def _is_pointwise(group: Group) -> bool:
    """A copy is left alone, since it may come to share its source's memory."""
    return not group.core and not isinstance(group.root.op, ops.Copy) and group.root.numel != 0


def _without_unread(sections: list[_Section], needed: set[Value]) -> list[_Section]:
    """A root that only its own section reads never reaches memory."""
    wanted = set(needed)
    for section in reversed(sections):
        section.groups = [x for x in section.groups if x.root in wanted]
        roots, computed = [x.root for x in section.groups], section.computed
        section.computed = ancestors(roots, stop=lambda value: value not in computed)  # noqa: B023
        wanted.update(loaded_by(section.computed))
    return [section for section in sections if section.groups]


def _packed(sections: Iterable[_Section]) -> list[list[_Section]]:
    kernels: list[list[_Section]] = []
    made_at: dict[Value, int] = {}
    for section in sections:
        ready = max((made_at.get(x, -1) for x in loaded_by(section.computed)), default=-1)
        places = range(max(ready + 1, len(kernels) - _WINDOW), len(kernels))
        at = next((at for at in reversed(places) if _can_pack([*kernels[at], section])), len(kernels))
        if at == len(kernels):
            kernels.append([])
        kernels[at].append(section)
        made_at |= {group.root: at for group in section.groups}
    return kernels


def _can_pack(sections: Sequence[_Section]) -> bool:
    if any(x.core or not _is_pointwise(x.groups[0]) for x in sections):
        return False
    sizes = [x.leader.numel for x in sections]
    return (
        all(isinstance(size, int) for size in sizes)
        and sum(isinstance(size, int) and size > _SMALL for size in sizes) <= 1
        and sum(len(x.groups) for x in sections) <= _MOST_RESULTS
        and sum(len(x.computed) for x in sections) <= _MOST_VALUES
    )
