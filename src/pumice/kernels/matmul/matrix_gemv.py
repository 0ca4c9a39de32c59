"""GEMV of quantised weights on cooperative matrices, where arithmetic would keep it from memory's speed.

Each lane decodes a run of weights straight into fragments. A sum may be taken in any order, so it takes the
same run of each of A's rows. The product is transposed: a driver can then drop the fragments' unused columns.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias, cast

from pumice.ir import DType, Index, Shape, Size, Value, ops
from pumice.ir.graph import behind_views
from pumice.ir.indexing import broadcast_index, unflatten
from pumice.ir.symbolic import ceil_div, hint, product
from pumice.kernels.fragments import corner
from pumice.kernels.matmul.from_registers import holds_no_copies, renumbered, renumbering
from pumice.kernels.matmul.heuristics import matrix_shapes
from pumice.kernels.matmul.shared_row import SharedRow
from pumice.kernels.operands import Quantized
from pumice.kernels.quant.halves import decode_halves, start_loads
from pumice.kernels.reduce import power_of_two
from pumice.kernels.registry import Problem
from pumice.kernels.tensor_kernel import Condition, TensorKernel, all_of
from pumice.kernels.vectors import Vector, element
from pumice.spirv import F32, Capabilities, FragmentLayout, Handle, Matrices, MatrixShape, Register, Shared

_RUN, _MOST_ROWS = 32, 8
_LEAST_LANES = 4
"""That share a column of the weights. Fewer would each read a little of a different one."""
_SUBGROUPS = 8
_SUBGROUPS_PER_CORE = 12
"""Fewer would leave a core too few loads in flight."""
_OTHER_SHAPES = [(8, 8, _RUN, 2), (4, 4, _RUN, 4)]
"""That tuning tries."""

Place: TypeAlias = Callable[[Value, Index], Index]
"""Where a batch's matrix lies in the second operand of one of the core's values."""


@dataclass(frozen=True)
class MatrixGemvConfig:
    matrix: MatrixShape
    subgroups: int
    splits: int
    """The subgroups that share K between them."""
    run: int
    """The neighbouring weights that a lane takes at each step."""
    steps_in_flight: int
    fills_the_cores: bool
    """If not, a subgroup's columns make too few workgroups, and one or two rows are faster without."""


def may_use_matrices(value: Value, rows: int, device: Capabilities) -> bool:
    """Few GPUs have so much bandwidth for their arithmetic that one or two rows need them."""
    a, b = value.operands[:2]
    is_wanted = rows > 2 or device.slowness.memory <= device.slowness.arithmetic
    is_able = a.dtype is DType.FLOAT16 and bool(matrix_shapes(device, a.dtype)) and device.many_registers
    return is_wanted and is_able and isinstance(behind_views(b).op, ops.Dequantize) and not device.software


