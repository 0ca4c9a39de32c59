"""Tells PyTorch about the device, and which function runs each operator."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pumice.eager import copying, hooks, memory, recurrent, seeds, special, vk
from pumice.eager.operators import Operator
from pumice.frontend.registry import aten
from pumice.frontend.tensors import TORCH_DTYPES
from pumice.ir import DType
from pumice.lowering.strided_copy import row_major_strides
from pumice.program import bridge
from pumice.vulkan import Allocation, Device

_ON_METADATA = (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.is_set_to.default,
    aten.set_.source_Tensor,
    aten.set_.source_Storage_storage_offset,
)
_ALSO_WHOLE = (
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.embedding.default,
    aten.constant_pad_nd.default,
    aten.repeat.default,
    aten.cummax.default,
    aten.cummin.default,
    aten.logcumsumexp.default,
    aten.native_group_norm.default,
    aten.add.Scalar,
    aten.add_.Scalar,
    aten.sub.Scalar,
    aten.sub_.Scalar,
    aten.rsub.Scalar,
    aten.mul.Scalar,
    aten.mul_.Scalar,
    aten.div.Scalar,
    aten.div_.Scalar,
    aten.index_put.default,
    aten.index_put_.default,
)
"""PyTorch would build these from several others."""
_SERIALIZATION_PRIORITY = 5


def register() -> None:
    hooks.claim(vk)
    own: dict[Any, Any] = {operator: hooks.on_metadata(operator) for operator in _ON_METADATA}
    own |= {
        aten.empty.memory_format: special.empty,
        aten.empty_strided.default: special.empty_strided,
        aten.resize_.default: special.resize_,
        aten.set_.default: lambda tensor: special.set_to_storage(tensor, memory.new_storage(0)),
        aten.set_.source_Storage: special.set_to_storage,
        aten.equal.default: special.equal,
        aten.native_batch_norm.default: special.batch_norm,
        aten.scaled_dot_product_attention.default: special.attention,
        aten.copy_.default: copying.copy_,
        aten._copy_from.default: lambda source, target, *_: copying.copy_(target, source),
        aten.clone.default: copying.clone,
        aten._to_copy.default: copying.to_copy,
        aten._local_scalar_dense.default: copying.item,
    }
    for operator in dict.fromkeys([*own, *_ALSO_WHOLE, *hooks.computing_operators()]):
        hooks.implement(operator, own.get(operator) or Operator(operator))
    hooks.implement(aten.scaled_dot_product_attention.default, special.attention, "AutogradPrivateUse1")
    for key in "PrivateUse1", "AutogradPrivateUse1":
        hooks.implement(aten._thnn_fused_lstm_cell.default, recurrent.lstm_cell, key)
        hooks.implement(aten._thnn_fused_gru_cell.default, recurrent.gru_cell, key)
    hooks.implement_the_rest(lambda operator, *args, **kwargs: _other(operator)(*args, **kwargs))
    hooks.mend(memory.new_storage, vk.synchronize)
    hooks.include_generator(vk.get_rng_state, vk.set_rng_state)
    torch.serialization.register_package(_SERIALIZATION_PRIORITY, _location, _restored)
    bridge.connect(_Bridge())


@cache
def _other(operator: Any) -> Operator:
    return Operator(operator)


def _location(storage: Any) -> str | None:
    return "vk:0" if storage.device.type == hooks.NAME else None


def _restored(storage: Any, location: str) -> Any:
    return (
        memory.new_storage(storage.nbytes()).copy_(storage)
        if location.partition(":")[0] == hooks.NAME
        else None
    )


class _Bridge:
    """Lets compiled programs take and give "vk" tensors."""

    def device(self) -> Device:
        return memory.device()

    def memory_of(self, tensor: Tensor) -> tuple[Allocation, object]:
        tensor = tensor.detach().resolve_neg()
        if not tensor.is_contiguous() or tensor.data_ptr() % 16:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        start = int(tensor.storage_offset()) * tensor.itemsize
        return memory.memory_of(tensor).part(start, tensor.nbytes), tensor

    def tensor_over(self, held: Allocation, dtype: DType, shape: tuple[int, ...]) -> Tensor:
        storage = hooks.storage_over(memory.Buffer(held), held.size)
        return hooks.tensor_over(
            storage, 0, shape, row_major_strides([max(x, 1) for x in shape]), TORCH_DTYPES[dtype]
        )

    def next_seed(self) -> Tensor:
        return torch.frombuffer(bytearray(seeds.next_seed()), dtype=torch.int32).to(hooks.NAME)

    def seeding_cpu(self) -> AbstractContextManager[None]:
        return seeds.on_cpu()
