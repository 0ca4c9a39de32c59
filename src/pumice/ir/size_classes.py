"""Choices that depend on symbolic sizes.

A compiled program tunes its kernels for the example's sizes, and runs them for all. A plan of the "vk" device
is instead lowered under `guarded`: every choice becomes a guard, and a call that fails one gets another plan.
The guards cut the sizes into a few classes, and a call's kernels never depend on which call came first.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from pumice.errors import UnsupportedError
from pumice.ir.symbolic import Size, at_most, hint

_guards: ContextVar[list[Size] | None] = ContextVar("guards", default=None)


@contextmanager
def guarded() -> Iterator[list[Size]]:
    """Collects expressions that must not be negative for the choices made in the block to stand."""
    guards: list[Size] = []
    token = _guards.set(guards)
    try:
        yield guards
    finally:
        _guards.reset(token)


@contextmanager
def unguarded() -> Iterator[None]:
    """For a kernel that has symbols of its own, and must serve all their values."""
    token = _guards.set(None)
    try:
        yield
    finally:
        _guards.reset(token)


def is_guarded() -> bool:
    return _guards.get() is not None


def likely_at_most(left: Size, right: Size) -> bool:
    """Whether it is so for the example. Unless guarded, other calls may differ."""
    holds = hint(left) <= hint(right)
    if (guards := _guards.get()) is not None:
        guards.append(right - left if holds else left - right - 1)
    return holds


def surely_at_most(left: Size, right: Size) -> bool:
    """Whether it is so for every call, by proof or by a guard."""
    return at_most(left, right) or (is_guarded() and likely_at_most(left, right))


def typical(size: Size, classes: Sequence[int]) -> int:
    """The value to tune for. If guarded, that is the first of `classes` to reach it, or else the last."""
    if isinstance(size, int) or not is_guarded():
        return hint(size)
    return next((bound for bound in classes[:-1] if likely_at_most(size, bound)), classes[-1])


def pinned(size: Size, what: str) -> int:
    """The size as a number, for a graph whose very structure depends on it."""
    if not (surely_at_most(size, hint(size)) and surely_at_most(hint(size), size)):
        raise UnsupportedError(f"{what} is dynamic")
    return hint(size)
