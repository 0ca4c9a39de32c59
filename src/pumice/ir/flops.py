"""The floating-point operations in a primitive's matmuls, for profiles and for time estimates."""

from pumice.ir import ops
from pumice.ir.symbolic import Size, product
from pumice.ir.value import Value


def flops(value: Value) -> Size:
    match value.op:
        case ops.Matmul() | ops.IndexedMatmul():
            return 2 * value.numel * value.operands[0].shape[-1]
        case ops.Conv(input_dilation=apart):
            x, weight = value.operands[:2]
            return 2 * x.shape[0] * product(value.shape[1:]) * product(weight.shape[1:]) // product(apart)
        case ops.PartialAttention():
            query, key, values = value.operands[:3]
            return 2 * product(query.shape[:-1]) * (query.shape[-1] + values.shape[-1]) * key.shape[-2]
        case ops.Attention():
            return 2 * (value.numel + value.operands[0].numel) * value.operands[1].shape[-2]
        case ops.AttentionPass():
            pairs, _, summed = value.op.split(value.operands)
            row_elements = sum(a.numel for a, _ in pairs) + (0 if summed is None else value.numel)
            return 2 * row_elements * value.operands[1].shape[-2]
    return 0
