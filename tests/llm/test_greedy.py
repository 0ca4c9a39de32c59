"""The greedy choice, which works on chunks of the vocabulary."""

import numpy as np
import pytest

from pumice import lowering
from pumice.ir import DType, Value, ops
from pumice.llm import sampling
from pumice.llm.steps import finished
from pumice.runtime import NodeKind


@pytest.mark.parametrize("vocabulary", [100, 4096, 70_001])
def test_the_first_of_the_greatest_in_two_dispatches(device, vocabulary):
    logits = np.random.default_rng(0).integers(-99, -1, (7, vocabulary)).astype(np.float32)
    logits[1, -1] = logits[2, [vocabulary // 2, -1]] = 5
    logits[3, :-1], logits[4], logits[5, -1], logits[6, 50] = -np.inf, -np.inf, np.nan, np.inf
    given = Value(ops.Input("logits"), [], DType.FLOAT32, logits.shape)
    compute = lowering.lower(finished([sampling.greedy(given)], given), device)
    (chosen,) = compute.execute([logits], {}, [False], waits=True)
    assert chosen.flatten().tolist() == [*logits[:4].argmax(1), *[sampling.NO_TOKEN] * 3]
    assert sum(node.kind is NodeKind.COMPUTE for node in compute.execute_nodes) <= 2
