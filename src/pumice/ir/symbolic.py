"""Integer expressions, for sizes known only at call time and for the indices inside kernels.

An expression is a polynomial over atoms, kept in one canonical form, so equal text means equal value.
Arithmetic that reduces to a constant returns a plain `int`. Division floors, as in Python.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np

Bounds: TypeAlias = tuple[float, float]
_memoized = lru_cache(maxsize=1 << 13, typed=True)
"""A kernel's unrolled code asks the same of its indices many times."""


class Term:
    """What atoms and expressions share: identity by text, and a range of values."""

    key: str
    bounds: Bounds
    leaves: frozenset[Symbol | IndexVariable]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and isinstance(other, Term) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        # A symbol is in its own set of leaves, which unpickling cannot hash before the symbol is whole.
        names = list(inspect.signature(type(self)).parameters)
        return type(self), tuple(getattr(self, name) for name in names)


class Symbol(Term):
    """A size that each call gives. `hint` is a typical value, which guides tuning but never results."""

    def __init__(self, name: str, low: int, high: float, hint: int) -> None:
        self.name, self.low, self.high, self.hint = name, low, high, hint
        self.key, self.bounds = f"{name}[{low}:{high}:{hint}]", (low, high)
        self.leaves = frozenset([self])

    def __repr__(self) -> str:
        return self.name


class IndexVariable(Term):
    """An index that runs from zero to just below `extent`."""

    def __init__(self, name: str, extent: Size) -> None:
        self.name, self.extent = name, extent
        self.key, self.bounds = f"{name}<{_key(extent)}>", (0, max(bounds(extent)[1] - 1, 0))
        self.leaves = frozenset([self])

    def __repr__(self) -> str:
        return self.name


class Operation(Term):
    """An atom that combines two expressions."""

    def __init__(self, left: Size, right: Size) -> None:
        self.left, self.right = left, right
        self.key = f"{type(self).__name__}({_key(left)},{_key(right)})"
        self.bounds = self._bounds(bounds(left), bounds(right))
        self.leaves = leaves(left) | leaves(right)

    def _bounds(self, left: Bounds, right: Bounds) -> Bounds:
        raise NotImplementedError

    def apply(self, left: Any, right: Any) -> Any:
        raise NotImplementedError


class Quotient(Operation):
    def _bounds(self, left: Bounds, right: Bounds) -> Bounds:
        least, most = max(right[0], 1), max(right[1], 1)
        low = _floor_divide(left[0], most if left[0] >= 0 else least)
        return low, _floor_divide(left[1], least if left[1] >= 0 else most)

    def apply(self, left: Any, right: Any) -> Any:
        return left // right

    def __repr__(self) -> str:
        return f"({_grouped(self.left)} // {_grouped(self.right)})"


class Remainder(Operation):
    def _bounds(self, left: Bounds, right: Bounds) -> Bounds:
        return 0, max(min(right[1] - 1, left[1] if left[0] >= 0 else math.inf), 0)

    def apply(self, left: Any, right: Any) -> Any:
        return left % right

    def __repr__(self) -> str:
        return f"({_grouped(self.left)} % {_grouped(self.right)})"


class Minimum(Operation):
    def _bounds(self, left: Bounds, right: Bounds) -> Bounds:
        return min(left[0], right[0]), min(left[1], right[1])

    def apply(self, left: Any, right: Any) -> Any:
        if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
            return np.minimum(left, right)
        return min(left, right) if isinstance(left, int) and isinstance(right, int) else minimum(left, right)

    def __repr__(self) -> str:
        return f"min({self.left}, {self.right})"


Atom: TypeAlias = Symbol | IndexVariable | Operation
Monomial: TypeAlias = tuple[Atom, ...]


