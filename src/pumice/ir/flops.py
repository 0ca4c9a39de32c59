"""The floating-point operations in a primitive's matmuls, for profiles and for time estimates."""

from pumice.ir import ops
from pumice.ir.symbolic import Size, product
from pumice.ir.value import Value


def flops(value: Value) -> Size:
    match value.op:
        case ops.Matmul():
            return 2 * value.numel * value.operands[0].shape[-1]
        case ops.Conv():
            return 2 * value.numel * product(value.operands[1].shape[1:])
        case ops.Attention():
            return 2 * (value.numel + value.operands[0].numel) * value.operands[1].shape[-2]
    return 0
