"""Where operators get their seeds: the device's own generator, a seed and a count, or a `Generator`."""

import hashlib
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import torch

from pumice.pytorch.compat import hooks
from pumice.pytorch.compat.tensor_internals import identity

_STATE = struct.Struct("<QQ")
_lock = threading.Lock()
_cpu_lock = threading.RLock()
"""Else one thread would take another's seed for the CPU's own state, and put that back."""
_state = [torch.initial_seed(), 0]


class Generator(torch.Generator):
    """PyTorch cannot make one for this device. This is the CPU's, from which each operator draws its seed."""

    def __new__(cls, *_: Any, **__: Any) -> "Generator":
        generator: Generator = super().__new__(cls)
        _generators[identity(generator)] = generator
        return generator

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(hooks.NAME)

    def clone_state(self) -> "Generator":
        (other := Generator()).set_state(self.get_state())
        return other

    def __reduce__(self) -> Any:
        return torch.Generator, (hooks.NAME,), super().__reduce__()[2]


_generators: WeakValueDictionary[int, Generator] = WeakValueDictionary()
"""The dispatcher hands kernels a plain wrapper, so they are known by their C++ objects."""
_chosen: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)


def taking_generators(run: Callable[..., Any]) -> Callable[..., Any]:
    """A random operator, with a "vk" generator among its arguments turned into the source of its seed."""

    def is_ours(item: Any) -> bool:
        return isinstance(item, torch.Generator) and identity(item) in _generators

    def call(*args: Any, **kwargs: Any) -> Any:
        if (generator := next(filter(is_ours, (*args, *kwargs.values())), None)) is None:
            return run(*args, **kwargs)
        token = _chosen.set(generator)
        try:
            return run(
                *(None if x is generator else x for x in args),
                **{name: None if x is generator else x for name, x in kwargs.items()},
            )
        finally:
            _chosen.reset(token)

    return call


def initial_seed() -> int:
    return _state[0]


def restart(seed: int) -> None:
    _state[:] = seed % 2**64, 0


def state() -> bytes:
    return _STATE.pack(*_state)


def restore(saved: bytes) -> None:
    if len(saved) != _STATE.size:
        raise RuntimeError(f'a "vk" generator\'s state has {_STATE.size} bytes, not {len(saved)}')
    _state[:] = _STATE.unpack(saved)


def next_seed() -> bytes:
    """Eight bytes, for one operator or one compiled call."""
    if (generator := _chosen.get()) is not None:
        return bytes(torch.randint(256, (8,), generator=generator, device="cpu").tolist())
    with _lock:
        _state[1] += 1
        return hashlib.blake2b(state(), digest_size=8).digest()


def next_words() -> tuple[int, ...]:
    return struct.unpack("<II", next_seed())


@contextmanager
def on_cpu() -> Iterator[None]:
    """The CPU's generator follows this one for the block, and is then put back."""
    with _cpu_lock:
        before = torch.get_rng_state()
        torch.default_generator.manual_seed(int.from_bytes(next_seed(), "little"))
        try:
            yield
        finally:
            torch.set_rng_state(before)
