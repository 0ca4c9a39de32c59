"""`pumice.compile`: the stages, in order."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from types import ModuleType
from typing import Any, Literal

from pumice import archive
from pumice.errors import InputError, PumiceError
from pumice.execution.budget import DeviceChoice
from pumice.execution.executable import Executable
from pumice.execution.freeing import freeing_on_failure
from pumice.execution.host import host_array, is_torch_tensor
from pumice.execution.shared_weights import shared_residents
from pumice.execution.variant import FROM_THE_HOST, OnDevice
from pumice.ir import Array, DType, Graph
from pumice.ir.signature import Signature
from pumice.passes.quantize import Scheme
from pumice.program.fallback import announce_host_calls
from pumice.program.options import Options
from pumice.program.program import Program
from pumice.program.progress import show_progress
from pumice.program.report import report_of
from pumice.program.tensor import Tensor
from pumice.runtime.compute_graph import Progress


def compile(
    model: Any,
    args: tuple[Any, ...] | list[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    precision: Literal["fp16"] | None = None,
    dynamic_shapes: Any = None,
    fallback: bool = True,
    quantize: Scheme | None = None,
    tune: bool = False,
    device: DeviceChoice = None,
    memory_limit: int | None = None,
    offload: bool = False,
) -> Program:
    """Compile a module, a function or an `ExportedProgram` for a Vulkan device.

    The model and the examples are left as they were. The program has its own copy of the weights.

    Args:
        args, kwargs: Example inputs. An `ExportedProgram` needs none.
        precision: None keeps the model's types. "fp16" stores floats in half and sums in float32;
            inputs and outputs keep their types.
        dynamic_shapes: As in `torch.export`.
        fallback: Run what the GPU cannot in PyTorch on the CPU, with one warning that names it. If False,
            raise `UnsupportedError` instead.
        quantize: Store matmuls' weights as "int8", "int4" or the more accurate "q4", scaled in groups of 32.
        tune: Time several kernels for each matmul on this device, and remember the winners on disk.
        device: An index, part of a name, or an entry of `pumice.devices()`. By default `PUMICE_DEVICE`,
            or else the best GPU. With a list, a model that is too large for the first is cut across several.
        memory_limit: Bytes that weights and activations may take on each device. By default, what is free.
        offload: Keep the weights that do not fit in host memory, and stream them to the device in each call.
    """
    options = Options(precision, fallback, tune, device, quantize, memory_limit, offload)
    dtypes = options.dtypes()
    with show_progress() as progress, freeing_on_failure():
        progress("Capturing the model", 0, 0)
        return build_program(*capture(model, args, kwargs, dynamic_shapes, dtypes), options, progress)


def capture(
    model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any, dtypes: Collection[DType]
) -> tuple[Graph, Signature]:
    check_examples(args, kwargs)
    return torch_frontend().capture(model, args, kwargs or {}, dynamic_shapes, example_array, dtypes)  # type: ignore[no-any-return]


def torch_frontend() -> ModuleType:
    try:
        from pumice.pytorch import capture as frontend
    except ModuleNotFoundError as error:
        raise PumiceError(
            f'Compiling needs PyTorch ({error}): install Pumice with its "torch" extra'
        ) from error
    return frontend


def build_program(
    graph: Graph,
    signature: Signature,
    options: Options,
    progress: Progress,
    shares_weights: bool = False,
    on_device: OnDevice = FROM_THE_HOST,
) -> Program:
    announce_host_calls(graph, options.fallback)
    progress("Optimizing the graph", 0, 0)
    graph, budgets = options.optimized(graph), options.open_budgets()
    executable, sizes = Executable(budgets, options.tune), signature.typical_sizes
    with shared_residents(graph, budgets, executable.shards) if shares_weights else nullcontext():
        main = executable.add(archive.MAIN, graph, sizes, progress, on_device=on_device)
    return Program(signature, executable, report_of(main, sizes))


def check_examples(args: Any, kwargs: Any) -> None:
    if not isinstance(args, tuple | list):
        got = "one tensor; write (x,)" if is_torch_tensor(args) else f"a {type(args).__name__}"
        raise InputError(f"args: expected a tuple of example inputs, got {got}")
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwargs: expected a dict of example inputs, got a {type(kwargs).__name__}")


def example_array(value: object) -> Array | None:
    return value.numpy() if isinstance(value, Tensor) else host_array(value)
