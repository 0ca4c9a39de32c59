"""Counts the writes to the storages whose contents have been copied to a device.

A version counter belongs to a tensor, not to its storage, and `.data` makes a tensor with a new one. So a
storage's count adds up the counters of all its tensors, and the writes that hooks or comparisons have found.
"""

import ctypes
import gc
import threading
import weakref
from collections.abc import Collection
from functools import cache

import torch
from torch import Tensor

from pumice.pytorch.compat import write_hooks
from pumice.pytorch.compat.tensor_internals import (
    has_storage,
    identity,
    storage_identity,
    storage_references,
    version,
    version_counter,
)
from pumice.pytorch.weights.mappings import is_private_file

_SOLE_USERS = 2
"""The references to a storage that has one tensor: that, and its own Python object."""
_MOST_COUNTERS = 16
_watched: dict[int, "Watched"] = {}
lock = threading.RLock()


class Watched:
    """One storage. It has no reference to its tensors: `swap_tensors` refuses even those with a weak one."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._key = key = identity(storage)
        self._storage = weakref.ref(storage, lambda _, forget=_watched.pop: forget(key, None))  # type: ignore[misc]
        self._place: tuple[int, bool | None] = 0, None
        self._counters: list[Tensor] = []
        self._known: dict[int, int] = {}
        """The address of the first element of each tensor that has been used, by the tensor's identity."""
        self._found = 0
        self._copy: tuple[int, bytearray] | None = None
        self.nbytes = 0
        self.is_exposed = False
        """Whether it can be written in ways that leave no trace."""
        self.has_unknown_tensors = True
        """Whether it may have tensors whose counters are not among those that are added up."""
        self.was_warned_of = False

    def writes(self) -> int:
        count = self._found
        for counter in self._counters:
            count += version(counter)
        return count

    def note_write(self) -> None:
        self._found += 1

    def refresh(self, tensor: Tensor, address: int) -> None:
        """Before each use of `tensor`, whose elements begin at `address`."""
        storage = tensor.untyped_storage()
        has_aliases = self.has_unknown_tensors or len(self._counters) > 1
        is_resizable = storage.resizable()
        if (
            not has_aliases
            and is_resizable == self._place[1]
            and self._known.get(identity(tensor)) == address
        ):
            return
        if self._place != (place := (storage.data_ptr(), is_resizable)):
            self._place, self.nbytes = place, storage.nbytes()
            self.note_write()
            # Memory that cannot be resized belongs to someone else, or has been handed to NumPy.
            is_foreign = not is_resizable and not is_private_file(storage.data_ptr())
            self.is_exposed |= is_foreign or (tensor.is_cpu and storage.is_shared())
        if has_aliases and storage_references(self._key) <= _SOLE_USERS:
            self._drop_counters()
            self.complete()
        if identity(tensor) not in self._known:
            self.add(tensor)
        self._known[identity(tensor)] = address

    def add(self, tensor: Tensor) -> None:
        """Count the writes through `tensor` and its views from now on."""
        if tensor.is_inference():  # it has no counter
            self.is_exposed = True
            return
        counter = version_counter(tensor, _nothing(tensor.device))
        self._found -= version(counter)
        self._counters.append(counter)

    def add_alias(self, alias: Tensor) -> None:
        """Like `add`, for a loop that may make any number of them."""
        if len(self._counters) >= _MOST_COUNTERS:
            self._drop_counters()
            self.has_unknown_tensors = True
        self.add(alias)

    def complete(self) -> None:
        """Note that all its tensors are known from now on."""
        if self.has_unknown_tensors:
            self.has_unknown_tensors = False
            if self._copy is None:
                self.note_write()
            else:
                self.compare()

    def compare(self) -> None:
        """Read all of it, and note a write if it differs from the last time."""
        storage = self._storage()
        assert storage is not None
        storage = storage.cpu()
        contents = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        if self._copy is None or self._copy[0] != self.writes() or self._copy[1] != contents:
            self.note_write()
            self._copy = self.writes(), bytearray(contents)

    def _drop_counters(self) -> None:
        self._found, self._counters, self._known = self.writes(), [], {}


def watch(tensor: Tensor, address: int) -> Watched:
    """Hold `lock`. `address` is that of the tensor's first element."""
    if (watched := _watched.get(key := storage_identity(tensor))) is None:
        _install_hooks()
        write_hooks.on_next_reset(_Everything)
        watched = _watched[key] = Watched(tensor.untyped_storage())
    watched.refresh(tensor, address)
    return watched


def watching(tensor: object) -> Watched | None:
    try:
        is_dense = issubclass(type(tensor), Tensor) and has_storage(tensor)
        return _watched.get(storage_identity(tensor)) if is_dense else None
    except RuntimeError:  # some wrappers refuse to show their storage
        return None


def all_watched() -> list[Watched]:
    return list(_watched.values())


def find_tensors(storages: Collection[Watched]) -> None:
    """Search the heap for their tensors. Only Python's matter: autograd's own never write."""
    gc.unfreeze()  # frozen objects are not listed, and freezing again would also keep newer ones for ever
    for candidate in gc.get_objects():
        if issubclass(type(candidate), Tensor) and (watched := watching(candidate)) and watched in storages:
            watched.add(candidate)
    for watched in storages:
        watched.complete()


class _Everything:
    @staticmethod
    def reset() -> None:
        with lock:
            _watched.clear()


@cache
def _install_hooks() -> None:
    def written(tensor: Tensor) -> None:
        if watched := watching(tensor):
            with lock:
                watched.note_write()

    def announced(tensor: Tensor) -> None:
        if watching(tensor) and tensor.is_inference():  # any other has a new version, if it was written
            written(tensor)

    def aliased(tensor: Tensor) -> None:
        if watched := watching(tensor):
            with lock:
                watched.add_alias(tensor)

    write_hooks.install(written, announced, aliased)


@cache
def _nothing(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, device=device)
