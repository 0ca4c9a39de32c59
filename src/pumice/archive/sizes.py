"""Symbolic sizes and indices as JSON."""

import math
import re
from typing import Any

from pumice.archive import fields
from pumice.ir import Shape, Size
from pumice.ir.symbolic import (
    Atom,
    IndexVariable,
    Minimum,
    Operation,
    Quotient,
    Remainder,
    Symbol,
    polynomial,
    terms,
)

_OPERATIONS: dict[str, type[Operation]] = {"//": Quotient, "%": Remainder, "min": Minimum}
_OPERATION_NAMES = {kind: name for name, kind in _OPERATIONS.items()}
_MOST_TERMS, _MOST_FACTORS, _MOST_TERMS_IN_VOLUME = 256, 16, 4096


class SizeWriter:
    def __init__(self) -> None:
        self.symbols: dict[str, Any] = {}

    def size(self, size: Size) -> Any:
        if isinstance(size, int):
            return size
        return [[coefficient, *map(self._atom, atoms)] for atoms, coefficient in size.terms.items()]

    def sizes(self, sizes: Shape) -> list[Any]:
        return [self.size(size) for size in sizes]

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Operation):
            return [_OPERATION_NAMES[type(atom)], self.size(atom.left), self.size(atom.right)]
        if isinstance(atom, Symbol):
            high = None if atom.high == math.inf else int(atom.high)
            self.symbols[atom.name] = {"low": atom.low, "high": high, "typical": atom.hint}
        return atom.name


class SizeReader:
    def __init__(self, symbols: Any) -> None:
        self.symbols = {name: _symbol(name, entry) for name, entry in fields.of(dict, symbols).items()}

    def size(self, item: Any, over: Shape = ()) -> Size:
        """An index may name the axes of the shape that it runs `over`."""
        if type(item) is not list:
            return fields.of(int, item)
        parts = []
        for term in fields.few(item, _MOST_TERMS):
            coefficient, *factors = fields.few(term, _MOST_FACTORS)
            atoms = sorted((self._atom(factor, over) for factor in factors), key=lambda atom: atom.key)
            parts.append((tuple(atoms), fields.of(int, coefficient)))
        return polynomial(parts)

    def sizes(self, items: Any, over: Shape = ()) -> Shape:
        return tuple(self.size(item, over) for item in fields.few(items, fields.MOST_AXES))

    def shape(self, items: Any) -> Shape:
        shape = self.sizes(items)
        if math.prod(len(terms(size)) for size in shape if not isinstance(size, int)) > _MOST_TERMS_IN_VOLUME:
            raise ValueError("its shape is too intricate")
        return shape

    def _atom(self, item: Any, over: Shape) -> Atom:
        if type(item) is list:
            name, left, right = item
            return fields.choice(_OPERATIONS, name)(self.size(left, over), self.size(right, over))
        if re.fullmatch("i(0|[1-9][0-9]?)", fields.of(str, item)):
            return IndexVariable(item, fields.numbered(over, int(item[1:])))
        return fields.choice(self.symbols, item)


def _symbol(name: str, entry: Any) -> Symbol:
    low, typical = fields.of(int, entry["low"]), fields.of(int, entry["typical"])
    high = math.inf if entry["high"] is None else fields.of(int, entry["high"])
    if not (re.fullmatch("[sd][0-9]{1,9}", name) and low <= typical <= high):
        raise ValueError(f"the symbol {name[:20]!r} has a bad name or range")
    return Symbol(name, low, high, typical)
