"""Chooses how threads share a matrix-vector product."""

from pumice.ir import DType, Value, ops
from pumice.ir.graph import behind_views
from pumice.ir.symbolic import hint, product
from pumice.kernels.access import ACCESS_BYTES
from pumice.kernels.matmul.gemv import MOST_ROWS, GemvConfig
from pumice.kernels.reduce import power_of_two
from pumice.spirv import Capabilities

_THREADS = 256
_THREADS_PER_CORE = 768
"""Fewer would leave a core too few loads in flight."""


def has_few_rows(matmul: Value) -> bool:
    a, b = matmul.operands
    rows = product(a.shape[:-1])
    return b.rank == 2 and a.dtype.arithmetic is DType.FLOAT32 and isinstance(rows, int) and rows <= MOST_ROWS


def reads_weight_once(value: Value) -> bool:
    """Whether it is a matrix-vector product with a weight, which is packed to suit that."""
    if not (isinstance(value.op, ops.Matmul) and has_few_rows(value)):
        return False
    return (
        isinstance(behind_views(value.operands[1]).op, ops.Constant | ops.Dequantize) and value.shape[-1] != 1
    )


def sharings(matmul: Value, device: Capabilities) -> list[GemvConfig]:
    """The likeliest to be fastest first."""
    a, b = matmul.operands
    op, rows = behind_views(b).op, hint(product(a.shape[:-1]))
    bits = op.bits if isinstance(op, ops.Dequantize) else 8 * b.dtype.itemsize
    run = min(8 * ACCESS_BYTES // bits, 32 if rows <= 2 else 16)
    if device.software:
        return [GemvConfig(1, 1, run, 1, 32), GemvConfig(8, 2, run, 2, 32)]
    runs, threads = -(-hint(b.shape[0]) // run), device.reduction_threads(_THREADS)

    def sharing(columns: int, at_once: int) -> GemvConfig:
        team = min(max(power_of_two(runs // at_once + 1) // 2, min(power_of_two(runs), 8)), threads)
        return GemvConfig(team, columns, run, at_once, threads)

    # A second column shares the vector's loads, which matter once they outweigh those of the matrix.
    columns = 2 if bits < 16 or rows > 1 else 1
    threads_wanted = device.cores * (_THREADS_PER_CORE if bits < 16 else 8 * _THREADS_PER_CORE)
    least, most = (2, 4) if bits >= 16 else (1, bits // 2)
    at_once = min(
        max(power_of_two(runs * hint(b.shape[1]) // (columns * threads_wanted) + 1) // 2, least), most
    )
    others = [(1, 2), (1, 4), (2, 1), (2, 2), (2, 4), (4, 1), (4, 2)]
    return [sharing(*shape) for shape in dict.fromkeys([(columns, at_once), *others])]
