"""The body of a `torch.library.custom_op` as its decomposition."""

from collections.abc import Callable
from typing import Any

import torch

from pumice.errors import UnsupportedError
from pumice.pytorch.compat.dispatcher import TorchDispatchMode, custom_op_body, is_traced, tree_leaves
from pumice.pytorch.compat.fake_tracing import without_new_guards
from pumice.pytorch.translate.registry import aten


class _OnlyArguments(TorchDispatchMode):
    """Any other tensor may change between calls, but would be compiled in."""

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if operator is not aten.lift_fresh.default and not all(map(is_traced, tensors)):
            raise UnsupportedError("its body reads a tensor that is not among its arguments")
        return operator(*args, **(kwargs or {}))


def body_of(operator: Any) -> Callable[..., Any] | None:
    if (body := custom_op_body(operator)) is None:
        return None

    def traced(*args: Any, **kwargs: Any) -> Any:
        try:
            with without_new_guards((args, kwargs)), _OnlyArguments():  # type: ignore[no-untyped-call]
                return body(*args, **kwargs)
        except UnsupportedError:
            raise
        except Exception as error:
            raise UnsupportedError(f"its body cannot be traced: {str(error)[:200]}") from error

    return traced
