"""How every benchmark here times and checks a call."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import pumice

Call = Callable[[], Any]
NO_CACHES = {"PUMICE_CACHE": "off", "__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}
_WARM_UP_SECONDS, _TIMED_SECONDS, _LEAST_CALLS = 0.2, 0.4, 7


def median_ms(call: Call) -> float:
    start = time.perf_counter()
    while time.perf_counter() < start + _WARM_UP_SECONDS:
        call()
    times: list[float] = []
    end = time.perf_counter() + _TIMED_SECONDS
    while len(times) < _LEAST_CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def finished(start: Call, wait: Call, repeats: int = 1) -> Call:
    def call() -> None:
        for _ in range(repeats):
            start()
        wait()

    return call


def resident_call(program: pumice.Program, *inputs: torch.Tensor, repeats: int = 1) -> Call:
    """With inputs and outputs left on the device."""
    tensors = [pumice.tensor(x) for x in inputs]
    return finished(lambda: program(*tensors), tensors[0]._device.queue.drain, repeats)


def pipelined_call(program: pumice.Program, *inputs: torch.Tensor) -> Call:
    """A turn of a loop from host to host, which copies the next inputs while the device works on these."""
    tensors = [pumice.tensor(x) for x in inputs]

    def call() -> Any:
        result = program(*tensors)
        tensors[:] = map(pumice.tensor, inputs)
        return result.numpy()

    return call


def relative_error(got: Any, want: Any) -> float:
    got, want = torch.as_tensor(got).float(), torch.as_tensor(want).float()
    return float((got - want).norm() / want.norm())


@torch.no_grad()
def simulate_quantization(model: torch.nn.Module, quantize: str | None) -> None:
    """Round the weights of the model's linear layers in place, as docs/language-models.md describes."""
    for layer in model.modules():
        if quantize and isinstance(layer, torch.nn.Linear):
            middle, width = {"int8": 128, "int4": 8}[quantize], layer.in_features
            groups = torch.nn.functional.pad(layer.weight.float(), (0, -width % 32)).view(-1, 32)
            mantissas, exponents = (groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -middle).frexp()
            scales = mantissas.half().float().ldexp(exponents)
            steps = (groups / scales).nan_to_num().round().clamp(-middle, middle - 1)
            layer.weight.copy_((steps * scales).view(layer.out_features, -1)[:, :width])
