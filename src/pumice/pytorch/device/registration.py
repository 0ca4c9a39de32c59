"""Tells PyTorch about the device, and which function runs each operator."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch

from pumice.pytorch.compat import hooks
from pumice.pytorch.compat.dispatcher import sees_lazy_views
from pumice.pytorch.device import (
    accelerator,
    attention,
    autocast,
    copying,
    foreach,
    indices,
    memory,
    optimizing,
    recurrent,
    seeds,
    selecting,
    sparse,
    special,
    vk,
)
from pumice.pytorch.device.operators import Operator
from pumice.pytorch.translate.decompositions import DECOMPOSITIONS
from pumice.pytorch.translate.decompositions.registry import Decomposition
from pumice.pytorch.translate.registry import aten, is_random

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
    aten.abs.default,
    aten.abs_.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
    aten.eye.m,
    aten.isinf.default,
    aten.randint.low,
    aten.add.Scalar,
    aten.add_.Scalar,
    aten.sub.Scalar,
    aten.sub_.Scalar,
    aten.rsub.Scalar,
    aten.mul.Scalar,
    aten.mul_.Scalar,
    aten.div.Scalar,
    aten.div_.Scalar,
    aten._linalg_det.default,
    aten._linalg_slogdet.default,
    aten.linalg_lstsq.default,
    aten.linalg_pinv.atol_rtol_tensor,
    aten.complex.default,
    aten.polar.default,
    aten._conj_physical.default,
    aten.masked_scatter_backward.default,
    aten.cholesky_solve.default,
    aten.mode.default,
    aten.ldexp.Tensor,
    aten.kaiser_window.default,
    aten.kaiser_window.periodic,
    aten.kaiser_window.beta,
)
"""PyTorch would build these from several others."""
_COMPOSITES = (
    aten.linear.default,
    aten.matmul.default,
    aten.layer_norm.default,
    aten.group_norm.default,
    aten.rms_norm.default,
)
"""Whole too, unless autograd needs their parts."""
_INTO_OUTS = (
    aten.native_batch_norm.out,
    aten._native_batch_norm_legit.out,
    aten._native_batch_norm_legit.no_stats_out,
    aten._linalg_det.result,
    aten._linalg_slogdet.sign,
    aten.mode.values,
    aten.ldexp.out,
    aten.nonzero.out,
)
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)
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
        aten.copy_.default: copying.copy_,
        aten._copy_from.default: lambda source, target, *_: copying.copy_(target, source),
        aten.clone.default: copying.clone,
        aten._to_copy.default: copying.to_copy,
        aten._local_scalar_dense.default: copying.item,
        aten.record_stream.default: lambda *_: None,
        # Else TransformerEncoder would make nested tensors.
        aten._nested_tensor_from_mask_left_aligned.default: lambda *_: False,
        aten.histc.default: special.histc,
    }
    own |= {operator: special.into_outs(operator.overloadpacket) for operator in _INTO_OUTS}
    own |= {operator: selecting.taking_masks(operator) for operator in _INDEXING}
    own[aten._index_put_impl_.default] = lambda *args: own[aten.index_put_.default](*args[:4])
    own[getattr(aten.random_, "from")] = own[aten.random_.default] = seeds.taking_generators(special.random_)
    own[aten.random_.to] = seeds.taking_generators(
        lambda x, high, **named: special.random_(x, 0, high, **named)
    )
    own[aten.randperm.generator_out] = seeds.taking_generators(special.randperm)
    own.update([*foreach.kernels(), *optimizing.kernels()])
    for operator in dict.fromkeys([*own, *_ALSO_WHOLE, *hooks.computing_operators()]):
        hooks.implement(operator, own.get(operator) or _compiled(operator))
    for operator in _COMPOSITES:
        hooks.implement_composite(operator, _compiled(operator), operator.decompose)
    hooks.implement_composite(
        aten.scaled_dot_product_attention.default, attention.without_autograd, attention.with_autograd
    )
    for key in "PrivateUse1", "AutogradPrivateUse1":
        hooks.implement(aten._thnn_fused_lstm_cell.default, recurrent.lstm_cell, key)
        hooks.implement(aten._thnn_fused_gru_cell.default, recurrent.gru_cell, key)
    hooks.implement_the_rest(lambda operator, *args, **kwargs: _compiled(operator)(*args, **kwargs))
    hooks.mend(memory.new_storage)
    hooks.compile_by_default("pumice")
    accelerator.register()
    autocast.register()
    sparse.register()
    if torch.distributed.is_available():  # some builds have none of it
        from pumice.pytorch.device import distributed

        distributed.register()
    hooks.include_generator(vk.get_rng_state, vk.set_rng_state)
    torch.serialization.register_package(_SERIALIZATION_PRIORITY, _location, restored)


@cache
def _compiled(operator: Any) -> Callable[..., Any]:
    run: Callable[..., Any] = Operator(operator)
    if (found := DECOMPOSITIONS.get(str(operator))) and found.is_eager:
        return partial(_decomposed, found, run)
    if sees_lazy_views(operator):
        run = copying.resolving_views(operator, run)
    return seeds.taking_generators(run) if is_random(operator) else run


def _decomposed(found: Decomposition, otherwise: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (found.function if found.applies(*args) else otherwise)(*args, **kwargs)


def _location(storage: Any) -> str | None:
    return "vk:0" if storage.device.type == hooks.NAME else None


def restored(storage: Any, location: str) -> Any:
    if location.partition(":")[0] != hooks.NAME:
        return None
    with suppress(RuntimeError):  # a checkpoint from another GPU still loads
        indices.admit(torch.device(location))
    return memory.new_storage(storage.nbytes()).copy_(storage)
