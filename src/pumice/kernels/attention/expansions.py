"""Attention that becomes several kernels."""

from pumice.ir import Value, ops
from pumice.kernels.attention.block_mask import with_block_mask
from pumice.kernels.attention.split_keys import with_split_keys
from pumice.kernels.registry import Stage, expands
from pumice.spirv import Capabilities


@expands(ops.Attention, Stage.SPLIT)
def _split(attention: Value, device: Capabilities) -> Value:
    return (with_split_keys if attention.shape[-2] == 1 else with_block_mask)(attention, device)
