"""Every pipeline of ResNet-50 and BERT builds for AMD, and keeps its values in registers.

`pytest -rP` prints the figures of docs/drivers.md.
"""

from dataclasses import replace

import pytest
import torch
import transformers as hf
import workloads
from support import radv
from support.stand_in import nodes_of

from pumice import passes
from pumice.doctor.case import Case
from pumice.ir import build
from pumice.pytorch.capture import capture
from pumice.spirv import MatrixShape

# Later layers repeat the kernels of these.
MODELS = {
    "ResNet-50": (
        lambda: hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000, depths=[2, 2, 2, 3])),
        lambda batch: torch.zeros(batch, 3, 224, 224),
    ),
    "BERT-base": (
        lambda: hf.BertModel(hf.BertConfig(num_hidden_layers=2)),
        lambda batch: torch.zeros(batch, 128, dtype=torch.int64),
    ),
}


@pytest.fixture(scope="module")
def chips():
    return {family: radv.capabilities(family) for family in radv.COMPUTE_UNITS}


def as_if_trained(model):
    """Fresh biases are zero, and would be left out of the kernels."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            torch.nn.init.uniform_(parameter)
    return model.eval()


def kernels_of(graph, capabilities):
    return list({node.kernel.code: node.kernel for node in nodes_of(graph, capabilities)}.values())


@pytest.mark.parametrize("name", MODELS)
def test_no_pipeline_spills(chips, name):
    make, example = MODELS[name]
    model = as_if_trained(workloads.FirstOutput(make()))
    captured = [capture(model, (example(batch),), {})[0] for batch in (1, 32)]
    graphs = [passes.optimize(graph, half) for graph in captured for half in (False, True)]
    for family, capabilities in chips.items():
        kernels = list({x.code: x for graph in graphs for x in kernels_of(graph, capabilities)}.values())
        usages = radv.usages(family, kernels)
        print(
            f"{name}, {family}: {len(kernels)} pipelines, {max(x.vector_registers for x in usages)} registers"
        )
        assert {"matmul", "pointwise", "reduce"} <= {kernel.name for kernel in kernels}
        assert [(x.name, usage) for x, usage in zip(kernels, usages, strict=True) if usage.spills] == []


def test_spills_are_seen(chips):
    """The float32 tiles of a device with cooperative matrices are too much for this compiler."""
    case = Case()
    a = case.normal(2048, 2048)
    case.expect("square", build.matmul(case.given(a), case.given(a)), a)
    roomy = replace(chips["gfx1100"], matrix_shapes=(MatrixShape(16, 16, 16),))
    product = [kernel for kernel in kernels_of(case.graph(), roomy) if kernel.name == "matmul"]
    (usage,) = radv.usages("gfx1100", product)
    assert usage.spills and usage.spilled_vectors > 0 and usage.scratch_bytes > 0
