"""PyTorch's symbolic integers as the IR's sizes."""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any

import sympy
import torch

from pumice.errors import UnsupportedError
from pumice.frontend.tensors import dtype_of
from pumice.ir import Size, TensorType
from pumice.ir.symbolic import ceil_div, maximum, minimum, product, symbol


class Symbols:
    def __init__(self, ranges: Mapping[Any, Any]) -> None:
        self._ranges = ranges
        self._known: dict[Any, Size] = {}

    def declare(self, tensor: torch.Tensor) -> None:
        """Learn the symbols in an input's shape. No others have a value when a call begins."""
        for size in tensor.shape:
            if isinstance(size, torch.SymInt):
                for name in size.node.expr.free_symbols - self._known.keys():
                    self._known[name] = self._symbol(name, size.node.shape_env)

    def size(self, size: int | torch.SymInt) -> Size:
        return self.convert(size.node.expr) if isinstance(size, torch.SymInt) else int(size)

    def type_of(self, tensor: torch.Tensor) -> TensorType:
        if tensor.layout != torch.strided:
            raise UnsupportedError(f"{tensor.layout} tensors are not supported")
        return TensorType(dtype_of(tensor.dtype), tuple(map(self.size, tensor.shape)))

    def convert(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            if expression not in self._known:
                raise UnsupportedError("a size depends on the data")
            return self._known[expression]
        kind = type(expression).__name__
        if kind not in _FUNCTIONS:
            raise UnsupportedError(f"the size {expression} is not a supported expression")
        result: Size = _FUNCTIONS[kind](*map(self.convert, expression.args))
        return result

    def _symbol(self, name: Any, environment: Any) -> Size:
        allowed = self._ranges.get(name) or environment.var_to_range[name]
        high = int(allowed.upper) if isinstance(allowed.upper, sympy.Integer) else math.inf
        # Export records a lower bound of 2 to keep clear of broadcasting, even where size 1 works.
        low = 1 if allowed.lower == 2 else max(int(allowed.lower), 0)
        examples = getattr(environment, "backed_var_to_val", None) or environment.var_to_val
        return symbol(str(name), low, high, hint=int(examples.get(name, max(low, 2))))


_FUNCTIONS: dict[str, Any] = {
    "Add": lambda *parts: sum(parts),
    "Mul": lambda *parts: product(parts),
    "Pow": lambda base, exponent: product([base] * exponent),
    "PowByNatural": lambda base, exponent: product([base] * exponent),
    "FloorDiv": lambda a, b: a // b,
    "CleanDiv": lambda a, b: a // b,
    "CeilDiv": ceil_div,
    "Mod": lambda a, b: a % b,
    "PythonMod": lambda a, b: a % b,
    "Min": lambda *parts: reduce(minimum, parts),
    "Max": lambda *parts: reduce(maximum, parts),
    "Identity": lambda x: x,
}