class Expr(Term):
    """A sum of products of atoms, with at least one atom in it."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        named = sorted([("*".join([atom.key for atom in atoms]), atoms, x) for atoms, x in terms.items()])
        self.terms = {atoms: coefficient for _, atoms, coefficient in named}
        self.key = "+".join([f"{coefficient}*{name}" for name, _, coefficient in named])

    @cached_property
    def bounds(self) -> Bounds:  # type: ignore[override]
        low, high = 0.0, 0.0
        for atoms, coefficient in self.terms.items():
            span: Bounds = (coefficient, coefficient)
            for atom in atoms:
                corners = [a * b if a and b else 0 for a in span for b in atom.bounds]
                span = min(corners), max(corners)
            low, high = low + span[0], high + span[1]
        return low, high

    @cached_property
    def leaves(self) -> frozenset[Symbol | IndexVariable]:  # type: ignore[override]
        return frozenset(leaf for atoms in self.terms for atom in atoms for leaf in atom.leaves)

    def __add__(self, other: Size) -> Size:
        return _add(self, other)

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return _divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return _divide(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return _divide(other, self)[1]

    def __repr__(self) -> str:
        parts = [
            "*".join(map(str, atoms if coefficient == 1 and atoms else (coefficient, *atoms)))
            for atoms, coefficient in sorted(self.terms.items(), key=lambda term: not term[0])
        ]
        return " + ".join(parts).replace("+ -", "- ")


Size: TypeAlias = int | Expr
Sizes: TypeAlias = Mapping[str, int]
"""The value of each symbol in one call."""


def symbol(name: str, low: int = 0, high: float = math.inf, hint: int = 1) -> Expr:
    return expression(Symbol(name, low, high, hint))


@_memoized
def variable(name: str, extent: Size) -> Size:
    return 0 if extent == 1 else expression(IndexVariable(name, extent))


@_memoized
def expression(atom: Atom) -> Expr:
    return Expr({(atom,): 1})


def polynomial(parts: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for atoms, coefficient in parts:
        total[atoms] = total.get(atoms, 0) + coefficient
    total = {atoms: coefficient for atoms, coefficient in total.items() if coefficient}
    return Expr(total) if any(total) else total.get((), 0)


def terms(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Expr) else {(): size} if size else {}


def bounds(size: Size) -> Bounds:
    return size.bounds if isinstance(size, Expr) else (size, size)


def fits_int32(size: Size) -> bool:
    """For all values of its symbols, which themselves fit."""
    symbols = (x for x in leaves(size) if isinstance(x, Symbol))
    low, high = bounds(
        substitute(size, {x.name: symbol(x.name, x.low, min(x.high, 2**31 - 1)) for x in symbols})
    )
    return low >= -(2**31) and high < 2**31


def leaves(size: Size) -> frozenset[Symbol | IndexVariable]:
    return size.leaves if isinstance(size, Expr) else frozenset()


@_memoized
def has_variables(size: Size) -> bool:
    return any(isinstance(leaf, IndexVariable) for leaf in leaves(size))


def as_atom(size: Size) -> Atom | None:
    """The atom that `size` consists of, if it is nothing more."""
    match list(terms(size).items()):
        case [((atom,), 1)]:
            return atom
    return None


def content(size: Size) -> int:
    """The largest number that surely divides `size`; zero for zero."""
    return math.gcd(*terms(size).values())


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def minimum(left: Size, right: Size) -> Size:
    if at_most(left, right):
        return left
    return right if at_most(right, left) else expression(Minimum(left, right))


def maximum(left: Size, right: Size) -> Size:
    return -minimum(-left, -right)


@_memoized
def at_most(left: Size, right: Size) -> bool:
    """Whether `left <= right` can be proved, for every value of the symbols and variables."""
    return bounds(left - right)[1] <= 0 or bounds(_greatest(left - right))[1] <= 0


def substitute(size: Size, values: Mapping[str, Any]) -> Any:
    """Replace symbols and variables, by name, with numbers, expressions or NumPy arrays."""
    if isinstance(size, int):
        return size
    total: Any = 0
    for atoms, coefficient in size.terms.items():
        term: Any = coefficient
        for atom in atoms:
            if not any(leaf.name in values for leaf in atom.leaves):
                term = term * expression(atom)
            elif isinstance(atom, Operation):
                term = term * atom.apply(substitute(atom.left, values), substitute(atom.right, values))
            else:
                term = term * values[atom.name]
        total = total + term
    return total


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    total = 0
    for atoms, term in size.terms.items():
        for atom in atoms:
            if isinstance(atom, Operation):
                term *= atom.apply(evaluate(atom.left, values), evaluate(atom.right, values))
            else:
                term *= values[atom.name]
        total += term
    return int(total)


def hint(size: Size) -> int:
    """The value of `size` when every symbol has its typical value."""
    return evaluate(size, {leaf.name: leaf.hint for leaf in leaves(size) if isinstance(leaf, Symbol)})


@_memoized
def recombine(size: Size) -> Size:
    """Undo splits: `(x // d) * d + x % d` becomes `x`, however deeply nested."""
    for atoms, coefficient in terms(size).items():
        for position, atom in enumerate(atoms):
            if isinstance(atom, Remainder):
                factor = polynomial([(atoms[:position] + atoms[position + 1 :], coefficient)])
                whole = atom.left - atom.right * (atom.left // atom.right)
                candidate = size + factor * (whole - expression(atom))
                if _divisions(candidate) < _divisions(size):
                    return recombine(candidate)
    return size


@_memoized
def _add(left: Expr, right: Size) -> Size:
    return polynomial([*left.terms.items(), *terms(right).items()]) if right != 0 else left


@_memoized
def _multiply(left: Expr, right: Size) -> Size:
    if isinstance(right, int):
        return polynomial((atoms, coefficient * right) for atoms, coefficient in left.terms.items())
    return polynomial(
        (tuple(sorted(mine + theirs, key=lambda atom: atom.key)), a * b)
        for mine, a in left.terms.items()
        for theirs, b in terms(right).items()
    )


@_memoized
def _divide(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """Quotient and remainder, for a positive divisor.

    Where a dividend holds variables and is not negative, no dividend in the result is: kernels rely on
    that to divide without a sign.
    """
    if isinstance(dividend, int) and isinstance(divisor, int):
        return divmod(dividend, divisor)
    whole, rest = _long_division(dividend, divisor)
    if rest == 0:
        return whole, 0
    if rest == -1:
        return whole - 1, divisor - 1
    if isinstance(divisor, int):
        carry = terms(rest).get((), 0) // divisor
        whole, rest = whole + carry, rest - carry * divisor
    if has_variables(dividend) and not at_most(0, rest):
        whole, rest = 0, dividend
    if at_most(0, rest) and at_most(rest, divisor - 1):
        return whole, rest
    for step, high, low in _digit_splits(rest, divisor):
        quotient, remainder = _divide(high, divisor // step)
        return whole + quotient, remainder * step + low
    inner = as_atom(rest)
    if isinstance(inner, Remainder) and _long_division(inner.right, divisor)[1] == 0:
        return whole + inner.left // divisor % (inner.right // divisor), inner.left % divisor
    if isinstance(inner, Quotient):
        return whole + inner.left // (inner.right * divisor), expression(Remainder(rest, divisor))
    return whole + expression(Quotient(rest, divisor)), expression(Remainder(rest, divisor))


def _long_division(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """Take out of `dividend` the terms that the leading term of `divisor` divides."""
    leading, scale = max(terms(divisor).items(), key=lambda term: len(term[0]))
    parts = []
    for atoms, coefficient in terms(dividend).items():
        if coefficient % scale == 0 and all(atoms.count(atom) >= leading.count(atom) for atom in leading):
            remaining = list(atoms)
            for atom in leading:
                remaining.remove(atom)
            parts.append((tuple(remaining), coefficient // scale))
    whole = polynomial(parts)
    return whole, dividend - whole * divisor


def _digit_splits(size: Size, divisor: Size) -> Iterator[tuple[int, Size, Size]]:
    """Ways to write `size` as `high * step + low`, where `step` divides `divisor` and `0 <= low < step`."""
    steps = {math.gcd(coefficient, content(divisor)) for coefficient in terms(size).values()}
    for step in sorted(steps - {1}, reverse=True):
        high, low = _long_division(size, step)
        carry = terms(low).get((), 0) // step
        high, low = high + carry, low - carry * step
        if bounds(low)[0] >= 0 and bounds(low)[1] < step:
            yield step, high, low


def _greatest(size: Size) -> Size:
    """An upper bound of `size` that keeps its symbols, so that they can cancel."""
    total: Size = 0
    for atoms, coefficient in terms(size).items():
        if coefficient > 0 and (len(atoms) == 1 or all(atom.bounds[0] >= 0 for atom in atoms)):
            total = total + coefficient * product(map(_greatest_of_atom, atoms))
        else:
            total = total + polynomial([(atoms, coefficient)])
    return total


def _greatest_of_atom(atom: Atom) -> Size:
    if isinstance(atom, IndexVariable):
        return atom.extent - 1
    if isinstance(atom, Remainder):
        return atom.right - 1
    if isinstance(atom, Quotient) and has_variables(atom.left):
        return _greatest(atom.left) // atom.right
    return expression(atom)


def _divisions(size: Size) -> int:
    operations = [atom for atoms in terms(size) for atom in atoms if isinstance(atom, Operation)]
    return sum(1 + _divisions(atom.left) for atom in operations)


def _floor_divide(value: float, divisor: float) -> float:
    return value if math.isinf(value) else value // divisor


def _key(size: Size) -> str:
    return size.key if isinstance(size, Expr) else str(size)


def _grouped(size: Size) -> str:
    return str(size) if isinstance(size, int) or as_atom(size) else f"({size})"
