"""`Tensor.data` goes around the dispatcher. Export would fail on reading it, and miss an assignment."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from pumice.errors import UnsupportedError
from pumice.pytorch.capture.nodes import is_same_view
from pumice.pytorch.compat.fake_tracing import FakeTensor

_DATA: Any = Tensor.data


class DataAsDetached(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func == _DATA.__get__ and isinstance(args[0], FakeTensor):
            return args[0].detach()
        if func == _DATA.__set__ and isinstance(args[0], FakeTensor):
            if is_same_view(*args):  # as after a `to` that had nothing to do
                return None
            raise UnsupportedError("it assigns to a tensor's .data; write tensor.data.copy_(new) instead")
        return func(*args, **(kwargs or {}))
