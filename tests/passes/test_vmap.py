"""A graph over a batch gives what it gives for each member."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pumice import lowering
from pumice.ir import DType, Graph, Value, ops
from pumice.ir.verify import verify
from pumice.passes.vmap import vmap
from pumice.pytorch.capture.graph import capture

KERNEL = torch.randn(4, 3, 2)
FUNCTIONS = {
    "moves": lambda x, y, at: torch.cat([F.pad(x, (1, 2))[..., 1::2].flip(0), y.expand(2, 3, 4)], 2).permute(
        2, 0, 1
    ),
    "orders": lambda x, y, at: (x.cumsum(1).sort(2).values * y[0]).amax(0),
    "lookups": lambda x, y, at: x.index_copy(1, at, y[:2].expand(2, 2, 4)) + y[at].sum(0) + KERNEL[at].sum(),
    "matmuls": lambda x, y, at: x @ y.T + (y @ x.mT) + (y @ y.T),
    "windows": lambda x, y, at: F.max_pool1d(F.conv1d(x, KERNEL), 2) + y.sum(),
    "attention": lambda x, y, at: F.scaled_dot_product_attention(x[None], x[None], x[None], y[:, :3]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("batched", [(0, 1, 2), (0,), (1, 2)])
def test_members_and_shared_inputs(device, name, batched):
    class Module(torch.nn.Module):
        forward = staticmethod(FUNCTIONS[name])

    members = [(torch.randn(2, 3, 4), torch.randn(3, 4), torch.randperm(3)[:2]) for _ in range(5)]
    members = [[x if at in batched else members[0][at] for at, x in enumerate(each)] for each in members]
    graph, _ = capture(Module(), tuple(members[0]), {}, None, dtypes=set(DType))
    arrays = [
        torch.stack(x).numpy() if at in batched else x[0].numpy()
        for at, x in enumerate(zip(*members, strict=True))
    ]
    inputs = tuple(
        Value(ops.Input(""), [], x.dtype, y.shape) for x, y in zip(graph.inputs, arrays, strict=True)
    )
    verify(mapped := Graph(inputs, tuple(vmap(graph, inputs, 5))))
    (found,) = lowering.lower(mapped, device).execute(arrays, {}, [False], waits=True)
    np.testing.assert_allclose(
        found, torch.stack([FUNCTIONS[name](*x) for x in members]), rtol=1e-5, atol=1e-5
    )
