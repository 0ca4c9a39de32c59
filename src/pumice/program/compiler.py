"""`pumice.compile`: the stages, in order."""

from collections.abc import Mapping
from typing import Any, Literal

from pumice.errors import InputError, PumiceError
from pumice.ir import Array
from pumice.lowering import lower
from pumice.passes import optimize
from pumice.program.host import host_array, is_torch_tensor
from pumice.program.program import Program
from pumice.program.progress import show_progress
from pumice.program.tensor import Tensor
from pumice.vulkan import DeviceInfo, open_device


def compile(
    model: Any,
    args: tuple[Any, ...] | list[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    precision: Literal["fp16"] | None = None,
    dynamic_shapes: Any = None,
    fallback: bool = True,
    device: int | str | DeviceInfo | None = None,
) -> Program:
    """Compile a module, a function or an `ExportedProgram` for a Vulkan device.

    The model and the examples are left as they were. The program has its own copy of the weights.

    Args:
        args, kwargs: Example inputs. An `ExportedProgram` needs none.
        precision: None keeps the model's types. "fp16" stores floats in half and sums in float32;
            inputs and outputs keep their types.
        dynamic_shapes: As in `torch.export`.
        fallback: Whether operators that cannot run on the GPU may run on the CPU. None does yet: they raise
            `UnsupportedError` either way.
        device: An index, part of a name, or an entry of `pumice.devices()`. By default `PUMICE_DEVICE`,
            or else the best GPU.
    """
    if precision not in (None, "fp16"):
        raise InputError(f'precision: got {precision!r}, expected None or "fp16"')
    if not isinstance(args, tuple | list):
        got = "one tensor; write (x,)" if is_torch_tensor(args) else f"a {type(args).__name__}"
        raise InputError(f"args: expected a tuple of example inputs, got {got}")
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwargs: expected a dict of example inputs, got a {type(kwargs).__name__}")
    opened = open_device(device)
    with show_progress() as progress:
        progress("Capturing the model", 0, 0)
        try:
            from pumice import frontend
        except ModuleNotFoundError as error:
            raise PumiceError(
                f'Compiling needs PyTorch ({error}): install Pumice with its "torch" extra'
            ) from error
        graph, signature = frontend.capture(model, args, kwargs or {}, dynamic_shapes, _example_array)
        progress("Optimizing the graph", 0, 0)
        graph = optimize(graph, half=precision == "fp16")
        return Program(graph, signature, lower(graph, opened, progress))


def _example_array(value: object) -> Array | None:
    return value.numpy() if isinstance(value, Tensor) else host_array(value)
