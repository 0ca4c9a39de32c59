"""The state of PyTorch that can change how it decomposes a graph."""

import functools
import os
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

import torch
import torch._dynamo.config
import torch._export.config
import torch._functorch.config
import torch._prims
import torch._refs
import torch.fx.experimental._config
import typing_extensions
from torch._decomp import decomposition_table
from torch._ops import OperatorBase, OpOverloadPacket

_C: Any = torch._C
_CONFIGS: Any = (
    torch._dynamo.config,
    torch._export.config,
    torch._functorch.config,
    torch.fx.experimental._config,
)
_NAMESPACES = (
    torch,
    torch.Tensor,
    torch.fft,
    torch.linalg,
    torch.nn.functional,
    torch.special,
    torch._prims,
    torch._refs,
)
"""Where decompositions look up the functions that they call."""
_OWN_CODE = (
    str(Path(torch.__file__).parent) + os.sep,
    str(Path(__file__).parents[2]) + os.sep,
    typing_extensions.__file__,
    "<frozen ",  # from the standard library
)
_STANDARD_LIBRARY = Path(functools.__file__).parent
_HOST_KEYS = ("CPU", "Autograd", "AutogradCPU", "CompositeImplicitAutograd", "CompositeExplicitAutograd")
_OWN_KERNELS = {"aten/is_pinned/CPU", "aten/_pin_memory/CPU"}
"""Those that "vk" registers."""
_SHAPE_FACTS = (
    "settings",
    "var_to_range",
    "replacements",
    "divisible",
    "size_like",
    "axioms",
    "var_to_hint_override",
    "unbacked_renamings",
)


def global_settings() -> Hashable:
    """Those that PyTorch's own compiler guards, its tracers' configs, and the functions behind its names."""
    devices = ("cpu", "cuda", _C._get_privateuse1_backend_name())
    return (
        str(torch.__version__),
        torch.version.git_version,
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_inference_mode_enabled(),
        tuple((torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in devices),
        _C._dispatch_tls_local_include_set(),
        _C._dispatch_tls_local_exclude_set(),
        _C._get_mkldnn_enabled(),
        tuple(_C._get_fp32_precision_getter("mkldnn", x) for x in ("matmul", "conv", "rnn")),
        tuple(_unordered(x) for config in _CONFIGS for x in config.save_config_portable().items()),
        frozenset((name, getattr(x, "__name__", None)) for name, x in _named_functions()),
    )


def shape_facts(environment: Any) -> Hashable:
    """What a `ShapeEnv` has learnt of its symbols."""
    examples = getattr(environment, "backed_var_to_val", None)
    return (
        str(environment.var_to_val if examples is None else examples),
        tuple(str(guard.expr) for guard in environment.guards),
        tuple(str(x.expr) for listed in environment.deferred_runtime_asserts.values() for x in listed),
        tuple(_unordered(getattr(environment, name, None)) for name in _SHAPE_FACTS),
    )


def guard_texts(exported: Any) -> list[str]:
    """All that an archive keeps of its guards. They reach its `ShapeEnv` only as it is decomposed."""
    return list(exported._guards_code)


def runs_foreign_code(operators: Iterable[Any]) -> bool:
    """Whether decomposing a graph of `operators` could run Python that is neither PyTorch's nor Pumice's.

    That is an active mode, a patched function, or a rule or kernel that someone has registered for ATen.
    """
    if _C._len_torch_function_stack() or _C._len_torch_dispatch_stack():
        return True
    registered = torch.library._impls - _OWN_KERNELS
    if any(x.startswith("aten/") and x.rpartition("/")[2] in _HOST_KEYS for x in registered):
        return True
    rules = {x: rule for x, rule in decomposition_table.items() if str(x).startswith(("aten.", "prims."))}
    kernels = [kernel for x in {*operators, *rules} for kernel in getattr(x, "py_kernels", {}).values()]
    return any(map(_is_foreign, [*(x for _, x in _named_functions()), *rules.values(), *kernels]))


def _named_functions() -> Iterator[tuple[str, Any]]:
    for space in _NAMESPACES:
        for name, item in vars(space).items():
            is_type = isinstance(item, type) or type(item).__module__.startswith("typing")
            if callable(item) and not is_type:
                yield f"{space.__name__}.{name}", item


def _is_foreign(function: Any) -> bool:
    if isinstance(function, BuiltinFunctionType | MethodDescriptorType | OperatorBase | OpOverloadPacket):
        return False
    if isinstance(function, functools.partial):
        return _is_foreign(function.func)
    if isinstance(function, FunctionType):
        file = function.__code__.co_filename
        if not (file.startswith(_OWN_CODE) or Path(file).parent == _STANDARD_LIBRARY):
            return True
    elif type(function).__module__.partition(".")[0] not in ("functools", "torch"):
        return True
    return hasattr(function, "__wrapped__") and _is_foreign(function.__wrapped__)


def _unordered(item: Any) -> Hashable:
    """A set of strings or symbols prints in another order in each process."""
    if isinstance(item, tuple):
        return tuple(map(_unordered, item))
    return frozenset(map(str, item)) if isinstance(item, set | frozenset) else str(item)
