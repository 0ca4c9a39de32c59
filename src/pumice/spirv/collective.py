"""Combining values across the threads of a workgroup."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import cast

from pumice.spirv.kernel import Kernel
from pumice.spirv.memory import Shared
from pumice.spirv.opcodes import Capability, Op, Scope
from pumice.spirv.types import BOOL, U32, Type
from pumice.spirv.value import Value, vector

_RADIX = 8


def combine_across(
    k: Kernel, values: Sequence[Value], combine: Callable[[Value, Value], Value], team: int, spacing: int = 1
) -> list[Value]:
    """Combine each of `values` over a team of `team` threads whose numbers lie `spacing` apart.

    Both are powers of two. Every thread of the workgroup must take part, and all get their team's result.
    """
    results, end = list(values), team * spacing
    while spacing < min(end, k.subgroup_size or 0):
        results = [combine(x, _shuffle_xor(k, x, spacing)) for x in results]
        spacing *= 2
    while spacing < end:
        count = min(_RADIX, end // spacing)
        results = _through_shared(k, results, combine, count, spacing)
        spacing *= count
    return results


def _shuffle_xor(k: Kernel, value: Value, mask: int) -> Value:
    k.module.capabilities.add(Capability.GroupNonUniformShuffle)
    scope = k.u32(Scope.Subgroup)
    words = [k.fresh(Op.GroupNonUniformShuffleXor, U32, scope, x, k.u32(mask)) for x in _to_words(value)]
    return _from_words(cast(list[Value], words), value.type)


def _through_shared(
    k: Kernel, values: list[Value], combine: Callable[[Value, Value], Value], count: int, spacing: int
) -> list[Value]:
    words = [word for value in values for word in _to_words(value)]
    shared = k.once(("exchange", len(words)), lambda: Shared(k, U32, len(words) * k.threads))
    thread = k.local_index
    k.barrier()
    for plane, word in enumerate(words):
        shared[thread + plane * k.threads] = word
    k.barrier()
    first = thread & ~((count - 1) * spacing)
    planes = len(words) // len(values)

    def fetch(position: int, member: int) -> Value:
        start = position * planes * k.threads + member * spacing
        parts = [shared[first + (start + plane * k.threads)] for plane in range(planes)]
        return _from_words(parts, values[position].type)

    return [reduce(combine, (fetch(at, member) for member in range(count))) for at in range(len(values))]


def _to_words(value: Value) -> list[Value]:
    return (
        [value.to(U32)] if value.type == BOOL else value.bitcast(U32.vector(value.type.bits // 32)).scalars()
    )


def _from_words(words: list[Value], type: Type) -> Value:
    return words[0].to(BOOL) if type == BOOL else vector(words).bitcast(type)
