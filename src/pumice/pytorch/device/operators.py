"""Runs an operator on "vk" tensors: compiled at the first call with each signature, and then only queued."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pumice.errors import UnsupportedError
from pumice.pytorch.compat import hooks
from pumice.pytorch.compat.dispatcher import pytree, schema_of
from pumice.pytorch.device import memory, seeds
from pumice.pytorch.device.calls import Call, MixedDevicesError, aliasing, is_same_view, may_be_refused
from pumice.pytorch.device.numbers import form_of
from pumice.pytorch.device.on_cpu import run_on_cpu, taking_numbers
from pumice.pytorch.device.plans import DeviceTensor, Plan, ResizeNeededError, make_plan
from pumice.pytorch.translate.registry import written_arguments

_MOST_PLANS = 512
"""For each operator."""
_AS_INDICES = ("index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put")
_OVERWRITES = (
    "aten::copy_",
    "aten::fill_",
    "aten::zero_",
    "aten::uniform_",
    "aten::normal_",
    "aten::bernoulli_",
)
"""Like pointwise operators, these compute each element from no other of the tensor that they write."""


class Operator:
    def __init__(self, operator: Any) -> None:
        self._operator, self._form = operator, form_of(operator)
        self._plans: dict[Hashable, Plan | str] = {}
        self._mutates = schema_of(operator).is_mutable

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(self._form is not None)
        try:
            call.scan(args)
            if kwargs:
                call.key.append(tuple(kwargs))
                call.scan(tuple(kwargs.values()))
        except MixedDevicesError:
            return self._with_indices_moved(args, kwargs)
        if self._mutates:
            call.key.append(aliasing(call.tensors, call.memories))
        key = tuple(call.key)
        plan = self._plans.get(key)
        if plan is None:
            try:
                plan = self._plan(call, args, kwargs)
            except ResizeNeededError as needed:
                return self._resized(needed.shapes, args, kwargs)
            if len(self._plans) >= _MOST_PLANS:
                self._plans.pop(next(iter(self._plans)), None)
            self._plans[key] = plan
        if isinstance(plan, str):
            return run_on_cpu(self._operator, args, kwargs, plan)
        results = _queue(plan, call)
        if self._mutates and self._returns_arguments:
            written = written_arguments(self._operator, args, kwargs)
            return written[0] if len(schema_of(self._operator).returns) == 1 else tuple(written)
        if plan.structure is None:
            return results[0]
        pending = iter(results)
        return pytree.tree_unflatten([None if gap else next(pending) for gap in plan.gaps], plan.structure)

    @property
    def _returns_arguments(self) -> bool:
        return any(result.alias_info is not None for result in schema_of(self._operator).returns)

    def _plan(self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Plan | str:
        """The plan, or why the CPU must run the call. The reason is empty if the CPU will only raise."""
        operands = [
            DeviceTensor(tuple(x.shape), x.stride(), x.dtype, (x.data_ptr() & 15) // x.itemsize)
            for x in call.tensors
        ]
        targets = [
            x for x in pytree.tree_leaves(written_arguments(self._operator, args, kwargs)) if x is not None
        ]
        if any(x.is_cpu for x in targets):
            raise _device_error(self._operator)
        if any(x.is_conj() or x.is_neg() or may_be_refused(x, call.tensors) for x in targets):
            return ""
        written = [next(at for at, other in enumerate(call.tensors) if other is x) for x in targets]
        in_step = torch.Tag.pointwise in self._operator.tags or schema_of(self._operator).name in _OVERWRITES
        is_safe = all(
            call.memories[at] is not held or (in_step and is_same_view(call.tensors[at], other))
            for at in written
            for other, held in zip(call.tensors, call.memories, strict=True)
        )
        function, numbers = self._function(call, args, kwargs)
        try:
            return make_plan(function, operands, numbers, written, is_safe)
        except UnsupportedError as error:
            return str(error)

    def _function(
        self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Callable[..., Any], list[torch.dtype]]:
        """The call as a pure function of its tensors and then its numbers, and the types of those."""
        leaves, structure = pytree.tree_flatten((tuple(args), dict(kwargs)))
        floats = iter([part is float for part in call.key if part is float or isinstance(part, str)])
        on_device = [at for at, x in enumerate(leaves) if isinstance(x, Tensor) and not x.is_cpu]
        passed = [
            at
            for at, x in enumerate(leaves)
            if (isinstance(x, Tensor) and x.is_cpu) or (type(x) is float and next(floats))
        ]
        settings: list[Any] = [torch.device("cpu") if isinstance(x, torch.device) else x for x in leaves]
        targets = pytree.tree_leaves(written_arguments(self._operator, args, kwargs))
        changed = [next(at for at in on_device if leaves[at] is x) for x in targets if x is not None]
        apply = self._form if self._form and float in call.key else taking_numbers(self._operator, args)

        def function(*tensors: Tensor) -> tuple[list[Tensor], Any]:
            given = list(settings)
            for at, tensor in zip([*on_device, *passed], tensors, strict=True):
                given[at] = tensor
            for target in changed:  # wherever it stands, as in `neg(x, out=x)`
                copy = given[target].clone()
                given = [copy if leaf is leaves[target] else x for leaf, x in zip(leaves, given, strict=True)]
            own_args, own_kwargs = pytree.tree_unflatten(given, structure)
            result = apply(*own_args, **own_kwargs)
            return [given[at] for at in changed], None if self._returns_arguments else result

        return function, [getattr(leaves[at], "dtype", torch.float32) for at in passed]

    def _resized(self, shapes: list[tuple[int, ...]], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        targets = pytree.tree_leaves(written_arguments(self._operator, args, kwargs))
        if not any(formal.is_out for formal in schema_of(self._operator).arguments):
            return run_on_cpu(self._operator, args, kwargs)
        for target, shape in zip(targets, shapes, strict=True):
            target.resize_(shape)
        return self(*args, **kwargs)

    def _with_indices_moved(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = schema_of(self._operator).name.partition("::")[2].removesuffix("_")
        if name not in _AS_INDICES or args[0].is_cpu or all(x is None or not x.is_cpu for x in args[1]):
            raise _device_error(self._operator)
        return self(args[0], [None if x is None else x.to(hooks.NAME) for x in args[1]], *args[2:], **kwargs)


def _queue(plan: Plan, call: Call) -> list[Tensor]:
    addresses, memories, results = call.addresses, call.memories, []
    for at in plan.written:
        addresses.append(addresses[at])
    for size_class, nbytes, (shape, strides, dtype) in plan.fresh:
        buffer = memory.take(size_class)
        addresses.append(buffer.memory.address)
        memories.append(buffer.memory)
        results.append(hooks.tensor_over(hooks.storage_over(buffer, nbytes), 0, shape, strides, dtype))
    numbers = call.numbers + seeds.next_seed().ljust(16, b"\0") if plan.seeded else call.numbers
    scratch = memory.take(plan.scratch_class) if plan.scratch_class else None
    plan.run(addresses, scratch.memory if scratch else None, numbers, memories, len(results), plan.written)
    return results


def _device_error(operator: Any) -> RuntimeError:
    return RuntimeError(
        f"Expected all tensors to be on the same device, but {operator} got both vk:0 and cpu"
    )
