"""Operators whose result's size depends on the data. Only that size goes to the host."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pumice.pytorch.device.operators import Operator
from pumice.pytorch.translate.registry import aten

_MASKS = (torch.bool, torch.uint8)
_repeat_interleave = Operator(aten.repeat_interleave.Tensor)


def nonzero(x: Tensor) -> Tensor:
    chosen = x.bool()
    count = int(chosen.sum()) if x.numel() else 0
    if not (count and x.dim()):
        return x.new_empty((count, x.dim()), dtype=torch.int64)
    return torch.nonzero_static(chosen, size=count)


def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype is not torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1).index_select(0, nonzero(mask.reshape(-1))[:, 0])


def taking_masks(operator: Any) -> Callable[..., Any]:
    """`index` or a form of `index_put`, with its masks turned into positions."""
    run = Operator(operator)

    def call(x: Tensor, indices: Sequence[Tensor | None], *rest: Any) -> Any:
        given = [index for index in indices if index is not None]
        if any(index.dtype in _MASKS for index in given):
            _check_masks(x, indices)
            if not (rest and len(given) == 1 and rest[0].numel() == 1):  # else a kernel fills where it is set
                indices = [position for index in indices for position in _positions(index)]
        return run(x, indices, *rest)

    return call


def _positions(index: Tensor | None) -> Sequence[Tensor | None]:
    return [index] if index is None or index.dtype not in _MASKS else index.nonzero().unbind(1)


def _check_masks(x: Tensor, indices: Sequence[Tensor | None]) -> None:
    axis = 0
    for index in indices:
        if index is None or index.dtype not in _MASKS:
            axis += 1
            continue
        if index.shape != x.shape[axis : axis + index.dim()]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed tensor "
                f"{list(x.shape)} at index {axis}"
            )
        axis += index.dim()


def repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Any:
    if output_size is None and repeats.dim() == 1 and not repeats.is_floating_point():
        least, output_size = torch.stack([repeats.min(), repeats.sum()]).tolist() if len(repeats) else (0, 0)
        if least < 0:
            raise RuntimeError("repeats can not be negative")
    return _repeat_interleave(repeats, output_size=output_size)
