"""PyTorch's private hooks for a device that is written in Python."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree, backend_registration, checkpoint

from pumice.errors import DeviceError
from pumice.pytorch.compat.device_guard import DeviceGuard, raising_taken_errors
from pumice.pytorch.compat.dlpack import TensorMaker
from pumice.pytorch.compat.patching import wrap
from pumice.pytorch.compat.tensor_internals import LazyTensor

NAME = "vk"
_F = TypeVar("_F", bound=Callable[..., Any])
_ONE_ACCELERATOR = 'PyTorch has one accelerator, now "vk": train on another in a process without pumice.eager'
_C: Any = torch._C
_CPU = _C.DispatchKeySet(_C.DispatchKey.CPU)
_AUTOCAST = _C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1)
_PLAIN = _C.DispatchKeySet(_C.DispatchKey.PrivateUse1).add(_C.DispatchKey.AutogradPrivateUse1)
_OF_A_TENSOR = (_PLAIN | _AUTOCAST).add(_C.DispatchKey.ADInplaceOrView)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_is_grad_enabled, _any_requires_grad = torch.is_grad_enabled, _C._any_requires_grad
_set = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed
_new_storage, _new_tensor = _C._construct_storage_from_data_pointer, _C._acc.create_empty_tensor
_libraries: list[torch.library.Library] = []
_place: list[torch.device] = []


def claim(module: object) -> None:
    """Registers "vk" in PrivateUse1, PyTorch's one slot for an outside device."""
    holder = _C._get_privateuse1_backend_name()
    if holder != "privateuseone" or hasattr(torch, holder):
        raise DeviceError(
            f'PyTorch has one slot for an outside device, and "{holder}" holds it, so there can be no "vk"'
        )
    backend_registration._setup_privateuseone_for_python_backend(
        rename=NAME, backend_module=module, device_guard=DeviceGuard()
    )
    _place.append(torch.device(NAME, 0))
    _libraries.extend((torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")))


def place() -> torch.device:
    """Comparing a tensor's device with it is quicker than reading that device's type."""
    return _place[0]


def index() -> int:
    """The GPU's, even before "vk" is registered: pinned memory needs no more."""
    return _place[0].index if _place else 0


def move_to(index: int) -> None:
    """Gives new tensors that index. PyTorch's own hooks know only 0."""
    global _new_tensor
    _place[0], TensorMaker.device_index = torch.device(NAME, index), index
    retype, blanks = on_metadata(torch.ops.aten.view.dtype), []
    for is_inference in False, True:  # a view keeps its source's kind
        with torch.inference_mode(is_inference):
            blanks.append(TensorMaker((0,), (1,), torch.uint8).over(None, 0))

    def new_tensor(_shape: Any, dtype: torch.dtype) -> Any:
        return retype(blanks[torch.is_inference_mode_enabled()], dtype)

    _new_tensor = new_tensor
    _keep_moves_in_place()


@cache
def _keep_moves_in_place() -> None:
    """`x.to("vk")` must be `x`, but PyTorch would take it for a copy to vk:0."""

    def to(operator: Any, tensor: Tensor, *args: Any, **named: Any) -> Any:
        def own(item: Any) -> Any:
            is_plain = isinstance(item, torch.device) and item.type == NAME and not item.index
            return tensor.device if is_plain else item

        return operator.decompose(tensor, *map(own, args), **{name: own(x) for name, x in named.items()})

    for operator in torch.ops.aten.to.device, torch.ops.aten.to.dtype_layout:
        for key in "PrivateUse1", "AutogradPrivateUse1":
            implement(operator, partial(to, operator), key)


def storage_over(buffer: Any, nbytes: int) -> torch.UntypedStorage:
    storage = _new_storage(buffer.memory.address, _place[0], nbytes)
    storage._buffer = buffer
    return storage  # type: ignore[no-any-return]


def tensor_over(
    buffer: Any, nbytes: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Tensor:
    _set(_CPU, tensor := _new_tensor((0,), dtype), storage_over(buffer, nbytes), 0, shape, strides)
    return tensor  # type: ignore[no-any-return]


def on_metadata(operator: Any) -> Callable[..., Any]:
    """The CPU's kernel, for an operator that touches no elements."""
    return partial(operator._handle.redispatch_boxed, _CPU)


def implement(operator: Any, function: Callable[..., Any], key: str = "PrivateUse1") -> None:
    _libraries[0].impl(operator, _hidden(function), key)


def wrap_on_cpu(operator: Any, around: Callable[..., Any]) -> None:
    """`around` takes the CPU's own kernel, and then each call's arguments."""
    original = torch.library.get_kernel(operator, "CPU")
    with replacing_kernels():
        implement(operator, partial(around, partial(original.call_boxed, _CPU)), "CPU")


@contextmanager
def replacing_kernels() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield


def implement_composite(operator: Any, whole: Callable[..., Any], in_parts: Callable[..., Any]) -> None:
    """For an operator without a derivative of its own. `whole` runs where nothing needs to see its parts.

    That spares a trip through autograd for each part, and results that only a backward pass reads.
    """

    def above_autograd(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # Modes, subclasses, transforms and negated views each add a key.
        if (
            keys != _PLAIN
            or forward_ad._current_level >= 0
            or (_is_grad_enabled() and _any_requires_grad(*args))
        ):
            return in_parts(*args, **kwargs)
        return whole(*args, **kwargs)

    implement(operator, whole)
    _libraries[0].impl(operator, _hidden(above_autograd), "AutogradPrivateUse1", with_keyset=True)


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether a kernel may take them without the dispatcher, as no mode, subclass or view needs that."""
    if _C._len_torch_dispatch_stack() or transforms_are_active():
        return False
    return all(type(x) in _PLAIN_TYPES and _C._dispatch_keys(x) == _OF_A_TENSOR for x in tensors)


def are_plain_for_autograd(tensors: Sequence[Tensor]) -> bool:
    return _is_grad_enabled() and _any_requires_grad(*tensors) and are_plain(tensors)


def transforms_are_active() -> bool:
    """Forward derivatives or those of `torch.func`, for which an `autograd.Function` needs further rules."""
    return bool(forward_ad._current_level >= 0 or _C._are_functorch_transforms_active())


def implement_autocast(operator: Any, rule: Callable[..., Any]) -> None:
    """`rule` takes the operator and its arguments. What it calls is not cast again."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with _C._ExcludeDispatchKeyGuard(_AUTOCAST):
            return rule(operator, *args, **kwargs)

    implement(operator, kernel, "AutocastPrivateUse1")


def implement_the_rest(function: Callable[..., Any]) -> None:
    _libraries[1].fallback(_hidden(function), "PrivateUse1")
    _libraries[1].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


def implement_sparse(as_on_cpu: Sequence[Any], the_rest: Callable[..., Any]) -> None:
    keys = _C.DispatchKeySet(_C.DispatchKey.SparseCPU)
    for operator in as_on_cpu:
        implement(operator, partial(operator._handle.redispatch_boxed, keys), "SparsePrivateUse1")
    _libraries[1].fallback(_hidden(the_rest), "SparsePrivateUse1")


def _hidden(function: Any) -> Any:
    """Hides it from Dynamo, which would compile it at a graph break. `compiler.disable` is slower."""
    frames, called = _C._dynamo.eval_frame, function.func if isinstance(function, partial) else function
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    if code := getattr(called if inspect.isroutine(called) else type(called).__call__, "__code__", None):
        frames.set_code_exec_strategy(code, skip)
    return function


def untraced(function: _F) -> _F:
    """Makes a graph break. Dynamo would put off the function's side effects until its graph has run."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return _hidden(function)  # type: ignore[no-any-return]


def computing_operators() -> Iterator[Any]:
    """Those of ATen with kernels of their own. The rest are written in terms of these, or only make views."""
    for name in _C._dispatch_get_registrations_for_dispatch_key("CPU"):
        space, _, full = name.partition("::")
        packet, _, overload = full.partition(".")
        if space == "aten" and not _C._dispatch_has_kernel_for_dispatch_key(
            name, "CompositeImplicitAutograd"
        ):
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def mend(new_storage: Callable[[int], torch.UntypedStorage]) -> None:
    """Patches what would crash or raise, because PyTorch expects a device to have a C++ allocator."""
    make = torch.UntypedStorage.__new__

    def storage(kind: type, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device") is None or torch.device(kwargs["device"]).type != NAME:
            return make(kind, *args, **kwargs)
        if args and not isinstance(args[0], int):
            contents: Any = make(kind, *args)
            return new_storage(contents.nbytes()).copy_(contents)
        return new_storage(args[0] if args else 0)

    def renew(original: Callable[..., Any], old: Any) -> Any:
        return new_storage(0) if old.device.type == NAME else original(old)

    def print_from_host(original: Callable[..., Any], tensor: Tensor, indent: int) -> Any:
        return original(tensor.detach().cpu() if tensor.device.type == NAME else tensor, indent)

    def run_in_this_thread(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # The engine makes its threads at the first backward pass, which may have come before the device.
        with torch.autograd.set_multithreading_enabled(False), raising_taken_errors():
            try:
                return original(*args, **kwargs)
            except RuntimeError as error:
                if "opt_ready_stream" in str(error):
                    raise RuntimeError(_ONE_ACCELERATOR) from error
                raise

    torch.UntypedStorage.__new__ = staticmethod(storage)  # type: ignore[assignment,method-assign]
    wrap(torch.UntypedStorage, "new", renew)
    wrap(torch._tensor_str, "_tensor_str", print_from_host)
    wrap(torch.autograd, "_engine_run_backward", run_in_this_thread)
    # Else `Module.to` would replace parameters, and so untie them.
    for key in "PrivateUse1", "AutogradPrivateUse1":
        implement("_has_compatible_shallow_copy_type", _are_plain, key)
    LazyTensor._allowed_methods.append(getattr(Tensor, NAME))


def compile_by_default(backend_name: str) -> None:
    """Plain `torch.compile` hands the graphs that touch this device to that back end, and not to Inductor."""

    def choose(original: Callable[..., Any], inductor: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        examples = _pytree.tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
        if not any(isinstance(x, Tensor) and x.device.type == NAME for x in examples):
            return original(inductor, module, *args, **kwargs)
        mode = "max-autotune" if inductor.config.get("max_autotune") else None
        backend: Any = torch._dynamo.lookup_backend(backend_name)
        return backend(module, args[0], mode=mode)

    def mend_dynamo() -> None:
        # Importing Dynamo takes seconds, which a program that never compiles must not pay.
        from pumice.pytorch.compat.workarounds import follow_in_place_views

        follow_in_place_views()

    def construct(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        mend_dynamo()
        original(*args, **kwargs)

    wrap(torch._TorchCompileInductorWrapper, "__init__", construct)
    wrap(torch._TorchCompileInductorWrapper, "__call__", choose)
    if "torch._dynamo" in sys.modules:  # `torch.compile` may have been called already
        mend_dynamo()


def include_generator(get_state: Callable[[], Tensor], set_state: Callable[[Tensor], None]) -> None:
    """Patches where PyTorch saves and restores generators, but would leave this device's out."""

    def device_states(original: Callable[..., Any], *args: Any) -> Any:
        # Checkpointing looks for devices only among the positional arguments.
        devices, states = original(*args)
        is_left_out = not devices and checkpoint._infer_device_type(*args) == NAME
        return ([0], [get_state()]) if is_left_out else (devices, states)

    def in_chunks(original: Callable[..., Any], function: Any, /, *settings: Any, **kwargs: Any) -> Any:
        if settings[-1] != "same":  # the randomness
            return original(function, *settings, **kwargs)
        state = get_state()

        def from_the_same_state(*args: Any, **named: Any) -> Any:
            set_state(state)
            return function(*args, **named)

        return original(from_the_same_state, *settings, **kwargs)

    wrap(torch._functorch.vmap, "_chunked_vmap", in_chunks)
    checkpoint.DefaultDeviceType.set_device_type(NAME)
    wrap(checkpoint, "get_device_states", device_states)
    # Older versions default to CUDA, and newer ones to the current accelerator.
    fork = inspect.unwrap(torch.random.fork_rng)
    fork.__defaults__ = tuple(NAME if x == "cuda" else x for x in fork.__defaults__)


def _are_plain(*tensors: Tensor) -> bool:
    with _C.DisableTorchFunctionSubclass():  # a lazy module's parameters refuse to be looked at
        return all(
            x.layout == torch.strided and x.device.type in ("cpu", NAME) and not x.is_quantized
            for x in tensors
        )
