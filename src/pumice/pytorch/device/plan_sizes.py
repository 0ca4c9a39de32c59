"""A plan's variables as symbols. A known divisor becomes a factor, which lets kernels use vectors."""

import math
import string
from typing import Any

from pumice.ir import Size, ops
from pumice.ir.symbolic import (
    Remainder,
    Sizes,
    Symbol,
    as_atom,
    leaves,
    symbol,
)
from pumice.pytorch.device.layouts import Layout, vector_width
from pumice.pytorch.device.plans import Result
from pumice.pytorch.device.signatures import Generality, Signature
from pumice.pytorch.device.tracing import LARGEST_SIZE, Trace


def symbols_for(
    trace: Trace, signature: Signature, variables: Sizes
) -> tuple[dict[str, Size], dict[str, int], list[Size]]:
    """Each variable as a size; what some must be multiples of; and guards on the variables."""
    units, guards = _units(trace, signature, variables)
    least = {"skew": 0, "stride": 1, "size": 1 if signature.form.generality is Generality.ELEMENTWISE else 2}
    sizes = {}
    for name, value in variables.items():
        unit = units.get(name, 1)
        sizes[name] = unit * symbol(
            name, math.ceil(least[name.rstrip(string.digits)] / unit), LARGEST_SIZE, value // unit
        )
    return sizes, units, guards


def _units(trace: Trace, signature: Signature, variables: Sizes) -> tuple[dict[str, int], list[Size]]:
    """What each variable is a multiple of, where that helps; and guards for those too odd for vectors."""
    units, guards = {}, []
    for atom in (as_atom(-guard) for guard in trace.guards):
        if (
            isinstance(atom, Remainder)
            and isinstance(name := as_atom(atom.left), Symbol)
            and isinstance(atom.right, int)
        ):
            units[name.name] = atom.right
    width = max((vector_width(x.dtype) for x in signature.layouts or trace.results), default=1)
    for along in _along_vectors(trace, signature):
        if variables[along] % width:
            guards.append(symbol(along) % width - 1)
        else:
            units[along] = math.lcm(units.get(along, 1), width)
    return units, guards


def _along_vectors(trace: Trace, signature: Signature) -> set[str]:
    """The variables in the fastest axis of each operand and result, and in a convolution's channels."""

    def fastest(tensor: Layout | Result) -> list[Any]:
        moving = [tensor.shape[axis] for axis in tensor.order if tensor.shape[axis] != 1]
        return moving[-1:] if vector_width(tensor.dtype) > 1 else []

    if signature.form.generality is Generality.ELEMENTWISE:
        return {str(layout.shape[-1]) for layout in signature.layouts if layout.shape}
    sizes = [trace.variables.get(size, 0) for x in signature.layouts for size in fastest(x)]
    if not any(isinstance(value.op, ops.Reduce) for value in trace.graph.values):  # which writes little
        sizes += [size for x in trace.results for size in fastest(x)]
    sizes += [
        x.shape[1]
        for conv in trace.graph.values
        if isinstance(conv.op, ops.Conv)
        for x in (conv, *conv.operands)
    ]
    return {leaf.name for size in sizes for leaf in leaves(size)}