def matrix_configs(problem: Problem[Any], batches: Shape, device: Capabilities) -> list[MatrixGemvConfig]:
    """The likeliest to be fastest first."""
    matrix, matrices = (
        matrix_shapes(device, DType.FLOAT16)[0],
        [problem.loader(x.operands[1]) for x in problem.core],
    )
    layouts, (length, n) = dict(device.fragment_layouts).get(matrix), matrices[0].shape[-2:]
    formats = [x.source.format for x in matrices if isinstance(x.source, Quantized)]
    if layouts is None or len(formats) < len(matrices) or not all(x.is_faster(-2, than=-1) for x in matrices):
        return []
    b, lanes = layouts.b.transposed, matrix.k // len(layouts.a.columns)
    agree = renumbering(layouts.a, 1) == renumbering(b, 1) and holds_no_copies(layouts.accumulator)
    is_whole = isinstance(length, int) and length > 0 and length % (lanes * _RUN) == 0
    if not (agree and is_whole and matrix.n >= _MOST_ROWS and lanes >= _LEAST_LANES):
        return []
    blocks = hint(product(batches) * ceil_div(n, matrix.m))
    wanted = power_of_two(ceil_div(_SUBGROUPS_PER_CORE * device.cores, max(blocks, 1)))
    # In large blocks, weights that lie further apart share their bytes.
    run = 2 * _RUN if formats[0].block > _RUN and length % (2 * lanes * _RUN) == 0 else _RUN
    steps = hint(length) // (lanes * run)
    in_flight = 4 if run == _RUN else 2 if formats[0].bits <= 4 else 1
    least = _SUBGROUPS if in_flight == 2 and steps >= in_flight * _SUBGROUPS else 4
    splits = min(max(wanted, least), power_of_two(steps + 1) // 2, _SUBGROUPS)
    if in_flight > 1 and splits == _SUBGROUPS and steps >= 2 * _SUBGROUPS * in_flight:
        splits *= 2
    every = [(max(splits, 4), splits, run, in_flight), *_OTHER_SHAPES]
    most, fills = device.max_threads // (device.subgroup_size or 1), 2 * blocks >= 3 * device.cores
    return [MatrixGemvConfig(matrix, *x, fills) for x in dict.fromkeys(every) if x[0] <= most]


class MatrixGemv:
    """Each subgroup has one fragment's columns of each matrix, and a share of K."""

    def __init__(
        self, k: TensorKernel, problem: Problem[Any], config: MatrixGemvConfig, batches: Shape, rows: int
    ) -> None:
        """Where M is symbolic, `rows` is the most that it can be."""
        self._k, self._problem, self._config, self._rows = k, problem, config, rows
        self._layouts, lanes = dict(k.device.fragment_layouts)[config.matrix], k.device.subgroup_size or 1
        self._a, self._matrices = problem.operands[0], [problem.loader(x.operands[1]) for x in problem.core]
        length, self._n = self._matrices[0].shape[-2:]
        self._runs, self._row_shape = hint(length) // config.run, self._a.shape[len(batches) : -1]
        self._blocks, self._per_group = (
            (*batches, ceil_div(self._n, config.matrix.m)),
            config.subgroups // config.splits,
        )
        groups = ceil_div(product(self._blocks), self._per_group)
        self._group, self._thread = k.launch(groups, config.subgroups * lanes, subgroups=True)
        self._fragments, self._lane = Matrices(k, config.matrix), self._thread % lanes
        self._subgroup = k.bind(k.subgroup_index, config.subgroups)
        self._shared_row: SharedRow | None = None

    def emit(self, place: Place) -> None:
        for _, _, index in self._results():
            self._problem.store.prefetch(index)
        self._store(self._accumulate(place))

    def _accumulate(self, place: Place) -> list[Handle]:
        k, config, layout = self._k, self._config, self._layouts.a
        *batch, block = self._block(self._subgroup // config.splits)[1]
        down, across = corner(layout, self._lane)
        columns = [k.clamp(block * config.matrix.m + down + row, self._n) for row in layout.rows]
        places = [place(x, tuple(batch)) for x in self._problem.core]
        lanes = config.matrix.k // len(layout.columns)
        rank = renumbered(renumbering(layout, 1), across) // len(layout.columns)
        steps, sources = self._runs // lanes, [cast(Quantized, b.source) for b in self._matrices]
        in_flight = min(config.steps_in_flight, math.ceil(steps / config.splits))
        iterations = math.ceil(steps / (in_flight * config.splits))
        acc = [k.variable(self._fragments.zeros()) for _ in places]
        if iterations > 1:  # else it is made later, while the weights are on their way
            self._share_row()
        for iteration in k.each(iterations, unroll=1):
            firsts = ((iteration * in_flight + at) * config.splits for at in range(in_flight))
            own_steps = [first + self._subgroup % config.splits for first in firsts]
            runs = [k.clamp(step, steps) * lanes + rank for step in own_steps]
            for run, (source, at), column in itertools.product(
                runs, zip(sources, places, strict=True), columns
            ):
                start_loads(k, source, (*at, self._along_k(run), column))
            self._share_row()
            for step, run in zip(own_steps, runs, strict=True):
                with k.when(k.guard(step, steps)[0]):
                    rows = self._rows_of_a(tuple(batch), run)
                    for total, source, at in zip(acc, sources, places, strict=True):
                        weights = [decode_halves(k, source, (*at, self._along_k(run), x)) for x in columns]
                        total.set(self._multiply_add(rows, weights, total.get()))
        return [total.get() for total in acc]

    def _multiply_add(
        self, rows: Sequence[Vector], weights: Sequence[dict[int, Register]], total: Handle
    ) -> Handle:
        """A run's fragments, in the order in which its weights were decoded."""
        order, fragments, per_fragment = list(weights[0]), self._fragments, len(self._layouts.a.columns)
        for first in range(0, len(order), per_fragment):
            own = order[first : first + per_fragment]
            a, b = (
                _components(self._layouts.a, weights, own),
                _components(self._layouts.b.transposed, rows, own),
            )
            total = fragments.multiply_add(fragments.make_a(a), fragments.make_b(b), total)
        return total

    def _share_row(self) -> None:
        if self._problem.prologue and self._shared_row is None:
            self._shared_row = SharedRow(self._k, self._problem, self._thread, self._config.run)

    def _along_k(self, run: Size) -> Size:
        return run * self._config.run + element(self._config.run)

    def _rows_of_a(self, batch: Index, run: Size) -> list[Vector]:
        """The lane's run of each of its rows. Those past M repeat others."""
        layout, a = self._layouts.b.transposed, self._a
        if self._shared_row is not None:
            return [self._shared_row.vector(run)] * len(layout.rows)
        rows = ((corner(layout, self._lane)[0] + row) % power_of_two(self._rows) for row in layout.rows)
        indices = ((*batch, *self._row(row), self._along_k(run)) for row in rows)
        return [a(broadcast_index(index, a.shape), self._config.run) for index in indices]

    def _row(self, number: Size) -> Index:
        return unflatten(self._k.clamp(number, product(self._row_shape)), self._row_shape)

    def _block(self, number: Size) -> tuple[Condition, Index]:
        """Spare subgroups repeat the last one, because every thread must reach the barriers."""
        k, block, blocks = self._k, self._group * self._per_group + number, product(self._blocks)
        return k.guard(block, blocks)[0], unflatten(k.clamp(block, blocks), self._blocks)

    def _results(self) -> Iterator[tuple[Condition, Index, Index]]:
        """Those that this thread stores: each one's block, row and column in the workgroup, and its index."""
        k, shape = self._k, (self._per_group, self._rows, self._config.matrix.m)
        for first in range(0, hint(product(shape)), k.threads):
            number, row, at = own = unflatten(k.clamp(first + self._thread, product(shape)), shape)
            exists, (*batch, block) = self._block(number)
            column = block * shape[-1] + at
            bounds = (
                (first + self._thread, product(shape)),
                (row, product(self._row_shape)),
                (column, self._n),
            )
            inside = all_of(exists, *(k.guard(*x)[0] for x in bounds))
            yield inside, own, (*batch, *self._row(row), k.clamp(column, self._n))

    def _store(self, totals: Sequence[Handle]) -> None:
        """The subgroups' shares of K are added up through shared memory."""
        k, config, layout = self._k, self._config, self._layouts.accumulator.transposed
        shared = Shared(k, F32, len(totals) * config.subgroups * self._rows * config.matrix.m)

        def at(matrix: int, subgroup: Size, row: Size, column: Size) -> Register:
            return k.integer(
                ((matrix * config.subgroups + subgroup) * self._rows + row) * config.matrix.m + column
            )

        down, across = corner(layout, self._lane)
        for matrix, total in enumerate(totals):
            held = self._fragments.elements(total, layout.positions)
            for first in (x for x in layout.rows if x < self._rows):
                inside, row = k.guard(down + first, self._rows)
                with k.when(inside):
                    for column in layout.columns:
                        shared[at(matrix, self._subgroup, row, across + column)] = held[first, column]
        k.barrier()
        for inside, (block, token, place), index in self._results():
            with k.when(inside):
                subgroups = [block * config.splits + split for split in range(config.splits)]
                sums = [
                    reduce(Register.__add__, (shared[at(matrix, x, token, place)] for x in subgroups))
                    for matrix in range(len(totals))
                ]
                self._problem.pin(self._problem.value, sums[:1])  # of a pair, the storer takes the second
                self._problem.store(index, sums[-1:])


def _components(layout: FragmentLayout, rows: Sequence[Any], places: Sequence[int]) -> Vector:
    """Of a fragment whose columns in this lane are the elements at `places` in each of `rows`."""
    return [rows[layout.rows.index(row)][places[layout.columns.index(x)]] for row, x in layout.positions]
