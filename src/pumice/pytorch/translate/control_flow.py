"""`torch.cond`, `while_loop`, `scan` and `map`, as the primitives of `ir/control.py`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule

from pumice.errors import UnsupportedError
from pumice.ir import DType, Expr, Graph, TensorType, Value, as_value, build, control, fill, ops
from pumice.ir.types import OPAQUE
from pumice.pytorch.translate.complex_numbers import Complex

Inliner = Callable[[GraphModule, Sequence[Any]], tuple[list[Any], list[Value]]]
"""Gives a module's results and its effects. An integer may come and go as a tensor with no axes."""


def _as_tensor(x: Any) -> Value:
    if isinstance(x, Complex):
        return x.pairs()
    if isinstance(x, Value | Expr | int):
        return x if isinstance(x, Value) else as_value(x, DType.BOOL if isinstance(x, bool) else DType.INT32)
    raise UnsupportedError(f"its function takes or gives a {type(x).__name__}")


def _like(example: Any, tensor: Value) -> Any:
    return Complex.from_pairs(tensor) if isinstance(example, Complex) else tensor


class _Body:
    """A function as a graph. Arguments that are sizes need not be passed."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.operands = [_as_tensor(x) for x in arguments if isinstance(x, Value | Complex)]
        inputs = [Value(ops.Input("operand"), [], x.dtype, x.shape) for x in self.operands]
        pending = iter(inputs)
        given = [_like(x, next(pending)) if isinstance(x, Value | Complex) else x for x in arguments]
        self.results, effects = function(given)
        self.graph = Graph(tuple(inputs), (*map(_as_tensor, self.results), *effects))


def _unpacked(op: control.Control, operands: Sequence[Value], examples: Sequence[Any], types: Any) -> Any:
    """The step itself, and its results. They are copies, as one may be an operand that was passed on."""
    step = Value(op, operands, OPAQUE.dtype, OPAQUE.shape)
    tensors = (Value(control.Unpack(at), [step], x.dtype, x.shape) for at, x in enumerate(types))
    return step, [_like(example, build.copy(x)) for example, x in zip(examples, tensors, strict=True)]


def _types(body: _Body) -> list[TensorType]:
    return [x.type for x in body.graph.outputs[: len(body.results)]]


def _cond(
    inline: Inliner, condition: Any, if_true: GraphModule, if_false: GraphModule, arguments: Any
) -> Any:
    first, second = (_Body(partial(inline, m), arguments) for m in (if_true, if_false))
    op, truth = control.Cond((first.graph, second.graph), len(first.results)), _as_tensor(condition)
    return _unpacked(
        op, [build.reshape(truth, ()).to(DType.BOOL), *first.operands], first.results, _types(first)
    )


def _while_loop(inline: Inliner, goes_on: GraphModule, step: GraphModule, carried: Any, others: Any) -> Any:
    arguments = [*(x if isinstance(x, Complex) else _as_tensor(x) for x in carried), *others]
    condition, body = (_Body(partial(inline, m), arguments) for m in (goes_on, step))
    op = control.WhileLoop((condition.graph, body.graph), len(carried))
    return _unpacked(op, body.operands, body.results, _types(body))


def _scan(inline: Inliner, step: GraphModule, carried: Any, sequences: Any, others: Any) -> Any:
    """A counter is carried along, by which the body finds its part of each sequence."""
    count, ends = sequences[0].shape[0], (1 + len(carried), 1 + len(carried) + len(sequences))

    def part(sequence: Any, place: Value) -> Any:
        if isinstance(sequence, Complex):
            return sequence.map(lambda x: part(x, place))
        return build.gather(sequence, [place, *range(sequence.rank - 1)], sequence.shape[1:])

    def counted(given: list[Any]) -> Any:
        parts = [part(x, given[0]) for x in given[ends[0] : ends[1]]]
        results, effects = inline(step, [*given[1 : ends[0]], *parts, *given[ends[1] :]])
        return [given[0] + 1, *results], effects

    body = _Body(counted, [fill(0, DType.INT32), *carried, *sequences, *others])
    types = [
        x if at < ends[0] else TensorType(x.dtype, (count, *x.shape)) for at, x in enumerate(_types(body))
    ]
    loop, (_, *results) = _unpacked(
        control.ForLoop((body.graph,), len(types), ends[0], count), body.operands, body.results, types
    )
    return loop, results


CONTROL_FLOW: dict[str, Callable[..., tuple[Value, list[Any]]]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda inline, step, sequences, others: _scan(inline, step, [], sequences, others),
}
"""By the name of the higher-order operator."""
