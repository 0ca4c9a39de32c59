"""Convolution as an implicit GEMM: M is the output's pixels, N its channels, K taps times input channels."""

import math
from dataclasses import replace

from pumice.ir import Index, Order, Shape, Size, Value, ops
from pumice.ir.graph import behind_views, source_order
from pumice.ir.indexing import channels_last, unflatten
from pumice.ir.symbolic import ceil_div, content, hint, maximum, product
from pumice.kernels.conv.direct import has_narrow_groups
from pumice.kernels.conv.summed_taps import with_nans_restored
from pumice.kernels.conv.taps import Taps
from pumice.kernels.matmul.config import GemmConfig
from pumice.kernels.matmul.gemm import GemmAlgorithm
from pumice.kernels.matmul.problem import Gemm, GemmOperand
from pumice.kernels.operands import Storer
from pumice.kernels.registry import Layouts, Problem, algorithm
from pumice.kernels.tensor_kernel import Condition, TensorKernel, all_of
from pumice.kernels.vectors import Vector
from pumice.spirv import Capabilities

_SLICE_UNIT = 64
"""A slice of K is a multiple of it, and so whole steps of most tiles."""


@algorithm(ops.Conv)
class ImplicitGemm(GemmAlgorithm[ops.Conv]):
    def supports(self, value: Value, device: Capabilities) -> bool:
        return super().supports(value, device) and not has_narrow_groups(value)

    def priority(self, value: Value) -> int:
        return 1

    def layouts(self, value: Value) -> Layouts:
        """Vectors lie along the channels."""
        assert isinstance(value.op, ops.Conv)
        last = channels_last(value.rank)
        if _sums_over_images(value):  # each operand's channels are then its first axis
            first_last = (*range(1, value.rank), 0)
            orders = [source_order(x, first_last) for x in value.operands]
            return Layouts(last, viewed={at: order for at, order in enumerate(orders) if order})
        operands = dict.fromkeys(range(len(value.operands)), last)
        return Layouts(last, operands, writes_row_major=not value.op.input_dilation)

    def gemm(self, problem: Problem[ops.Conv]) -> Gemm:
        (x, weight, *_), store, op = problem.operands, problem.store, problem.op
        a_k_major, b_k_major = (y.shape[0] == 1 or y.order[-1] != 0 for y in (x, weight))
        shape = GemmShape(problem.value, images_fastest=not a_k_major)
        taps, inputs, outputs = shape.taps, weight.shape[1], shape.n

        def in_x(k: TensorKernel, batch: Size, row: Size, position: Size) -> tuple[Condition, Index]:
            (_, group, *phase), (image, *place) = shape.of_batch(batch), shape.of_row(row)
            exists, (*tap, channel) = shape.along_k(k, batch, position)
            inside, source = taps.in_input(
                k, x.shape[2:], tuple(place), tuple(phase), tuple(tap), clamp=False
            )
            return all_of(exists, inside), (image, group * inputs + channel, *source)

        def in_weight(k: TensorKernel, batch: Size, column: Size, position: Size) -> tuple[Condition, Index]:
            _, group, *phase = shape.of_batch(batch)
            exists, (*tap, channel) = shape.along_k(k, batch, position)
            inside, source = taps.in_weight(k, tuple(phase), tuple(tap), clamp=False)
            return all_of(exists, inside), (group * outputs + column, channel, *source)

        def in_result(batch: Size, row: Size, column: Size) -> Index:
            (split, group, *phase), (image, *place) = shape.of_batch(batch), shape.of_row(row)
            pixel = (at * phases + own for at, phases, own in zip(place, taps.phases, phase, strict=True))
            return (split * x.shape[0] + image, group * outputs + column, *pixel)

        def in_pixels(k: TensorKernel, batch: Size, row: Size, position: Size) -> tuple[Condition, Index]:
            (_, group, *_), (image, *pixel) = shape.of_batch(batch), shape.of_row(row)
            exists, (*_, channel) = shape.along_k(k, batch, position)
            return exists, (image, group * inputs + channel, *pixel)

        a = GemmOperand(x, in_x, a_k_major, inputs if a_k_major else x.shape[0])
        b = GemmOperand(weight, in_weight, b_k_major, inputs if b_k_major else outputs)
        if reads_along_pixels(problem.core[0]) and _has_pixels_fastest(x.order):
            a = GemmOperand(x, in_pixels, False, product(x.shape[2:]))
        gemm = Gemm(shape.batch, shape.m, shape.n, shape.k, a, b, store, in_result, shape.reaches)
        return gemm.transposed() if _has_pixels_fastest(store.order) and not op.input_dilation else gemm

    def emit(self, k: TensorKernel, problem: Problem[ops.Conv], config: GemmConfig) -> None:
        if problem.op.input_dilation:
            store = with_nans_restored(k, problem) if len(problem.operands) == 3 else problem.store
            problem = replace(problem, results=(problem.results[0]._replace(store=_cropped(k, store)),))
        super().emit(k, problem, config)


