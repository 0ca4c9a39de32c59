"""All that makes writes in place mean in a functional graph what they mean in eager PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.fx import GraphModule

from pumice.pytorch.capture.addressed_writes import without_storage_offsets
from pumice.pytorch.capture.eager_strides import eager_strides
from pumice.pytorch.capture.foreach_writes import foreach_in_order
from pumice.pytorch.capture.hidden_aliases import hidden_aliases_as_views
from pumice.pytorch.capture.nodes import all_nodes, name_of, retargeted
from pumice.pytorch.capture.strided_writes import writes_keeping_strides
from pumice.pytorch.capture.view_writes import exact_view_writes
from pumice.pytorch.translate.reducing_into import REDUCES_IN_TYPE_OF_OUT, in_type_of_out


@contextmanager
def eager_writes(module: GraphModule) -> Iterator[None]:
    """For the tracing that makes a graph from export or from Dynamo functional."""
    reducing = [x for x in all_nodes(module) if name_of(x) in REDUCES_IN_TYPE_OF_OUT and x.kwargs.get("out")]
    with (
        hidden_aliases_as_views(module),  # first, as it tells the others of more writes
        foreach_in_order(module),
        retargeted(module, {x: in_type_of_out(x.target) for x in reducing}),
        without_storage_offsets(module),
        writes_keeping_strides(module),
        exact_view_writes(module),
        eager_strides(module),
    ):
        yield
