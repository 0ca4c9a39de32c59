"""The portable graph: a few primitives over tensors with symbolic sizes."""

from pumice.ir.graph import Graph
from pumice.ir.indexing import Index, Order, Shape
from pumice.ir.scalar import Scalar
from pumice.ir.symbolic import Expr, Size
from pumice.ir.types import Array, DType, Number, TensorType
from pumice.ir.value import Operand, Origin, Value, as_count, as_value, elementwise, fill, where

__all__ = [
    "Array",
    "DType",
    "Expr",
    "Graph",
    "Index",
    "Number",
    "Operand",
    "Order",
    "Origin",
    "Scalar",
    "Shape",
    "Size",
    "TensorType",
    "Value",
    "as_count",
    "as_value",
    "elementwise",
    "fill",
    "where",
]
