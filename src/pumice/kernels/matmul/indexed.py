"""Matmuls with matrices that positions choose. Only those are read, and they are read where they lie.

A few vectors are a GEMV each. Many are first sorted by position into tiles, which makes a grouped GEMM.
"""

from pumice.ir import DType, Index, Scalar, Shape, Size, Value, build, fill, ops
from pumice.ir.graph import behind_views
from pumice.ir.indexing import axes, row_major
from pumice.ir.size_classes import likely_at_most
from pumice.ir.symbolic import ceil_div, hint, minimum
from pumice.kernels.matmul.gemm import GemmAlgorithm
from pumice.kernels.matmul.gemv import GemvAlgorithm
from pumice.kernels.matmul.problem import Gemm, GemmOperand
from pumice.kernels.reduce import power_of_two
from pumice.kernels.registry import Layouts, Problem, Stage, algorithm, expands
from pumice.kernels.scatter import look_up
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.spirv import U32, Capabilities, Glsl, Register

_FEW_VECTORS = 8
_LEAST_TILE, _MOST_TILE = 32, 128


@algorithm(ops.IndexedMatmul)
class IndexedGemv(GemvAlgorithm[ops.IndexedMatmul]):
    def supports(self, value: Value, device: Capabilities) -> bool:
        return value.op == ops.IndexedMatmul(grouped=False)

    def layouts(self, value: Value) -> Layouts:
        return _layouts(value)

    def can_pair(self, value: Value) -> bool:
        return True

    def batches(self, value: Value) -> Shape:
        return value.shape[:-1]

    def matrix(
        self, k: TensorKernel, problem: Problem[ops.IndexedMatmul], value: Value, batch: Index
    ) -> Index:
        _, matrices, positions = value.operands
        lookup = ops.Gather((None,), wraps=False)
        return look_up(k, lookup, [problem.loader(positions)], batch, matrices.shape[:1])[1]


@algorithm(ops.IndexedMatmul)
class GroupedGemm(GemmAlgorithm[ops.IndexedMatmul]):
    def supports(self, value: Value, device: Capabilities) -> bool:
        return value.op == ops.IndexedMatmul(grouped=True)

    def layouts(self, value: Value) -> Layouts:
        return _layouts(value)

    def gemm(self, problem: Problem[ops.IndexedMatmul]) -> Gemm:
        a, b, positions = problem.operands
        (tiles, m, length), (count, _, n) = a.shape, b.shape

        def chosen(tile: Size) -> Register:
            return positions((tile, 0), 1)[0].bitcast(U32)

        def in_b(k: TensorKernel, tile: Size, column: Size, position: Size) -> tuple[None, Index]:
            return None, (k.bind(chosen(tile).call(Glsl.UMin, k.integer(count - 1)), count), position, column)

        a_k_major, b_k_major = a.is_faster(-1, than=-2), b.is_faster(-2, than=-1)
        return Gemm(
            tiles,
            m,
            n,
            length,
            GemmOperand(a, lambda _, *at: (None, at), a_k_major, length if a_k_major else m),
            GemmOperand(b, in_b, b_k_major, length if b_k_major else n),
            problem.store,
            lambda *at: at,
            lambda k, tile, _: chosen(tile) < k.integer(count),
        )


def _layouts(matmul: Value) -> Layouts:
    """A weight is prepacked K-major, even if the matrices are only a slice of it."""
    matrices, result = matmul.operands[1], row_major(matmul.rank)
    index = matrices.op.index if isinstance(matrices.op, ops.View) else axes(matrices.shape)
    weight, inner = behind_views(matrices), axes(matrices.shape)[1]
    is_weight = isinstance(weight.op, ops.Constant) and weight in (matrices, *matrices.operands)
    if not is_weight or inner not in index:
        return Layouts(result)
    order = sorted(range(weight.rank), key=lambda axis: index[axis] == inner)
    return Layouts(result, viewed={1: tuple(order)})


@expands(ops.IndexedMatmul, Stage.UNFUSE)
def _group_by_position(matmul: Value, _device: Capabilities) -> Value:
    """Each matrix's vectors are padded to whole tiles. The tiles that no vector needs are skipped."""
    vectors, matrices, positions = matmul.operands
    (count, length, n), total = matrices.shape, positions.numel
    if likely_at_most(total, max(hint(count), _FEW_VECTORS)):
        return matmul
    height = min(max(power_of_two(ceil_div(total, count)), _LEAST_TILE), _MOST_TILE)
    tiles = (total + minimum(total, count) * (height - 1)) // height
    places, owners = _sorted_into_tiles(build.reshape(positions, [total]), count, tiles, height)
    sources = build.scatter(
        fill(0, DType.INT32, [tiles * height]), [places], build.iota([total], 0), distinct=True
    )
    sources = build.reshape(sources, (tiles, height, 1))
    slots = positions.shape[1]
    slot = fill(0, DType.INT32) if vectors.shape[1] == 1 else sources - sources / slots * slots
    tiled = build.gather(vectors, [sources / slots, slot, 2], (tiles, height, length))
    products = Value(
        ops.IndexedMatmul(grouped=True), [tiled, matrices, owners], matmul.dtype, (tiles, height, n)
    )
    rows = build.reshape(products, (tiles * height, n))
    return build.gather(rows, [build.reshape(places, (*positions.shape, 1)), 2], matmul.shape)


def _sorted_into_tiles(positions: Value, count: Size, tiles: Size, height: int) -> tuple[Value, Value]:
    """A counting sort. Gives each vector's place, and each tile's position, which is `count` for a spare."""
    (total,) = positions.shape
    matches = build.iota((count, total), 0, positions.dtype).eq(positions)
    so_far = build.scan(Scalar.ADD, matches.to(DType.INT32), 1)
    needed = build.reshape((build.narrow(so_far, 1, total - 1, 1) + (height - 1)) / height, [count])
    ends = build.scan(Scalar.ADD, needed, 0)
    first = build.gather((ends - needed) * height, [positions], [total])
    places = first + build.gather(so_far, [positions, 0], [total]) - 1
    return places, build.reduce(Scalar.ADD, (ends <= build.iota((tiles, count), 0)).to(DType.INT32), [1])
