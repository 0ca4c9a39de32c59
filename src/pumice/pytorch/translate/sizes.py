"""PyTorch's symbolic numbers as the IR's sizes, guards and scalars."""

import math
from collections.abc import Callable, Collection, Mapping
from fractions import Fraction
from functools import reduce
from itertools import count
from typing import Any

import sympy
import torch

from pumice.errors import UnsupportedError
from pumice.ir import DType, Scalar, Shape, Size, TensorType, Value, as_value, build, elementwise
from pumice.ir.control import READ_PREFIX
from pumice.ir.signature import Guard
from pumice.ir.symbolic import at_most, ceil_div, maximum, minimum, product, symbol
from pumice.pytorch.tensors import part_of
from pumice.pytorch.translate.complex_numbers import ComplexType

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LARGEST_TAME_POWER = 4
"""A power multiplies its base's relative error by the exponent."""
_TYPICAL_READ = 256
"""What kernels are tuned for, where no example shows a size."""


def hint_of(number: Any) -> Any:
    """Its value for the example, which adds no guard. None if it depends on the data."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def least_size(allowed: Any, asked: Collection[tuple[float, float]]) -> int:
    """Of a symbol's range. Export keeps clear of 1 by itself, so a least size of 2 counts only if `asked`."""
    low = int(allowed.lower) if isinstance(allowed.lower, sympy.Integer) else -(2**31)
    return 1 if low == 2 and (low, _greatest_size(allowed)) not in asked else low


def _greatest_size(allowed: Any) -> float:
    return int(allowed.upper) if isinstance(allowed.upper, sympy.Integer) else math.inf


def magnifies_rounding(number: torch.SymFloat) -> bool:
    """Whether it needs Python's float64 on the way, as `1 - 0.9999**step` does."""

    def magnifies(part: Any) -> bool:
        kind = type(part).__name__
        if kind in ("Pow", "FloatPow"):
            return not (part.args[1].is_Number and abs(part.args[1]) <= _LARGEST_TAME_POWER)
        return kind == "Add" and not part.is_integer and not all(map(_is_surely_positive, part.args))

    return any(map(magnifies, sympy.preorder_traversal(number.node.expr)))


def _is_surely_positive(expression: Any) -> bool:
    """Or zero. SymPy cannot tell the sign of PyTorch's own functions."""
    if type(expression).__name__ in (*_ON_REALS, "ToFloat") and not expression.is_nonnegative:
        return all(map(_is_surely_positive, expression.args))
    return bool(expression.is_nonnegative)


