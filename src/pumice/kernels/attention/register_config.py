"""Block sizes for attention whose scores stay in registers, and what each costs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pumice.ir import DType
from pumice.kernels.matmul.config import pitch
from pumice.kernels.matmul.heuristics import matrix_shapes
from pumice.spirv import Capabilities, FragmentLayout, FragmentLayouts, MatrixShape

# Subgroups, each one's fragments of queries, and the steps of keys in a block.
_SHAPES = [(4, 2, 4), (8, 1, 4), (4, 1, 4), (4, 2, 2), (8, 1, 2), (4, 1, 2), (2, 1, 2), (8, 1, 1), (4, 1, 8)]
_CROWDED, _CROWDED_REGISTERS = (8, 2, 2), 288
"""For heads of 128 without a mask. It spills a little, but reads each key half as often."""
_SHAPES_ON_A_CPU = [(2, 1, 2), (2, 2, 1)]
_MOST_PARTS = 6
_OTHER_REGISTERS = 40
"""For addresses, counters and the fragments of keys and values in flight."""
_SCHEDULERS = 4
"""In a core. Each takes its subgroups in turn."""
_LONE_SUBGROUP = 1.5
"""How much slower one is that has no other to hide its latencies behind."""
_LATENCY = 300
"""Cycles of a block's loads that the block before does not hide."""
_GIGAHERTZ = 1.7


@dataclass(frozen=True)
class RegisterConfig:
    """Rows are queries throughout. If `transposed`, the matrices hold every tile transposed."""

    matrix: MatrixShape
    layouts: FragmentLayouts
    transposed: bool
    subgroups: int = 1
    strips: int = 1
    """A subgroup's rows of fragments."""
    keys: int = 0
    """In a block."""
    depths: tuple[int, ...] = ()
    """The width of queries and keys, padded. A backward pass takes a second product of that shape."""
    width: int = 0
    """A workgroup's part of the values' width, padded."""

    @property
    def fragment(self) -> MatrixShape:
        return MatrixShape(self.matrix.n, self.matrix.m, self.matrix.k) if self.transposed else self.matrix

    @property
    def operand(self) -> FragmentLayout:
        """That of queries and of probabilities."""
        return self.layouts.b.transposed if self.transposed else self.layouts.a

    @property
    def accumulator(self) -> FragmentLayout:
        return self.layouts.accumulator.transposed if self.transposed else self.layouts.accumulator

    @property
    def rows(self) -> int:
        return self.subgroups * self.strips * self.fragment.m

    @property
    def is_usable(self) -> bool:
        """No score is held twice, and scores become an operand with at most one shuffle each."""
        return all(map(any, self.accumulator.lane_bits)) and len(self.accumulator.masks_to(self.operand)) <= 1

    @property
    def shared_vec4s(self) -> int:
        """At most, as keys and values may each lie either way."""
        return sum(
            max(self.keys * pitch(x // 8), x * pitch(self.keys // 8)) for x in (*self.depths, self.width)
        )

    def registers(self, lanes: int) -> float:
        one, held = self.fragment, len(self.accumulator.positions)
        queries = sum(self.depths) // one.k * len(self.operand.positions) / 2
        strip = (
            (self.width + self.keys * len(self.depths)) // one.n * held
            + queries
            + 2 * len(self.accumulator.rows)
        )
        return self.strips * strip + 4 * self._vec4s_moved(lanes) + _OTHER_REGISTERS

    def nanoseconds(self, sizes: tuple[int, int, int], width: int, device: Capabilities) -> float:
        """For so many heads, queries and keys."""
        cycles, (heads, queries, keys) = self._cycles(device.subgroup_size or 1), sizes
        if device.software:  # a CPU compiles the least code soonest
            return cycles
        groups = heads * math.ceil(queries / self.rows) * self.parts(width)
        turns = max(math.ceil(groups / device.cores) * self.subgroups / _SCHEDULERS, _LONE_SUBGROUP)
        return (
            math.ceil(keys / self.keys)
            * (turns * cycles * device.slowness.arithmetic + _LATENCY)
            / _GIGAHERTZ
        )

    def parts(self, width: int) -> int:
        return math.ceil(width / self.width) if self.width else 1

    def _cycles(self, lanes: int) -> float:
        """A subgroup's for one block, fitted to hand-written kernels of this design on an H100."""
        one, acc = self.fragment, self.accumulator
        loads = self.keys * (sum(self.depths) + self.width) / 256
        scores, results = (x // one.n * len(acc.positions) for x in (self.keys, self.width))
        shuffles = len(acc.rows) * len(acc.row_masks) + scores * len(acc.masks_to(self.operand))
        strip = 13 * loads * one.m / 16 + 6 * scores + results + 2 * shuffles
        return self.strips * strip + 6 * loads + 10 * self._vec4s_moved(lanes) + 50

    def _vec4s_moved(self, lanes: int) -> int:
        """By a thread, for each block."""
        return sum(
            math.ceil(self.keys * x / (8 * self.subgroups * lanes)) for x in (*self.depths, self.width)
        )


def register_configs(
    dtype: DType, key_widths: Sequence[int], value_width: int, device: Capabilities, is_plain: bool = False
) -> Iterator[RegisterConfig]:
    """Values that are too wide for the registers are cut into parts, each of which repeats the scores."""
    lanes, shapes = device.subgroup_size, matrix_shapes(device, dtype)
    if lanes is None or not shapes or (layouts := dict(device.fragment_layouts).get(shapes[0])) is None:
        return
    limits = dict.fromkeys(_SHAPES, 255.0) | ({_CROWDED: _CROWDED_REGISTERS} if is_plain else {})
    limits = dict.fromkeys(_SHAPES_ON_A_CPU, math.inf) if device.software else limits
    for form in (RegisterConfig(shapes[0], layouts, transposed) for transposed in (False, True)):
        one = form.fragment
        for (subgroups, strips, steps), most in limits.items():
            keys, depths = (
                steps * math.lcm(one.n, one.k),
                tuple(math.ceil(x / one.k) * one.k for x in key_widths),
            )
            for parts in range(1, _MOST_PARTS + 1):
                width = math.ceil(value_width / parts / one.n) * one.n
                config = replace(
                    form, subgroups=subgroups, strips=strips, keys=keys, depths=depths, width=width
                )
                fits = (
                    16 * config.shared_vec4s <= device.shared_bytes
                    and subgroups * lanes <= device.max_threads
                )
                if form.is_usable and fits and config.registers(lanes) <= most:
                    yield config
                    break
