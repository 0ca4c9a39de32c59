"""Flash attention on cooperative matrices whose layouts are known, so that the scores stay in registers.

Each subgroup keeps its queries and its part of the result. Only keys and values pass through shared memory.
Where a lane holds a column of an accumulator, as on AMD, it computes the transposed product.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from pumice.ir import DType, Size, Value
from pumice.ir.ops import Attention
from pumice.ir.symbolic import hint
from pumice.kernels.attention.base import AttentionAlgorithm, has_fixed_widths, typical_sizes
from pumice.kernels.attention.block_mask import SIDE
from pumice.kernels.attention.blocks import KeyLoop, QueryBlock, query_blocks
from pumice.kernels.attention.register_config import RegisterConfig, register_configs
from pumice.kernels.attention.scores import max_of, normalizer, powers, scaled
from pumice.kernels.attention.strips import Strips
from pumice.kernels.attention.tiled import is_better_unfused
from pumice.kernels.fragments import Elements
from pumice.kernels.matmul.heuristics import matrix_shapes
from pumice.kernels.operands import Loader, Storer
from pumice.kernels.registry import Problem, algorithm
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.spirv import (
    F32,
    Capabilities,
    Handle,
    Position,
    Register,
    any_lane,
)

_MOST_RISE = 5
"""A weight may reach e to this power, which half holds with room to spare."""
_ROOMY_REGISTERS = 180


@algorithm(Attention)
class FlashInRegisters(AttentionAlgorithm[RegisterConfig]):
    def supports(self, value: Value, device: Capabilities) -> bool:
        """Only where another fused algorithm does, since the layouts may turn out to be of no use."""
        has_matrices = matrix_shapes(device, value.operands[0].dtype)
        if not (has_fixed_widths(value) and has_matrices) or value.shape[-2] == 1:
            return False
        return (
            device.many_registers and device.loop_iterations is None and not is_better_unfused(value, device)
        )

    def priority(self, value: Value) -> int:
        return 3

    def wants_fragment_layouts(self, value: Value, device: Capabilities) -> bool:
        return True

    def configs(self, problem: Problem[Attention], device: Capabilities) -> Iterator[RegisterConfig]:
        query = problem.value.operands[0]
        is_plain = len(problem.value.operands) == 3 and not (problem.op.causal or problem.op.cap)
        is_static = all(isinstance(size, int) for x in problem.value.operands for size in x.shape)
        widths = [hint(query.shape[-1])], hint(problem.value.shape[-1])
        every = register_configs(query.dtype, *widths, device, is_plain and is_static)
        return (x for x in every if x.keys <= SIDE or not problem.op.has_block_mask)  # more would skip less

    def cost(self, problem: Problem[Attention], config: RegisterConfig, device: Capabilities) -> float:
        return config.nanoseconds(typical_sizes(problem, device), hint(problem.value.shape[-1]), device)

    def emit(self, k: TensorKernel, problem: Problem[Attention], config: RegisterConfig) -> None:
        workgroup = _Workgroup(k, problem.op, config, problem.operands)
        workgroup.attend()
        workgroup.store_results(problem.store)


class _Softmax:
    """The state of one strip's online softmax. As in FlashAttention-4, it is rescaled only when it must be.

    So a row's weights are relative to a reference that may lie a little below its maximum.
    """

    def __init__(self, strips: Strips) -> None:
        self._strips, k, config = strips, strips.k, strips.config
        self.references = {row: k.variable(k.constant(F32, -math.inf)) for row in config.accumulator.rows}
        self.sums = {row: k.variable(k.constant(F32, 0)) for row in self.references}
        """Each lane's own part, until the end."""
        self.acc = [k.variable(strips.matrices.zeros()) for _ in range(config.width // config.fragment.n)]

    def is_outgrown(self, scores: Elements, scale: float) -> Register:
        """Whether one of this lane's scores is so far above its row's reference that that must rise."""
        rises = (self._own_max(scores, row) - reference.get() for row, reference in self.references.items())
        return reduce(max_of, rises) > _MOST_RISE / scale

    def rescale(self, scores: Elements, scale: float) -> None:
        """Raises the references to the rows' maxima."""
        strips, corrections = self._strips, {}
        for row, reference in self.references.items():
            old_max = reference.get()
            reference.set(row_max := strips.over_row(max_of(self._own_max(scores, row), old_max), max_of))
            (corrections[row],) = powers([old_max], row_max, scale)
            self.sums[row].set(self.sums[row].get() * corrections[row])
        for acc in self.acc:
            acc.set(strips.matrices.make_accumulator(list(self.scaled(acc.get(), corrections).values())))

    def add(self, scores: Elements, scale: float) -> list[Handle]:
        """The block's probabilities, as operands."""
        probabilities = dict[Position, Register]()
        for row, reference in self.references.items():
            own = {at: x for at, x in scores.items() if at[0] == row}
            weights = powers(list(own.values()), reference.get(), scale)
            self.sums[row].set(reduce(Register.__add__, weights, self.sums[row].get()))
            probabilities.update(zip(own, weights, strict=True))
        return self._strips.as_operands(probabilities)

    @staticmethod
    def _own_max(scores: Elements, row: int) -> Register:
        return reduce(max_of, (x for at, x in scores.items() if at[0] == row))

    def scaled(self, fragment: Handle, factors: Mapping[int, Register]) -> Elements:
        return {at: x * factors[at[0]] for at, x in self._strips.elements([fragment]).items()}


class _Workgroup:
    def __init__(
        self, k: TensorKernel, op: Attention, config: RegisterConfig, operands: Sequence[Loader]
    ) -> None:
        self.k, self.config, (self.query, key, value) = k, config, operands[:3]
        parts, threads = config.parts(hint(value.shape[-1])), config.subgroups * (k.device.subgroup_size or 1)
        group, _ = k.launch(query_blocks(self.query, config.rows) * parts, threads, subgroups=True)
        self.first_column = group % parts * config.width
        self.late_scale = op.scale if _can_scale_late(op, operands) else 1
        op = replace(op, scale=op.scale / self.late_scale)
        self.strips = Strips(
            k, config, lambda: QueryBlock(k, op, operands, group // parts, (config.rows, config.keys))
        )
        self.block, self.softmaxes = self.strips.block, [_Softmax(self.strips) for _ in range(config.strips)]
        self.keys = self.strips.add_tile(key, (config.keys, config.depths[0]), -1)
        self.values = self.strips.add_tile(value, (config.width, config.keys), -2)

    def attend(self) -> None:
        strips, loop = self.strips, KeyLoop(self.block, self._load_global)
        queries = strips.load(self.query, self.config.depths[0])
        with loop.each() as first_key:
            self._prefetch_masks(first_key)
            strips.store_tiles()
            loop.prefetch()
            scores = list(
                zip(self.softmaxes, self._scores(strips.dots(queries, self.keys), first_key), strict=True)
            )
            outgrown = reduce(Register.__or__, (x.is_outgrown(own, self.late_scale) for x, own in scores))
            with self.k.when(any_lane(self.k, outgrown)):
                for softmax, own in scores:
                    softmax.rescale(own, self.late_scale)
            probabilities = [x.add(own, self.late_scale) for x, own in scores]
            results = [[acc.get() for acc in x.acc] for x in self.softmaxes]
            for softmax, row in zip(
                self.softmaxes, strips.multiply(probabilities, self.values, results), strict=True
            ):
                for acc, result in zip(softmax.acc, row, strict=True):
                    acc.set(result)

    def _load_global(self, first_key: Size) -> None:
        self.keys.load_global(self.block.batch, first_key, 0)
        self.values.load_global(self.block.batch, self.first_column, first_key)

    def _prefetch_masks(self, first_key: Size) -> None:
        """Where every block reads them, and there are registers to spare."""
        k, block, config = self.k, self.block, self.config
        if block.block_mask is not None or config.registers(k.subgroup_size or 1) > _ROOMY_REGISTERS:
            return
        layout, (first_row, *_) = config.accumulator, self.strips.first_rows
        firsts = range(0, config.keys, config.fragment.n)
        own = [(row, first + column) for row, column in layout.positions for first in firsts]
        with k.loads_only():
            for positions, row, column in self.strips.runs(own, first_row):
                block.entries(block.score_operands, len(positions), row, first_key + column)

    def _scores(self, dots: Sequence[Elements], first_key: Size) -> list[Elements]:
        """Most blocks lie at no edge, and branch around the masking."""
        block, first_rows, order = self.block, self.strips.first_rows, sorted(dots[0])

        def masked() -> list[Register]:
            return [
                score
                for first_row, own in zip(first_rows, dots, strict=True)
                for positions, row, column in self.strips.runs(own, first_row)
                for score in block.scores([own[x] for x in positions], row, first_key + column)
            ]

        scores = [scaled(own[position], block.op.scale) for own in dots for position in order]
        needed = block.needs_masking(first_key, first_rows[0])
        if needed is None or needed.literal is None:
            scores = self.k.choose(needed, masked, scores)
        return [dict(zip(order, scores[at:], strict=False)) for at in range(0, len(scores), len(order))]

    def store_results(self, store: Storer) -> None:
        for first_row, softmax in zip(self.strips.first_rows, self.softmaxes, strict=True):
            sums = {row: self.strips.over_row(x.get(), Register.__add__) for row, x in softmax.sums.items()}
            factors = {
                row: normalizer(
                    self.block.op, x, softmax.references[row].get(), self.block.sink(), self.late_scale
                )
                for row, x in sums.items()
            }
            for at, acc in enumerate(softmax.acc):
                first = self.first_column + at * self.config.fragment.n
                self.strips.store(store, softmax.scaled(acc.get(), factors), first_row, first)


def _can_scale_late(op: Attention, operands: Sequence[Loader]) -> bool:
    """Whether the exponential may apply the scale, which saves a multiplication for each score."""
    mask = op.split(operands)[3]
    is_plain = not (op.cap or op.score_mods) and (mask is None or mask.type.dtype is DType.BOOL)
    return is_plain and 2.0**-64 < op.scale < 2.0**64