class Symbols:
    def __init__(self, ranges: Mapping[Any, Any], asked: Collection[tuple[float, float]] = ()) -> None:
        """`asked` are the ranges that the user spelled out."""
        self._ranges, self._asked = ranges, asked
        self._known: dict[Any, Size] = {}
        self._environment: Any = None
        self._assumed: list[Any] = []
        self.from_data: list[Any] = []
        """The known symbols that get their values only in the course of a call."""
        self._reads = count()

    def declare(self, example: torch.Tensor | torch.SymInt) -> None:
        """Learn the symbols in an input. No others have a value when a call begins."""
        is_tensor = isinstance(example, torch.Tensor)
        for size in example.shape if isinstance(example, torch.Tensor) else [example]:
            if isinstance(size, torch.SymInt):
                self._environment = size.node.shape_env
                for name in size.node.expr.free_symbols - self._known.keys():
                    self._known[name] = self._symbol(name, is_tensor)

    def define(self, number: torch.SymInt, size: Size) -> None:
        """Give a symbol its meaning, before tracing has had the chance to replace it by others."""
        self._environment, self._known[number.node.expr] = number.node.shape_env, size

    def new_read(self, number: torch.SymInt) -> Size:
        """A symbol for `ReadSize`, which stands for the `number` from now on, unless that is known."""
        allowed = number.node.shape_env.bound_sympy(number.node.expr)
        low = max(int(allowed.lower), -(2**31)) if isinstance(allowed.lower, sympy.Integer) else -(2**31)
        high = _greatest_size(allowed)
        typical = int(max(low, min(_TYPICAL_READ, high)))
        self.learn(number, size := symbol(f"{READ_PREFIX}{next(self._reads)}", low, high, typical))
        return size

    def learn(self, number: Any, size: Size) -> None:
        """Notes what a size that depends on the data has turned out to be, if it is a new symbol."""
        if (
            isinstance(number, torch.SymInt)
            and (name := number.node.expr).is_Symbol
            and name not in self._known
        ):
            self._known[name] = size
            self.from_data.append(name)

    def forget(self, kept: int) -> None:
        """All but the first of the symbols `from_data`."""
        while len(self.from_data) > kept:
            del self._known[self.from_data.pop()]

    def depends_on_data(self, number: Any) -> bool:
        return not number.node.expr.free_symbols.isdisjoint(self.from_data)

    def truth(self, condition: torch.SymBool) -> Value:
        # The slack itself may not fit in 32 bits.
        return as_value(minimum(maximum(self._slack(condition.node.expr) + 1, 0), 1), DType.BOOL)

    def exact_guards(self) -> list[Size]:
        """All that tracing assumed of the defined symbols, as expressions that must not be negative."""
        environment = self._environment
        if environment is None:
            return []
        guards = [self._slack(x) for x in (*(guard.expr for guard in environment.guards), *self._assumed)]
        for name, size in self._known.items():
            allowed, difference = (
                environment.var_to_range[name],
                self._integer(environment.replace(name)) - size,
            )
            guards += [difference, -difference, size - int(allowed.lower)]
            guards += [int(allowed.upper) - size] if isinstance(allowed.upper, sympy.Integer) else []
        return guards

    def is_known(self, number: Any) -> bool:
        """Whether a symbolic number follows from the inputs' sizes, and from those that have been read."""
        return bool(number.node.expr.free_symbols <= self._known.keys())

    def assume(self, condition: torch.SymBool) -> None:
        self._assumed.append(condition.node.expr)

    def guards(self) -> tuple[Guard, ...]:
        """What tracing assumed. That a size is not 1 is left out: it is assumed only to broadcast."""
        traced = [guard.expr for guard in self._environment.guards] if self._environment else []
        conditions = [self._environment.replace(x) for x in (*traced, *self._assumed) if self._environment]
        guards = [
            Guard(self._slack(condition), str(condition))
            for condition in dict.fromkeys(conditions)
            if condition.free_symbols <= self._known.keys() - self.from_data
            and not _only_excludes_one(condition)
        ]
        return tuple(guard for guard in guards if not at_most(0, guard.slack))

    def size(self, size: int | torch.SymInt) -> Size:
        return self._integer(size.node.expr) if isinstance(size, torch.SymInt) else int(size)

    def strides(self, tensor: torch.Tensor) -> Shape:
        """In terms of the sizes. One that does not follow from those, as across a gap, is the example's."""
        return tuple(
            self.size(x) if isinstance(x, int) or self.is_known(x) else int(x.node.hint)
            for x in tensor.stride()
        )

    def scalar(self, number: torch.SymFloat, dtype: DType = DType.FLOAT32) -> Value:
        if not magnifies_rounding(number):
            return self._real(number.node.expr, dtype)
        # Stored, so that one thread does the slow arithmetic and not every reader.
        return build.copy(self._real(number.node.expr, DType.FLOAT64).to(dtype))

    def type_of(self, tensor: torch.Tensor) -> TensorType:
        if tensor.layout != torch.strided:
            raise UnsupportedError(f"the GPU has no {tensor.layout} tensors")
        return (ComplexType if tensor.is_complex() else TensorType)(
            part_of(tensor.dtype), tuple(map(self.size, tensor.shape))
        )

    def _integer(self, expression: Any) -> Size:
        kind, args = type(expression).__name__, expression.args
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            if expression not in self._known:
                raise UnsupportedError("a size depends on the data")
            return self._known[expression]
        if kind in ("TruncToInt", "FloorToInt", "CeilToInt", "floor", "ceiling"):
            above, below = self._fraction(args[0])
            return _rounded(kind, above, below)
        if kind in ("Pow", "PowByNatural") and args[1].is_Integer and args[1] >= 0:
            return product([self._integer(args[0])] * int(args[1]))
        if kind not in _ON_INTEGERS:
            raise UnsupportedError(f"the size {expression} is not a supported expression")
        size: Size = _ON_INTEGERS[kind](*map(self._integer, args))
        return size

    def _fraction(self, expression: Any) -> tuple[Size, Size]:
        """A float expression as an exact ratio."""
        kind = type(expression).__name__
        if expression.is_Number:
            exact = Fraction(float(expression))
            if exact.denominator > 1024:  # its products round, and PyTorch's sizes follow the rounding
                raise UnsupportedError(f"a dynamic size is scaled by {float(expression)}, which is inexact")
            return exact.numerator, exact.denominator
        if kind not in ("Mul", "Add", "ToFloat", "FloatTrueDiv", "IntTrueDiv"):
            return self._integer(expression), 1
        (a, b), *rest = map(self._fraction, expression.args)
        for c, d in rest:
            a, b = (
                (a * c, b * d)
                if kind == "Mul"
                else (a * d + c * b, b * d)
                if kind == "Add"
                else (a * d, b * c)
            )
        return a, b

    def _real(self, expression: Any, dtype: DType) -> Value:
        kind = type(expression).__name__
        if expression.is_Number:
            return as_value(float(expression), dtype)
        if kind not in _ON_REALS:
            return as_value(self._integer(expression.args[0] if kind == "ToFloat" else expression), dtype)
        first, *rest = (self._real(x, dtype) for x in expression.args)
        function = _ON_REALS[kind]
        return (
            reduce(lambda a, b: elementwise(function, a, b), rest, first)
            if rest
            else elementwise(function, first)
        )

    def _slack(self, condition: Any) -> Size:
        kind = type(condition).__name__
        if kind in ("BooleanTrue", "BooleanFalse"):
            return 0 if condition else -1
        if kind in ("And", "Or"):
            return reduce(minimum if kind == "And" else maximum, map(self._slack, condition.args))
        if kind == "Not":
            return -1 - self._slack(condition.args[0])
        (a, b), (c, d) = map(self._fraction, condition.args)
        # Multiplying out by a negative denominator would turn the comparison round.
        return _SLACKS[kind]((a * d - c * b) * (1 if at_most(0, b * d) else b * d))

    def _symbol(self, name: Any, is_size: bool) -> Size:
        environment = self._environment
        allowed = self._ranges.get(name) or environment.var_to_range[name]
        low, high = least_size(allowed, self._asked), _greatest_size(allowed)
        examples = getattr(environment, "backed_var_to_val", None) or environment.var_to_val
        return symbol(str(name), max(low, 0) if is_size else low, high, int(examples.get(name, max(low, 2))))


