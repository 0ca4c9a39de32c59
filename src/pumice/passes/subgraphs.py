"""Applies a pass to the graphs of branches and loops."""

from collections.abc import Callable
from functools import partial

from pumice.ir import Graph, Value, control, ops


def in_subgraphs(graph: Graph, apply: Callable[[Graph], Graph]) -> Graph:
    """Constant operands first move into those graphs, where they can be folded, narrowed and packed."""

    def bound(constants: dict[int, Value], inner: Graph) -> Graph:
        return apply(inner.bind({inner.inputs[at]: x for at, x in constants.items()}))

    def rule(_: Value, value: Value) -> Value:
        if not isinstance(op := value.op, control.Control):
            return value
        skipped = int(isinstance(op, control.Cond))
        carried = op.carried if isinstance(op, control.ForLoop) else op.results * (not skipped)
        given = enumerate(value.operands[skipped:])
        constants = {at: x for at, x in given if at >= carried and isinstance(x.op, ops.Constant)}
        operands = [x for at, x in enumerate(value.operands, -skipped) if at not in constants]
        return Value(control.with_graphs(op, partial(bound, constants)), operands, value.dtype, value.shape)

    return graph.rewrite(rule) if any(isinstance(x.op, control.Control) for x in graph.values) else graph
