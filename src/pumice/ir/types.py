"""Element types and tensor types."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from pumice.ir.indexing import Shape
from pumice.ir.symbolic import Size, product

Array: TypeAlias = npt.NDArray[Any]
Number: TypeAlias = bool | int | float


def numpy_type(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # only now, because it can take over a second

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


class DType(Enum):
    BOOL = "bool"
    UINT8 = "uint8"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    def __init__(self, name: str) -> None:
        self.itemsize = 2 if name == "bfloat16" else np.dtype(name).itemsize
        self.is_float = "float" in name
        self.is_integer = "int" in name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return numpy_type(self.value)

    def __str__(self) -> str:
        return self.value

    @staticmethod
    def of(dtype: np.dtype[Any]) -> DType | None:
        """The type that matches a NumPy type of either byte order, if there is one."""
        if dtype.kind == "V":
            return DType.BFLOAT16 if dtype.name == "bfloat16" else None
        return _BY_NUMPY.get(dtype if dtype.isnative else dtype.newbyteorder())

    @property
    def arithmetic(self) -> DType:
        """The type in which arithmetic on this one is done: half floats are only a way to store."""
        return DType.FLOAT32 if self.is_float and self.itemsize == 2 else self

    @property
    def limits(self) -> tuple[Number, Number]:
        """The least and the greatest value, infinities included."""
        if self.is_integer:
            return int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)
        return (-np.inf, np.inf) if self.is_float else (False, True)

    def convert(self, number: Number) -> Number:
        """`number` as this type holds it. Integers wrap around."""
        if self.is_integer:
            low, high = self.limits
            return int((int(number) - low) % (high - low + 1) + low)
        if not self.is_float:
            return bool(number)
        with np.errstate(over="ignore"):
            return float(np.array(float(number)).astype(self.numpy))


_BY_NUMPY = {dtype.numpy: dtype for dtype in DType if dtype is not DType.BFLOAT16}


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.numel * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


OPAQUE = TensorType(DType.UINT8, (-1,))
"""Of what only the host has: a tuple, a number, or a tensor whose type or shape the IR cannot express."""