def _only_excludes_one(condition: Any) -> bool:
    if isinstance(condition, sympy.Ne):
        return bool(condition.rhs in (0, 1) and "Mod" not in str(condition))
    return False


def _quotient(dividend: Size, divisor: Size) -> Size:
    """The IR's rules for division hold only for a positive divisor, which an integer argument need not be."""
    return dividend // divisor if at_most(0, divisor) else dividend * divisor // (divisor * divisor)


def _ceiling(dividend: Size, divisor: Size) -> Size:
    return ceil_div(dividend, divisor) if at_most(0, divisor) else -_quotient(-dividend, divisor)


def _rounded(kind: str, above: Size, below: Size) -> Size:
    floor, ceiling = _quotient(above, below), _ceiling(above, below)
    if kind == "TruncToInt" and not (at_most(0, above) and at_most(0, below)):
        return maximum(floor, 0) + minimum(ceiling, 0)
    return ceiling if kind.lower().startswith("ceil") else floor


_ON_INTEGERS: dict[str, Any] = {
    "Add": lambda *parts: sum(parts),
    "Mul": lambda *parts: product(parts),
    "FloorDiv": _quotient,
    "CleanDiv": _quotient,
    "CeilDiv": _ceiling,
    "Mod": lambda a, b: a % b,
    "PythonMod": lambda a, b: a % b if at_most(0, b) else a - b * _quotient(a, b),
    "Min": lambda *parts: reduce(minimum, parts),
    "Max": lambda *parts: reduce(maximum, parts),
    "Abs": lambda x: maximum(x, -x),
    "Identity": lambda x: x,
}
_ON_REALS = {
    "Add": Scalar.ADD,
    "Mul": Scalar.MUL,
    "FloatTrueDiv": Scalar.DIV,
    "IntTrueDiv": Scalar.DIV,
    "Pow": Scalar.POW,
    "FloatPow": Scalar.POW,
    "Min": Scalar.MIN,
    "Max": Scalar.MAX,
    "OpaqueUnaryFn_sqrt": Scalar.SQRT,
}
# From the difference of a comparison's two sides.
_SLACKS: dict[str, Callable[[Size], Size]] = {
    "Equality": lambda x: minimum(x, -x),
    "Unequality": lambda x: maximum(x, -x) - 1,
    "GreaterThan": lambda x: x,
    "StrictGreaterThan": lambda x: x - 1,
    "LessThan": lambda x: -x,
    "StrictLessThan": lambda x: -x - 1,
}
