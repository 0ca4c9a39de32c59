"""The device's random generator: a seed, and how many operators have drawn from it."""

import hashlib
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_STATE = struct.Struct("<QQ")
_lock = threading.Lock()
_cpu_lock = threading.RLock()
"""Else one thread would take another's seed for the CPU's own state, and put that back."""
_state = [torch.initial_seed(), 0]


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
