"""ncnn on Vulkan in fp16. The graphs beside this file came from pnnx; the weights are random."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ncnn
import numpy as np
from measuring import Call, relative_error

_HALF_TAG = np.uint32(0x01306B47).tobytes()
_random = np.random.default_rng(0)


def prepare(workload: str) -> tuple[Call, float]:
    """The error is against ncnn's own float32 on the CPU."""
    name, batch = workload.split("-")[0], int(workload.rsplit("-b", 1)[1])
    graph = Path(__file__).with_name(f"{name}.param")
    x: Any = _random.integers(1000, 20000, (batch, 128), np.int32)
    if name == "resnet50":
        x = _random.standard_normal((batch, 3, 224, 224), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        weights = Path(folder) / "weights.bin"
        weights.write_bytes(b"".join(_weights(graph)))
        gpu, cpu = _load(graph, weights, on_gpu=True), _load(graph, weights, on_gpu=False)
    return lambda: _run(gpu, x), relative_error(_run(gpu, x)[-1:], _run(cpu, x[-1:]))


def _load(graph: Path, weights: Path, on_gpu: bool) -> Any:
    net = ncnn.Net()
    net.opt.use_vulkan_compute, net.opt.use_bf16_storage, net.opt.num_threads = on_gpu, False, 4
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = on_gpu
    if net.load_param(str(graph)) or net.load_model(str(weights)) or net.opt.use_vulkan_compute != on_gpu:
        raise RuntimeError(f"ncnn could not load {graph.name} as asked")
    return net


def _run(net: Any, x: Any) -> Any:
    with net.create_extractor() as extractor:
        extractor.input("in0", ncnn.Mat(x, batch_index=0).clone())
        status, output = extractor.extract("out0")
        if status:
            raise RuntimeError(f"ncnn failed with {status}")
        return np.array(output.numpy(batch_index=0))


def _weights(graph: Path) -> Iterator[bytes]:
    def half(count: int, scale: float = 0.02) -> bytes:
        values = _random.standard_normal(count + count % 2, np.float32) * scale
        return _HALF_TAG + values.astype(np.float16).tobytes()

    def single(count: int, mean: float = 0) -> bytes:
        return (mean + 0.02 * _random.standard_normal(count)).astype(np.float32).tobytes()

    for kind, *fields in map(str.split, graph.read_text().splitlines()[2:]):
        pairs = (field.split("=") for field in fields if "=" in field)
        setting = {int(key): int(value) for key, value in pairs if value.isdigit()}
        match kind:
            case "Convolution" | "InnerProduct":
                count = setting[6 if kind == "Convolution" else 2]
                yield half(count, (setting[0] / count) ** 0.5) + single(setting[0])
            case "Embed":
                yield half(setting[3])
            case "MemoryData":
                yield single(setting[0] * setting.get(1, 1))
            case "LayerNorm":
                yield single(setting[0], 1) + single(setting[0])
            case "Gemm":
                yield half(setting[8] * setting[9]) + half(setting[8])
            case "MultiHeadAttention":
                yield from (half(setting[2]) + single(setting[0]) for _ in range(4))
