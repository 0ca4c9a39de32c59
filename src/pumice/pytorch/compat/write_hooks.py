"""Hooks on the ways in which PyTorch writes a tensor, or hands out the means to, without a new version.

They only observe, and are installed when `torch.compile` first copies a weight to the device.
"""

from collections.abc import Callable, Iterable
from functools import wraps
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import eval_frame
from torch.optim.optimizer import register_optimizer_step_post_hook

Notify = Callable[[Tensor], None]
_C: Any = torch._C


class _Data:
    """`Tensor.data`, observed.

    Read from the class it gives the original, and it equals that, because tensor subclasses and Dynamo
    recognise attributes in these ways.
    """

    def __init__(self, notify: Notify) -> None:
        self._original: Any = Tensor.data
        self._notify = notify

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        alias = self._original.__get__(tensor, owner)
        if tensor is not None:
            self._notify(alias)
        return alias

    def __set__(self, tensor: Tensor, contents: Tensor) -> None:
        self._original.__set__(tensor, contents)
        self._notify(tensor)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)


def install(written: Notify, announced: Notify, aliased: Notify) -> None:
    """Each is told of some tensors.

    Args:
        written: They have changed, and may have kept their version.
        announced: They may have changed, and then have a new version unless they are inference tensors.
        aliased: They share a storage with another tensor, but not its version counter.
    """
    load, increment = torch.nn.Module.load_state_dict, _C._increment_version

    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:  # fused ones keep the versions
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                written(parameter)

    @wraps(load)
    def load_state_dict(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        try:
            return load(module, *args, **kwargs)
        finally:
            for tensor in chain(module.parameters(), module.buffers()):
                announced(tensor)

    def increment_version(tensors: Iterable[Tensor]) -> None:
        increment(tensors := tuple(tensors))
        for tensor in tensors:
            announced(tensor)

    # They may run at a graph break, where Dynamo would otherwise compile them.
    skip = _C._dynamo.eval_frame._FrameAction.SKIP
    strategy = _C._dynamo.eval_frame._FrameExecStrategy(skip, skip)
    hooks: list[Any] = [_Data.__get__, _Data.__set__, load_state_dict, increment_version, written]
    for hook in hooks:
        _C._dynamo.eval_frame.set_code_exec_strategy(hook.__code__, strategy)
    register_optimizer_step_post_hook(after_step)
    torch.nn.Module.load_state_dict = load_state_dict  # type: ignore[method-assign,assignment]
    _C._increment_version = increment_version
    Tensor.data = _Data(aliased)  # type: ignore[assignment]


def on_next_reset(listener: Any) -> None:
    """Have `torch.compiler.reset` call `listener.reset()`, as it does for back ends."""
    eval_frame.cached_backends[id(listener)] = listener
