"""Works out a call's symbols from the sizes of its arguments."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pumice.errors import InputError
from pumice.ir import Size
from pumice.ir.signature import Guard, InputLeaf
from pumice.ir.symbolic import Symbol, as_atom, evaluate, leaves, substitute, terms


class SizeBinding(NamedTuple):
    """That `size` equals `got`: an axis of the tensor at `path`, or without a `leaf` an integer argument."""

    size: Size
    got: int
    path: str
    leaf: InputLeaf | None
    shape: tuple[int, ...]
    axis: int

    def refuse(self, expected: str) -> InputError:
        if self.leaf is None:
            return InputError(f"argument {self.path}: got {self.got}, expected {expected}")
        got = f"{self.leaf.dtype}{list(self.shape)}"
        return InputError(
            f"argument {self.path}: got {got}, expected {self.leaf}: axis {self.axis} must be {expected}"
        )


def solve_sizes(bindings: Sequence[SizeBinding], guards: Sequence[Guard]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    sources: dict[str, SizeBinding] = {}
    for binding in sorted(bindings, key=lambda binding: as_atom(binding.size) is None):  # plain symbols first
        rest = substitute(binding.size, sizes)
        if isinstance(rest, int):
            if rest != binding.got:
                raise binding.refuse(f"{rest}, to match the other sizes")
            continue
        unknown = min(leaves(rest), key=lambda leaf: leaf.name)
        if not isinstance(unknown, Symbol) or set(terms(rest)) - {()} != {(unknown,)}:
            raise binding.refuse(f"{rest}, which the other sizes do not settle")
        step, offset = terms(rest)[(unknown,)], terms(rest).get((), 0)
        sizes[unknown.name], remainder = divmod(binding.got - offset, step)
        sources[unknown.name] = binding
        low, high = sorted(bound * step + offset for bound in unknown.bounds)
        if remainder or not low <= binding.got <= high:
            span = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise binding.refuse(span + (f", in steps of {step}" if step > 1 else ""))
    for guard in guards:
        if evaluate(guard.slack, sizes) < 0:
            name = min(leaf.name for leaf in leaves(guard.slack))
            raise sources[name].refuse(f"such that {guard.text}, which capturing the model assumed")
    return sizes
