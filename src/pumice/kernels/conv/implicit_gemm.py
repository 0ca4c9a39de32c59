"""Convolution as an implicit matrix product: places by output channels, summed over taps and channels."""

from pumice.ir import Index, Size
from pumice.ir.indexing import unflatten
from pumice.ir.ops import Window
from pumice.ir.symbolic import product
from pumice.kernels.access import Loader, Storer
from pumice.kernels.matmul.problem import Factor, Problem
from pumice.kernels.tensor_kernel import Condition, TensorKernel
from pumice.kernels.window import tap_place


def conv(k: TensorKernel, window: Window, groups: int, x: Loader, weight: Loader, store: Storer) -> Problem:
    """Runs lie along the channels, so all three tensors are best laid out with channels last."""
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]
    places, taps = (store.shape[0], *store.shape[2:]), (*window.size, inputs)

    def in_x(group: Size, row: Size, position: Size) -> tuple[Condition, Index]:
        image, *place = unflatten(row, places)
        *tap, channel = unflatten(position, taps)
        inside, source = tap_place(k, window, tuple(place), tuple(tap), x.shape, clamp=False)
        return inside, (image, group * inputs + channel, *source)

    def in_weight(group: Size, column: Size, position: Size) -> tuple[Condition, Index]:
        *tap, channel = unflatten(position, taps)
        return None, (group * outputs + column, channel, *tap)

    def in_result(group: Size, row: Size, column: Size) -> Index:
        image, *place = unflatten(row, places)
        return (image, group * outputs + column, *place)

    left, right = Factor(x, in_x, True, inputs), Factor(weight, in_weight, True, inputs)
    return Problem(groups, product(places), outputs, product(taps), left, right, store, in_result)
