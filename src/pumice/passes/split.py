"""Deals a graph's values out to several devices, in the order in which they run, by the weights they read."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from pumice.ir import Graph, Value, ops
from pumice.ir.graph import behind_views
from pumice.ir.symbolic import hint


@dataclass
class Bin:
    """A device to fill with weights, as in bin packing."""

    room: int
    """For new weights."""
    share: float
    """What it takes before the next device's turn, if that one has room."""
    earlier: Collection[ops.Weight]
    """What other graphs of the same model have put there."""
    added: dict[ops.Weight, int] = field(default_factory=dict)
    used: int = 0

    def missing(self, needs: Mapping[ops.Weight, Value]) -> dict[ops.Weight, int]:
        absent = (weight for weight in needs if weight not in self.added and weight not in self.earlier)
        return {weight: hint(needs[weight].type.nbytes) for weight in absent}

    def spare_after(self, needs: Mapping[ops.Weight, Value]) -> int:
        return self.room - self.used - sum(self.missing(needs).values())


def persistent(graph: Graph) -> dict[ops.Weight, Value]:
    """The graph's constants and states."""
    return {x.op.weight: x for x in graph.values if isinstance(x.op, ops.Persistent)}


def split(graph: Graph, bins: Sequence[Bin]) -> dict[Value, int]:
    """The device of each value. A constant goes to every device that reads it, and a state to just one."""
    placement: dict[Value, int] = {}
    states: dict[ops.Weight, int] = {}
    reads: dict[Value, dict[ops.Weight, Value]] = {}  # for the values that are made wherever they are needed
    current = next((at for at, x in enumerate(bins) if x.room > 0), 0)
    for value in graph.values:
        if isinstance(value.op, ops.Input | ops.HostStep):
            continue
        needs = {weight: x for operand in value.operands for weight, x in reads.get(operand, {}).items()}
        if isinstance(value.op, ops.Persistent):
            needs = {value.op.weight: value} | needs
        changing = [weight for weight, x in needs.items() if not isinstance(x.op, ops.Constant)]
        if all(x in reads for x in value.operands) and (not changing or _is_state(value)):
            reads[value] = needs
            continue
        states |= {weight: at for weight in changing for at, x in enumerate(bins) if weight in x.earlier}
        owners = [states[weight] for weight in changing if weight in states]
        if isinstance(value.op, ops.Assign) and value.op.weight not in states:
            owners = []
        placement[value] = current = owners[0] if owners else _choose(bins, current, needs)
        for weight, size in bins[current].missing(needs).items():
            if weight not in changing or states.setdefault(weight, current) == current:
                bins[current].added[weight] = size
                bins[current].used += size
    for value in filter(_is_state, reads):
        (weight,) = reads[value]
        held = next((at for at, x in enumerate(bins) if weight in x.earlier), 0)
        placement[value] = states.get(weight, held)
    return placement


def _is_state(value: Value) -> bool:
    return isinstance(behind_views(value).op, ops.State)


def _choose(bins: Sequence[Bin], current: int, needs: Mapping[ops.Weight, Value]) -> int:
    if not bins[current].missing(needs):
        return current
    holders = [at for at, x in enumerate(bins) if not x.missing(needs)]
    settled = [at for at in holders if any(weight in bins[at].earlier for weight in needs)]
    fitting = [at for at, x in enumerate(bins) if x.spare_after(needs) >= 0]
    # A bias or a scale stays with the matmul that it is fused into.
    has_matrix = any(sum(size != 1 for size in x.shape) > 1 for x in needs.values())
    halfway = bins[current].used + sum(bins[current].missing(needs).values()) / 2
    is_done = has_matrix and halfway > bins[current].share
    onward = [at for at in fitting if at >= current + is_done]
    roomiest = max(range(len(bins)), key=lambda at: bins[at].spare_after(needs))
    return [*settled, *onward, *reversed(fitting), roomiest][0]
