"""A batch of matrix products, described without regard to where its elements come from."""

from collections.abc import Callable
from dataclasses import dataclass

from pumice.ir import DType, Index, Size
from pumice.kernels.access import Loader, Storer
from pumice.kernels.tensor_kernel import Condition


@dataclass(frozen=True)
class Factor:
    """One side of the product. Its outer axis is the result's rows or columns; the inner one is summed."""

    load: Loader
    locate: Callable[[Size, Size, Size], tuple[Condition, Index]]
    """From batch, outer and inner position to the loader's index. Where the condition fails, it is zero."""
    along_inner: bool
    """Whether runs lie along the inner axis or the outer."""
    granule: Size
    """A run's length must divide this."""


@dataclass(frozen=True)
class Problem:
    batch: Size
    rows: Size
    columns: Size
    inner: Size
    left: Factor
    right: Factor
    store: Storer
    locate: Callable[[Size, Size, Size], Index]
    """From batch, row and column to the storer's index."""

    @property
    def dtype(self) -> DType:
        return self.left.load.type.dtype
