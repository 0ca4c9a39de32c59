"""Indexing with masks, whose result's size depends on the data."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from pumice.pytorch.device.operators import Operator
from pumice.pytorch.translate.decompositions.selecting import MASKS, as_positions, has_masks


def taking_masks(operator: Any) -> Callable[..., Any]:
    """`index` or a form of `index_put`, with its masks turned into positions."""
    run = Operator(operator)

    def call(x: Tensor, indices: Sequence[Tensor | None], *rest: Any) -> Any:
        if has_masks(x, indices):
            given = [index for index in indices if index is not None]
            _check_masks(x, indices)
            if not (rest and len(given) == 1 and rest[0].numel() == 1):  # else a kernel fills where it is set
                indices = as_positions(indices)
        return run(x, indices, *rest)

    return call


def _check_masks(x: Tensor, indices: Sequence[Tensor | None]) -> None:
    axis = 0
    for index in indices:
        if index is None or index.dtype not in MASKS:
            axis += 1
            continue
        if index.shape != x.shape[axis : axis + index.dim()]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed tensor "
                f"{list(x.shape)} at index {axis}"
            )
        axis += index.dim()
