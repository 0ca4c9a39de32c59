"""Convolution as an implicit GEMM: M is the output's pixels, N its channels, K taps times input channels."""

from pumice.ir import Index, Order, Size, Value, ops
from pumice.ir.indexing import channels_last, unflatten
from pumice.ir.symbolic import content, product
from pumice.kernels.conv.direct import has_narrow_groups
from pumice.kernels.matmul.gemm import GemmAlgorithm
from pumice.kernels.matmul.problem import Gemm, GemmOperand
from pumice.kernels.registry import Layouts, Problem, algorithm
from pumice.kernels.tensor_kernel import Condition, TensorKernel
from pumice.kernels.window import tap_place
from pumice.spirv import Capabilities


@algorithm(ops.Conv)
class ImplicitGemm(GemmAlgorithm[ops.Conv]):
    def supports(self, value: Value, device: Capabilities) -> bool:
        return super().supports(value, device) and not has_narrow_groups(value)

    def priority(self, value: Value) -> int:
        return 1

    def layouts(self, value: Value) -> Layouts:
        """Vectors lie along the channels."""
        last = channels_last(value.rank)
        return Layouts(last, {0: last, 1: last}, writes_row_major=True)

    def gemm(self, problem: Problem[ops.Conv]) -> Gemm:
        (x, weight), store, window, groups = (
            problem.operands,
            problem.store,
            problem.op.window,
            problem.op.groups,
        )
        outputs, inputs = weight.shape[0] // groups, weight.shape[1]
        pixels, taps = (store.shape[0], *store.shape[2:]), (*window.size, inputs)

        def in_x(k: TensorKernel, group: Size, row: Size, position: Size) -> tuple[Condition, Index]:
            image, *pixel = unflatten(row, pixels)
            *tap, channel = unflatten(position, taps)
            inside, source = tap_place(k, window, tuple(pixel), tuple(tap), x.shape, clamp=False)
            return inside, (image, group * inputs + channel, *source)

        def in_weight(_: TensorKernel, group: Size, column: Size, position: Size) -> tuple[Condition, Index]:
            *tap, channel = unflatten(position, taps)
            return None, (group * outputs + column, channel, *tap)

        def in_result(group: Size, row: Size, column: Size) -> Index:
            image, *pixel = unflatten(row, pixels)
            return (image, group * outputs + column, *pixel)

        def in_pixels(_: TensorKernel, group: Size, row: Size, channel: Size) -> tuple[Condition, Index]:
            image, *pixel = unflatten(row, pixels)
            return None, (image, group * inputs + channel, *pixel)

        a, b = GemmOperand(x, in_x, True, inputs), GemmOperand(weight, in_weight, True, inputs)
        if reads_along_pixels(problem.core[0]) and _has_pixels_fastest(x.order):
            a = GemmOperand(x, in_pixels, False, product(x.shape[2:]))
        gemm = Gemm(groups, product(pixels), outputs, product(taps), a, b, store, in_result)
        return gemm.transposed() if _has_pixels_fastest(store.order) else gemm


def reads_along_pixels(conv: Value) -> bool:
    """Whether an input with its channels apart can be read in vectors: the convolution is then a matmul."""
    assert isinstance(conv.op, ops.Conv)
    window, space = conv.op.window, conv.operands[0].shape[2:]
    is_matmul = {*window.size, *window.stride} == {1} and not any(window.padding) and conv.shape[2:] == space
    return is_matmul and content(product(space)) % 4 == 0


def _has_pixels_fastest(order: Order) -> bool:
    return order[-1] == len(order) - 1
