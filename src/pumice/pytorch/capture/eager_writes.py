"""All that makes writes in place mean in a functional graph what they mean in eager PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from pumice.pytorch.capture.addressed_writes import without_storage_offsets
from pumice.pytorch.capture.eager_strides import eager_strides
from pumice.pytorch.capture.foreach_writes import foreach_in_order
from pumice.pytorch.capture.hidden_aliases import hidden_aliases_as_views
from pumice.pytorch.capture.nodes import all_nodes, name_of, retargeted
from pumice.pytorch.capture.strided_writes import copy_back, writes_keeping_strides
from pumice.pytorch.capture.view_writes import exact_view_writes
from pumice.pytorch.translate.reducing_into import REDUCES_IN_TYPE_OF_OUT, in_type_of_out


@contextmanager
def eager_writes(module: GraphModule) -> Iterator[None]:
    """For the tracing that makes a graph from export or from Dynamo functional."""
    into_out = [x for x in all_nodes(module) if x.kwargs.get("out")]
    mended = {x: in_type_of_out(x.target) for x in into_out if name_of(x) in REDUCES_IN_TYPE_OF_OUT}
    mended |= {x: _matrix_rank_into for x in into_out if name_of(x) == "linalg_matrix_rank"}
    with (
        hidden_aliases_as_views(module),  # first, as it tells the others of more writes
        foreach_in_order(module),
        retargeted(module, mended),
        without_storage_offsets(module),
        writes_keeping_strides(module),
        exact_view_writes(module),
        eager_strides(module),
    ):
        yield


def _matrix_rank_into(*args: Any, out: Tensor, **kwargs: Any) -> Tensor:
    """Under tracing, PyTorch's own returns a new tensor and leaves `out` as it was."""
    return copy_back(out, torch.linalg.matrix_rank(*args, **kwargs))
