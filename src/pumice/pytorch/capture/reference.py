"""What eager PyTorch gives for a model, and for each operator of its captured graph."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Interpreter

from pumice.ir import Array, Origin
from pumice.pytorch.compat.dispatcher import pytree
from pumice.pytorch.compat.workarounds import tracing_lock
from pumice.pytorch.tensors import to_array
from pumice.pytorch.translate.origin import origin_of


@dataclass(frozen=True)
class Step:
    origin: Origin
    operands: tuple[str, ...]
    result: Array | None


@contextmanager
def repeatably() -> Iterator[None]:
    """Each such block draws the same random numbers, and leaves the generators as they were."""
    devices: dict[str, Any] = (
        {"devices": [0], "device_type": "vk"} if hasattr(torch, "vk") else {"devices": []}
    )
    with torch.random.fork_rng(**devices), torch.no_grad():
        yield


def example_inputs(model: Any) -> tuple[Sequence[Any], Mapping[str, Any]] | None:
    return model.example_inputs if isinstance(model, ExportedProgram) else None


def run_eager(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], changed: Collection[str]) -> Any:
    """The module's tensors named in `changed` are left as they were."""
    model = model.module() if isinstance(model, ExportedProgram) else model
    with tracing_lock:  # another thread's tracing changes how PyTorch runs modules
        if not isinstance(model, torch.nn.Module):
            return model(*args, **kwargs)
        named = chain(model.named_parameters(), model.named_buffers())
        copies = {name: tensor.detach().clone() for name, tensor in named if name in changed}
        return torch.func.functional_call(model, copies, tuple(args), dict(kwargs))


def arrays_in(tree: Any) -> list[Any]:
    """Its leaves in order, with tensors as arrays."""
    return [_as_array(x) if isinstance(x, torch.Tensor) else x for x in pytree.tree_leaves(tree)]


def run_steps(exported: ExportedProgram, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Step]:
    """Each node of a functional graph by name, in order. The last is its output."""
    given = iter(exported.call_spec.in_spec.flatten_up_to((tuple(args), dict(kwargs))))
    own: dict[Any, Any] = {
        **exported.state_dict,
        **exported.constants,
        None: torch.zeros(0),
    }  # None is a token
    specs = exported.graph_signature.input_specs
    interpreter = Interpreter(exported.graph_module, garbage_collect_values=False)
    with tracing_lock:
        interpreter.run(*(next(given) if x.kind is InputKind.USER_INPUT else own[x.target] for x in specs))
    return {
        node.name: Step(origin_of(node), tuple(x.name for x in node.all_input_nodes), _as_array(result))
        for node, result in interpreter.env.items()
    }


def _as_array(result: Any) -> Array | None:
    return to_array(result.to_dense()) if isinstance(result, torch.Tensor) and not result.is_meta else None
