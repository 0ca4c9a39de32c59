"""Makes `self.buffer = new` a write in place, so that the next call sees it.

Export does so only for the outermost module, and there it also converts and broadcasts the new tensor.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.nn import Module
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from pumice.errors import UnsupportedError
from pumice.pytorch.capture.layouts import storages
from pumice.pytorch.capture.nodes import is_same_view, may_have_been_written, name_of
from pumice.pytorch.compat.dispatcher import tree_leaves, tree_map
from pumice.pytorch.compat.fake_tracing import statically_known_true
from pumice.pytorch.translate.sizes import hint_of


class _Replacement(NamedTuple):
    names: list[str]
    """Of the old tensor, which a shared module gives several."""
    old: Tensor
    new: Any
    obstacle: str
    """Why it is not written back, if so. That matters only if the model reads the old tensor."""


class Assignments:
    def __init__(self, module: Module) -> None:
        self._module, self._thread = module, threading.get_ident()
        self._first: dict[tuple[int, str], tuple[Module, str, Tensor]] = {}
        """Each attribute that has been assigned to, and what it held before."""
        self._replacements: list[_Replacement] = []

    @contextmanager
    def written_back(self) -> Iterator[None]:
        """For the block that exports the module."""
        with ExitStack() as running:

            def start(*_: object) -> None:
                running.enter_context(register_module_buffer_registration_hook(self._note))
                running.enter_context(register_module_parameter_registration_hook(self._note))

            def finish(_module: Module, _args: Any, result: Any) -> Any:
                running.close()
                return self._write_back(result)

            with (
                self._module.register_forward_pre_hook(start, prepend=True),
                self._module.register_forward_hook(finish, always_call=True),
            ):
                yield

    def settle(self, exported: ExportedProgram, strided: set[str]) -> None:
        """Drops the writes that no call would see, and refuses a model that needs one which cannot be made.

        The strides of the `strided` placeholders decide what the model means.
        """
        specs = exported.graph_signature.input_specs
        for names, old, new, obstacle in self._replacements:
            targets = {
                *names,
                *(name for name, x in exported.constants.items() if storages(x) & storages(old)),
            }
            given = {x.arg.name for x in specs if x.target in targets}
            readers = [x for x in exported.graph.nodes if any(y.name in given for y in x.all_input_nodes)]
            write = None if obstacle else readers.pop()
            if all(_only_converts(x, new) for x in readers):
                if write is not None:
                    exported.graph.erase_node(write)
            elif obstacle or (given & strided and _strides(old) != _strides(new)):
                raise UnsupportedError(
                    f"the model replaces {names[0]} {obstacle or 'by a tensor with other strides'}"
                )
        if self._replacements:
            exported.graph_module.recompile()

    def _note(self, owner: Module, name: str, _new: Any) -> None:
        if threading.get_ident() == self._thread and isinstance(old := getattr(owner, name, None), Tensor):
            # A shared module is traced through several proxies, which have one dictionary.
            self._first.setdefault((id(vars(owner)), name), (owner, name, old))

    def _write_back(self, result: Any) -> Any:
        """Puts the old tensors back in their modules, and gives them the elements of the new ones."""
        if not self._first:
            return result
        final, assigned = _tensors_of(self._module), self._first.values()
        news = [getattr(owner, name, None) for owner, name, _ in assigned]
        for owner, name, old in assigned:
            setattr(owner, name, old)
        given = _tensors_of(self._module)
        for (_, name, old), new in zip(assigned, news, strict=True):
            if not is_same_view(old, new):
                names = [x for x in given if given[x] is old] or [name]
                self._replacements.append(_Replacement(names, old, new, _obstacle(old, new, given, final)))
        writes = [x for x in self._replacements if not x.obstacle]
        overwritten = storages([x.old for x in writes])

        def kept(x: Any) -> Any:
            return x.clone() if storages(x) & overwritten else x

        if any(storages(x) & overwritten for x in tree_leaves(result)):
            result = tree_map(kept, result)
        for old, new in [(x.old, kept(x.new)) for x in writes]:
            old.copy_(new)
        return result


def _tensors_of(module: Module) -> dict[str, Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return {**dict(parameters), **dict(module.named_buffers(remove_duplicate=False))}


def _obstacle(old: Tensor, new: Any, given: Mapping[str, Tensor], final: Mapping[str, Tensor]) -> str:
    """`given` and `final` have the model's tensors before and after the call."""
    if not any(x is old for x in given.values()):
        return "in a module that it only refers to; compile a module that contains that one"
    is_alike = isinstance(new, Tensor) and (new.dtype, new.dim()) == (old.dtype, old.dim())
    if not (
        is_alike and all(statically_known_true(a == b) for a, b in zip(old.shape, new.shape, strict=True))
    ):
        return "by a tensor of another shape or type"
    if shared := [
        name for name, x in given.items() if storages(x) & storages(old) and final.get(name) is not new
    ]:
        return f"although {shared[0]} shares its memory"
    tied = {given[name] for name in given if storages(final.get(name)) & storages(new)}
    if len(tied) > 1 and any(map(may_have_been_written, tied)):
        return "by a tensor that another attribute shares, and changes one of them in place"
    return ""


def _only_converts(reader: Node, new: Any) -> bool:
    """As in `self.table = self.table.to(dtype)`, which gives the same in every call."""
    if name_of(reader) == "_assert_tensor_metadata":
        return True
    is_new = name_of(reader) in ("to", "type_as") and is_same_view(reader.meta["val"], new)
    return is_new and not may_have_been_written(new)


def _strides(x: Tensor) -> list[int]:
    return [hint_of(stride) for size, stride in zip(x.shape, x.stride(), strict=True) if hint_of(size) != 1]
