"""Direct convolution: each thread sums its own window. For depthwise layers, and types without a GEMM."""

from collections.abc import Iterator

from pumice.ir import Index, Scalar, Value, ops
from pumice.ir.indexing import channels_last, unflatten
from pumice.ir.size_classes import likely_at_most
from pumice.ir.symbolic import product
from pumice.kernels.registry import FixedAlgorithm, Layouts, Problem, algorithm
from pumice.kernels.tensor_kernel import Condition, TensorKernel
from pumice.kernels.vectors import Vector
from pumice.kernels.window import UNROLLED_TAPS, accumulate_taps, tap_place


def has_narrow_groups(conv: Value) -> bool:
    """Whether each group has so few channels that a GEMM's tile would be mostly empty."""
    assert isinstance(conv.op, ops.Conv)
    return conv.op.groups > 1 and likely_at_most(conv.shape[1], 8 * conv.op.groups - 1)


@algorithm(ops.Conv)
class DirectConv(FixedAlgorithm[ops.Conv]):
    def layouts(self, value: Value) -> Layouts:
        last = channels_last(value.rank)
        return Layouts(last, {0: last, 1: (*last[1:], 0) if has_narrow_groups(value) else last})

    def emit(self, k: TensorKernel, problem: Problem[ops.Conv], config: None) -> None:
        (x, weight), window = problem.operands, problem.op.window
        outputs, inputs = weight.shape[0] // problem.op.groups, weight.shape[1]

        def taps(index: Index, count: int) -> Iterator[tuple[Condition, Vector]]:
            image, channel = index[:2]
            for step in k.each(inputs * product(window.size), UNROLLED_TAPS):
                *tap, source = unflatten(step, (*window.size, inputs))
                inside, place = tap_place(k, window, index[2:], tuple(tap), x.shape)
                data = x((image, channel // outputs * inputs + source, *place), count)
                yield (
                    inside,
                    [a * b for a, b in zip(data, weight((channel, source, *tap), count), strict=True)],
                )

        accumulate_taps(k, Scalar.ADD, 2, taps, problem.store)
