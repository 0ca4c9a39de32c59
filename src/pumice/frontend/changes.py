"""Tells when a module's tensor has changed, without reading all of it."""

from collections.abc import Hashable
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from pumice.frontend.tensors import to_array

_SMALL_BYTES = 1 << 16
_SAMPLES = 256
_steps = WeakIdKeyDictionary()


def table_by_tensor() -> Any:
    """A dictionary whose entries go when their tensor does."""
    return WeakIdKeyDictionary()


def is_parameter(value: object) -> bool:
    return isinstance(value, torch.nn.Parameter)


def stamp(tensor: torch.Tensor) -> Hashable:
    """Differs after any change that PyTorch makes. Writes through `.data` or NumPy leave no trace."""
    _watch_optimizers()
    if tensor.is_inference():  # it has no version
        array = to_array(tensor)
        evidence: Hashable = array.flat[:: max(array.size // _SAMPLES, 1)].tobytes()
    elif not is_parameter(tensor) and tensor.nbytes <= _SMALL_BYTES:
        evidence = to_array(tensor).tobytes()  # batch norm updates its statistics without a new version
    else:
        evidence = tensor._version
    return tensor.data_ptr(), tensor.stride(), evidence, _steps.get(tensor) if _steps else None


@cache
def _watch_optimizers() -> None:
    """Fused optimisers do not change versions either."""

    def count_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for parameter in (x for group in optimizer.param_groups for x in group["params"]):
            _steps[parameter] = _steps.get(parameter, 0) + 1

    register_optimizer_step_post_hook(count_step)
