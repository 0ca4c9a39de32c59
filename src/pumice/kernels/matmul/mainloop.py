"""GEMM main loop: one workgroup's tile, with software-pipelined loads along K."""

from collections.abc import Callable

from pumice.ir import Size
from pumice.ir.symbolic import at_most, ceil_div
from pumice.kernels.matmul.config import GemmConfig
from pumice.kernels.matmul.epilogue import Epilogue
from pumice.kernels.matmul.from_registers import RegisterEpilogue
from pumice.kernels.matmul.grid import launch_tiles
from pumice.kernels.matmul.problem import Gemm, GemmOperand
from pumice.kernels.matmul.tile import PrefetchedTile, Tile, TransposedRuns, TransposedTile
from pumice.kernels.matmul.workers import SubgroupWorker, ThreadWorker
from pumice.kernels.tensor_kernel import Condition, TensorKernel, all_of
from pumice.spirv import VEC4, Shared


def emit_gemm(k: TensorKernel, gemm: Gemm, config: GemmConfig) -> None:
    if config.from_registers:
        _emit_from_registers(k, gemm, config)
        return
    workgroup = _Workgroup(k, gemm, config)
    epilogue = Epilogue(
        k, gemm, workgroup.worker, workgroup.shared, (workgroup.batch, workgroup.row, workgroup.column)
    )
    epilogue.prefetch_if_few()
    workgroup.accumulate()
    epilogue.store()


def _emit_from_registers(k: TensorKernel, gemm: Gemm, config: GemmConfig) -> None:
    layout = dict(k.device.fragment_layouts)[config.fragment].accumulator
    epilogue = RegisterEpilogue(k, gemm, layout, config.fragments[1])
    workgroup = _Workgroup(k, gemm, config, epilogue)
    worker = workgroup.worker
    assert isinstance(worker, SubgroupWorker)
    rows = tuple(workgroup.row + x for x in worker.rows)
    columns = tuple(workgroup.column + x for x in worker.columns)
    epilogue.prefetch_if_few(workgroup.batch, rows, columns)
    workgroup.accumulate()
    acc = [[x.get() for x in line] for line in worker.acc]
    epilogue.store(worker.matrices, acc, workgroup.batch, rows, columns)


class _Workgroup:
    def __init__(
        self, k: TensorKernel, gemm: Gemm, config: GemmConfig, epilogue: RegisterEpilogue | None = None
    ) -> None:
        self.k, self.gemm, self.config = k, gemm, config
        group, reorder = (epilogue.group, epilogue.column_of) if epilogue else (1, None)
        self.batch, self.row, self.column = launch_tiles(k, gemm, config)
        self.worker = SubgroupWorker(k, config, group) if config.matrix else ThreadWorker(k, config)
        self.shared = Shared(k, VEC4, config.shared_vec4s(gemm))
        self.tiles = [
            self._tile(gemm.a, config.block_m, gemm.m),
            self._tile(gemm.b, config.block_n, gemm.n, reorder),
        ]
        self.steps = ceil_div(gemm.k, config.block_k)
        # Each step's loads are issued `prefetch` steps early, and wait in these registers.
        self.registers = [list(map(PrefetchedTile, self.tiles)) for _ in range(config.prefetch)]
        for slot in range(config.prefetch):
            self._load_global(slot, slot)

    def accumulate(self) -> None:
        is_overlapped = self.config.overlapped and not at_most(self.steps, self.config.prefetch)
        if is_overlapped:
            self._store_shared(0, 0)
            self.k.barrier()
        k, stages = self.k, self.config.prefetch
        for iteration in k.each(ceil_div(self.steps, stages), unroll=0 if is_overlapped else 1):
            for slot in range(stages):
                step = iteration * stages + slot
                with k.when(all_of(k.guard(step, self.steps)[0], self._has_terms(step))):
                    (self._overlapped_step if is_overlapped else self._step)(slot, step)

    def _tile(
        self, operand: GemmOperand, outer: int, size: Size, reorder: Callable[[Size], Size] | None = None
    ) -> Tile:
        k, config = self.k, self.config
        shape, extent = (outer, config.block_k), (size, self.gemm.k)
        run = config.run(outer, k.device) if operand.is_decoded else None
        if config.turns(operand, outer):
            return (TransposedRuns if run else TransposedTile)(k, operand, shape, extent, run)
        return Tile(k, operand, shape, extent, config.shared_dtype, config.matrix is not None, reorder, run)

    def _step(self, slot: int, step: Size) -> None:
        self._store_shared(slot, step)
        self.k.barrier()
        if self.gemm.b.is_decoded:
            self._multiply_then_decode(slot, step)
        else:
            self._load_global(slot, step + self.config.prefetch)
            self.worker.multiply(*self._tiles_of(step))

    def _multiply_then_decode(self, slot: int, step: Size) -> None:
        """Decoding needs what was loaded, so it would wait for memory before the multiplying had begun."""
        k, (a, b) = self.k, self.registers[slot]
        position = k.clamp(step + self.config.prefetch, self.steps) * self.config.block_k
        a.load_global(self.batch, self.row, position)
        b.tile.start_loads(self.batch, self.column, position)
        self.worker.multiply(*self._tiles_of(step))
        b.load_global(self.batch, self.column, position)

    def _overlapped_step(self, slot: int, step: Size) -> None:
        """It loads later tiles first, and stores the next ones to shared memory behind its last MMAs."""
        k, worker, stages = self.k, self.worker, self.config.prefetch
        assert isinstance(worker, SubgroupWorker)
        self._load_global(slot, k.clamp(step + stages, self.steps))
        fragments = worker.load(*self._tiles_of(step), worker.k_offsets[0])
        for k_offset in worker.k_offsets[1:]:
            fragments, earlier = worker.load(*self._tiles_of(step), k_offset), fragments
            worker.multiply_accumulate(earlier)
        self._store_shared((slot + 1) % stages, step + 1)
        worker.multiply_accumulate(fragments)
        k.barrier()

    def _has_terms(self, step: Size) -> Condition:
        return self.gemm.reaches(self.k, self.batch, step * self.config.block_k)

    def _load_global(self, slot: int, wanted: Size) -> None:
        if at_most(self.steps, wanted):
            return
        exists, step = self.k.guard(wanted, self.steps)
        with self.k.when(exists):
            for tile, first in zip(self.registers[slot], (self.row, self.column), strict=True):
                tile.load_global(self.batch, first, step * self.config.block_k)

    def _store_shared(self, slot: int, step: Size) -> None:
        if self.config.buffers == 1:
            self.k.barrier()
        _, _, a_start, _, b_start = self._tiles_of(step)
        for tile, start in zip(self.registers[slot], (a_start, b_start), strict=True):
            tile.store_shared(self.shared, start)

    def _tiles_of(self, step: Size) -> tuple[Shared, Tile, Size, Tile, Size]:
        """Both tiles, each with where it starts in shared memory during `step`."""
        first = step % self.config.buffers * self.config.operand_vec4s(self.gemm)
        return self.shared, self.tiles[0], first, self.tiles[1], first + self.tiles[0].length
