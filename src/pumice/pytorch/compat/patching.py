"""Replacing other packages' functions and classes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from torch.jit import _builtins


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` takes the original function, and then each call's arguments."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    _replace(owner, name, wrapped)


def divert(owner: Any, name: str, make: Callable[..., Any]) -> None:
    """Calling the class gives what `make` does, unless that is None. To `isinstance` it is unchanged."""
    original = getattr(owner, name)

    class Diverting(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*args, **kwargs)
            made = make(*args, **kwargs)
            return original(*args, **kwargs) if made is None else made

        def __instancecheck__(cls, item: object) -> bool:
            return isinstance(item, original) if cls is stand_in else bool(super().__instancecheck__(item))

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, original) if cls is stand_in else bool(super().__subclasscheck__(kind))

    stand_in = Diverting(name, (original,), {"__module__": owner.__name__, "__doc__": original.__doc__})
    _replace(owner, name, stand_in)


@contextmanager
def replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Sets an attribute for the block. It need not exist: some do only in some versions of PyTorch."""
    had_one, original = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if had_one:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


def _replace(owner: Any, name: str, replacement: Any) -> None:
    if (
        operator := _builtins._find_builtin(getattr(owner, name))
    ) is not None:  # TorchScript knows it by identity
        _builtins._register_builtin(replacement, operator)
    setattr(owner, name, replacement)
