"""A batched GEMM, described without regard to where its elements come from. Convolution makes one too."""

from collections.abc import Callable
from dataclasses import dataclass

from pumice.ir import DType, Index, Size
from pumice.kernels.operands import Loader, Quantized, Storer
from pumice.kernels.tensor_kernel import Condition, TensorKernel


@dataclass(frozen=True)
class GemmOperand:
    """A or B. Its outer axis is M or N, and its inner axis is K."""

    load: Loader
    locate: Callable[[TensorKernel, Size, Size, Size], tuple[Condition, Index]]
    """Maps batch, outer and inner position to the loader's index. Reads zero where the condition fails."""
    k_major: bool
    """Whether K is its fastest axis in memory."""
    contiguous: Size
    """The length of its fastest axis. A vector's width must divide it."""

    @property
    def is_decoded(self) -> bool:
        """Whether it is a quantised weight whose blocks lie along K."""
        return self.k_major and isinstance(self.load.source, Quantized)


@dataclass(frozen=True)
class Gemm:
    batch: Size
    m: Size
    n: Size
    k: Size
    a: GemmOperand
    b: GemmOperand
    store: Storer
    locate: Callable[[Size, Size, Size], Index]
    """Maps batch, row and column to the storer's index."""
    reaches: Callable[[TensorKernel, Size, Size], Condition] = lambda *_: None
    """Whether a batch's K reaches a position. Beyond, its operands read zero, so the steps may be skipped."""

    @property
    def dtype(self) -> DType:
        return self.a.load.type.dtype

    def transposed(self) -> "Gemm":
        """The same product with A and B swapped, for a result that is stored with M fastest."""

        def locate(batch: Size, row: Size, column: Size) -> Index:
            return self.locate(batch, column, row)

        return Gemm(self.batch, self.n, self.m, self.k, self.b, self.a, self.store, locate, self.reaches)