class GemmShape:
    """A convolution's sizes as a batched GEMM, with a batch for each slice of K, group and phase."""

    def __init__(self, conv: Value, images_fastest: bool = False) -> None:
        op, (x, weight) = conv.op, conv.operands[:2]
        assert isinstance(op, ops.Conv)
        self.taps = taps = Taps(op)
        self._batches: Shape = (op.splits, op.groups, *taps.phases)
        self._rows: Shape = (x.shape[0], *map(ceil_div, conv.shape[2:], taps.phases))
        self._row_order = (*range(1, len(self._rows)), 0) if images_fastest else None
        self._terms: Shape = (*taps.size, weight.shape[1])
        self.batch, self.m = product(self._batches), product(self._rows)
        self.n, self.k = weight.shape[0] // op.groups, product(self._terms)
        if op.splits != 1:
            self.k = ceil_div(ceil_div(self.k, _SLICE_UNIT), op.splits) * _SLICE_UNIT

    def of_batch(self, batch: Size) -> Index:
        """The slice of K, the group, and the phase along each axis."""
        return unflatten(batch, self._batches)

    def of_row(self, row: Size) -> Index:
        """The image, and the place among its phase's pixels."""
        return unflatten(row, self._rows, self._row_order)

    def along_k(self, k: TensorKernel, batch: Size, position: Size) -> tuple[Condition, Index]:
        """Whether there is a term at `position` of the batch's slice, and its tap and channel."""
        (split, _, *phase), inputs, exists = self.of_batch(batch), self._terms[-1], None
        if self._batches[0] != 1:
            # Guarded in whole runs of channels, a vector's address stays contiguous.
            run, position = math.gcd(_SLICE_UNIT, content(inputs)), position + split * self.k
            exists, runs = k.guard(position // run, product(self._terms) // run)
            position = runs * run + position % run
        if self.taps.are_even:
            return exists, unflatten(position, self._terms)
        # The phase's own taps come first. What follows them is beyond the window along the first axis.
        number = position // inputs
        tap: Index = ()
        for count in reversed(self.taps.counts(k, tuple(phase))[1:]):
            divisor = maximum(count, 1)
            number, tap = number // divisor, (number % divisor, *tap)
        return exists, (number, *tap, position % inputs)

    def reaches(self, k: TensorKernel, batch: Size, position: Size) -> Condition:
        if self.taps.are_even:
            return None
        split, _, *phase = self.of_batch(batch)
        terms = product(self.taps.counts(k, tuple(phase))) * self._terms[-1]
        return k.integer(split * self.k + position) < k.integer(terms)


def reads_along_pixels(conv: Value) -> bool:
    """Whether an input with its channels apart can be read in vectors: the convolution is then a matmul."""
    assert isinstance(conv.op, ops.Conv)
    window, space = conv.op.window, conv.operands[0].shape[2:]
    steps = {*window.size, *window.stride, *conv.op.input_dilation, *conv.op.repeats}
    is_matmul = steps == {1} and not any(window.padding) and conv.shape[2:] == space
    return is_matmul and content(product(space)) % 4 == 0


def _sums_over_images(conv: Value) -> bool:
    """Whether it looks like a weight's gradient, in which a batch has swapped places with the channels."""
    are_views = all(isinstance(x.op, ops.View) for x in conv.operands)
    is_large = hint(product(conv.operands[1].shape[2:])) > hint(product(conv.shape[2:]))
    return are_views and is_large and not isinstance(behind_views(conv.operands[1]).op, ops.Constant)


def _cropped(k: TensorKernel, store: Storer) -> Storer:
    """Drops the pixels that some phases have beyond the result, whose size need not be a multiple of them."""

    def write(index: Index, vector: Vector) -> None:
        with k.when(all_of(*(inside for inside, _ in map(k.guard, index[2:], store.shape[2:])))):
            store(clamped(index), vector)

    def clamped(index: Index) -> Index:
        return (*index[:2], *map(k.clamp, index[2:], store.shape[2:]))

    return replace(store, write=write, prefetch=lambda index: store.prefetch(clamped(index)))


def _has_pixels_fastest(order: Order) -> bool:
    return order[-1] == len(order) - 1
