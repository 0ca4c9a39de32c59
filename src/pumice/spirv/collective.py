"""Combining values across the threads of a workgroup."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import cast

from pumice.spirv.kernel import Kernel
from pumice.spirv.memory import Shared
from pumice.spirv.opcodes import Capability, Opcode, Scope
from pumice.spirv.types import BOOL, U32, Type
from pumice.spirv.value import Register, composite

_RADIX = 8


def all_reduce(
    k: Kernel,
    values: Sequence[Register],
    combine: Callable[[Register, Register], Register],
    cluster_size: int,
    spacing: int = 1,
) -> list[Register]:
    """Combine each of `values` over a cluster of threads whose numbers lie `spacing` apart.

    Its size and `spacing` are powers of two. Every thread of the workgroup must take part, and
    all get their cluster's result.
    """
    results, end = list(values), cluster_size * spacing
    while spacing < min(end, k.subgroup_size or 0):
        results = [combine(x, shuffle_xor(k, x, spacing)) for x in results]
        spacing *= 2
    words = sum(max(x.type.bits // 32, 1) for x in results) + 3  # and room for lone values of either width
    if len(results) > 1 and k.shared_bytes + 4 * words * k.threads > k.device.shared_bytes:
        return [all_reduce(k, [x], combine, max(end // spacing, 1), spacing)[0] for x in results]
    while spacing < end:
        count = min(_RADIX, end // spacing)
        read, first = _exchange(k, results), k.local_index & ~((count - 1) * spacing)
        ranks = [read(first + rank * spacing) for rank in range(count)]
        results = [reduce(combine, column) for column in zip(*ranks, strict=True)]
        spacing *= count
    return results


def exclusive_scan(
    k: Kernel,
    value: Register,
    neutral: Register,
    combine: Callable[[Register, Register], Register],
    cluster_size: int,
) -> Register:
    """`value` combined over the earlier threads of a cluster of neighbours; `neutral` for the first."""
    before, total, spacing = neutral, value, 1
    while spacing < cluster_size:
        if spacing < (k.subgroup_size or 0):
            other = shuffle_xor(k, total, spacing)
        else:
            (other,) = _exchange(k, [total])(k.local_index ^ spacing)
        is_upper = (k.local_index & spacing).ne(0)
        before, total = is_upper.select(combine(other, before), before), combine(total, other)
        spacing *= 2
    return before


def shuffle_xor(k: Kernel, value: Register, mask: int) -> Register:
    k.module.capabilities.add(Capability.GroupNonUniformShuffle)
    scope = k.u32(Scope.Subgroup)
    words = [k.fresh(Opcode.GroupNonUniformShuffleXor, U32, scope, x, k.u32(mask)) for x in _to_words(value)]
    return _from_words(cast(list[Register], words), value.type)


def any_lane(k: Kernel, condition: Register) -> Register:
    k.module.capabilities.add(Capability.GroupNonUniformVote)
    return cast(Register, k.fresh(Opcode.GroupNonUniformAny, BOOL, k.u32(Scope.Subgroup), condition))


def _exchange(k: Kernel, values: list[Register]) -> Callable[[Register], list[Register]]:
    """Publish `values` in shared memory. The result reads those of any thread."""
    words = [word for value in values for word in _to_words(value)]
    width = 1 if len(words) % 4 else 4
    planes, step = range(len(words) // width), len(words) // len(values)
    shared = k.once(("exchange", len(words)), lambda: Shared(k, U32.vector(width), len(planes) * k.threads))
    k.barrier()
    for plane in planes:
        shared[k.local_index + plane * k.threads] = composite(words[plane * width : (plane + 1) * width])
    k.barrier()

    def read(thread: Register) -> list[Register]:
        found = [word for plane in planes for word in shared[thread + plane * k.threads].scalars()]
        return [_from_words(found[at * step : (at + 1) * step], x.type) for at, x in enumerate(values)]

    return read


def _to_words(value: Register) -> list[Register]:
    return (
        [value.to(U32)] if value.type == BOOL else value.bitcast(U32.vector(value.type.bits // 32)).scalars()
    )


def _from_words(words: list[Register], type: Type) -> Register:
    return words[0].to(BOOL) if type == BOOL else composite(words).bitcast(type)
