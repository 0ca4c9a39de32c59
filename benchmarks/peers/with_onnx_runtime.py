"""ONNX Runtime's WebGPU provider (Dawn on Vulkan) in fp16, with graph capture."""

import io
import os
from typing import Any

# The provider is otherwise hidden in containers, where ONNX Runtime's own scan finds no GPU.
os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime as ort
import onnxruntime_ep_webgpu as webgpu
import torch
import workloads
from measuring import Call, relative_error
from onnxruntime.transformers.float16 import convert_float_to_float16


class _UnmaskedBert(torch.nn.Module):
    """BertModel's steps without its all-true mask, which would put nodes on the CPU."""

    def __init__(self, bert: Any) -> None:
        super().__init__()
        bert.set_attn_implementation("eager")
        self.embeddings, self.encoder = bert.embeddings, bert.encoder

    def forward(self, ids: torch.Tensor) -> Any:
        tables = self.embeddings
        fixed = tables.position_embeddings.weight[:128] + tables.token_type_embeddings.weight[0]
        return self.encoder(tables.LayerNorm(tables.word_embeddings(ids) + fixed))[0]


def prepare(workload: str) -> tuple[Call, float]:
    model, (x,) = workloads.build(workload)
    expected = model(x[:1])
    exported = io.BytesIO()
    source = _UnmaskedBert(model.model).eval() if workload.startswith("bert") else model
    names: dict[str, Any] = {
        "input_names": ["x"],
        "output_names": ["y"],
        "dynamic_axes": {"x": {0: "b"}, "y": {0: "b"}},
    }
    torch.onnx.export(source, (x[:2],), exported, dynamo=False, opset_version=20, **names)  # type: ignore[arg-type]
    half = convert_float_to_float16(
        onnx.load_from_string(exported.getvalue()), disable_shape_infer=True, op_block_list=[]
    )

    ort.register_execution_provider_library("webgpu", webgpu.get_library_path())
    device = next(device for device in ort.get_ep_devices() if device.ep_name == webgpu.get_ep_name())
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_free_dimension_override_by_name("b", len(x))
    options.add_provider_for_devices(
        [device], {"powerPreference": "high-performance", "enableGraphCapture": "1"}
    )
    session = ort.InferenceSession(half.SerializeToString(), options, enable_fallback=False)
    if session.get_providers()[0] != webgpu.get_ep_name():
        raise RuntimeError("ONNX Runtime fell back to the CPU")

    arrays = (
        (x.half() if x.is_floating_point() else x).numpy(),
        np.empty((len(x), *expected.shape[1:]), np.float16),
    )
    memory = device.memory_info(ort.OrtDeviceMemoryType.DEFAULT)
    host = [ort.OrtValue.ortvalue_from_numpy(array) for array in arrays]
    gpu = [ort.OrtValue.ortvalue_from_shape_and_type(a.shape, a.dtype, memory_info=memory) for a in arrays]
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", gpu[0])
    binding.bind_ortvalue_output("y", gpu[1])

    def call() -> Any:
        ort.copy_tensors(host[:1], gpu[:1])
        session.run_with_iobinding(binding)
        ort.copy_tensors(gpu[1:], host[1:])
        return arrays[1]

    return call, relative_error(call()[:1], expected)
