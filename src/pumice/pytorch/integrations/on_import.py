"""Applies each library's adapter once that library is imported, whether before or after Pumice."""

import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Adapter = Callable[[Any], None]


class _Finder:
    """Finds nothing itself, but has the modules that it waits for adapted as soon as they have run."""

    def __init__(self) -> None:
        self.adapters: dict[str, list[Adapter]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.adapters:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.adapters[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, adapters: list[Adapter]) -> None:
        self._loader, self._adapters = loader, adapters

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        for adapter in self._adapters:
            _apply(adapter, module)


_finder = _Finder()


def adapts(name: str) -> Callable[[Adapter], Adapter]:
    """The function is given the module of that name."""

    def register(adapter: Adapter) -> Adapter:
        if sys.modules.get(name) is not None:
            _apply(adapter, sys.modules[name])
        else:
            _finder.adapters.setdefault(name, []).append(adapter)
        if _finder not in sys.meta_path:
            sys.meta_path.insert(0, _finder)
        return adapter

    return register


def _apply(adapter: Adapter, module: ModuleType) -> None:
    try:
        adapter(module)
    except AttributeError as error:  # another version of the library must still import
        warnings.warn(f'Pumice cannot adapt this version of {module.__name__} to "vk": {error}', stacklevel=2)


def rebind(original: object, replacement: object) -> None:
    """In every module that has imported `original` already."""
    for module in [x for x in list(sys.modules.values()) if type(x) is ModuleType]:
        for name in [name for name, item in list(vars(module).items()) if item is original]:
            setattr(module, name, replacement)
