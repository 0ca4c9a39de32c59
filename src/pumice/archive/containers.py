"""Tuples, dicts and objects that hold arguments or results, as templates with a place for each child.

A file must run no code. So a template's class is used only if the process has imported it already and
it is known to be mere data. Otherwise a stand-in with the same items or attributes is made.
"""

import sys
from collections import OrderedDict, namedtuple
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from pumice.archive import fields
from pumice.errors import UnsupportedError
from pumice.ir.signature import Container, Tree

_DATA_MODULES = ("transformers.cache_utils",)
_KINDS: dict[str, type] = {"tuple": tuple, "list": list, "dict": dict, "object": object}


class Record(dict[Any, Any]):
    """Stands in for an output class of transformers: items are also attributes, and have positions."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int):
            raise KeyError(key)
        return list(self.values())[key]


@dataclass(frozen=True)
class _Place:
    number: int


@dataclass(frozen=True)
class _TorchName:
    """A dtype or a device."""

    name: str


@dataclass(frozen=True)
class _Template:
    kind: type
    items: dict[Any, Any]
    class_name: str


def write_container(container: Container) -> Any:
    if container.template is not None:
        return container.template
    places = [_Place(number) for number in range(len(container.children))]
    if issubclass(container.kind, dict) and list(container.children) != list(range(len(places))):
        return _described("dict", container.kind, dict(zip(container.children, places, strict=True)))
    try:
        return _describe(container.join(places))
    except Exception as error:
        raise UnsupportedError(f"a {container.kind.__name__} cannot be saved: {error}") from error


def read_container(document: Any, children: Sequence[Tree]) -> Container:
    template = _read(document)
    if not isinstance(template, _Template):
        raise ValueError("a container holds nothing")
    paths = _paths(template)
    if sorted(number for number, _ in paths) != list(range(len(children))):
        raise ValueError("a container's places do not match its children")
    keys = [".".join(map(str, path)) if len(path) > 1 else path[0] for _, path in sorted(paths)]
    if len(set(keys)) < len(keys):
        raise ValueError("a container's children have equal names")
    is_flat = template.kind is not object and list(template.items) == keys

    def split(given: Any) -> dict[Any, Any] | None:
        if is_flat:
            return dict(given if template.kind is dict else enumerate(given))
        found: dict[int, Any] = {}
        return {key: found[at] for at, key in enumerate(keys)} if _match(template, given, found) else None

    if is_flat and template.kind is not dict:
        keys = list(range(len(keys)))
    return Container(
        template.kind,
        dict(zip(keys, children, strict=True)),
        split,
        lambda items: _build(template, items),
        document,
    )


def _describe(item: Any) -> Any:
    kind = type(item)
    if isinstance(item, _Place):
        return {"child": item.number}
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device"):
        return {"torch": str(item)}
    if isinstance(item, tuple | list):
        names = getattr(kind, "__match_args__", None) or range(len(item))
        return _described(
            "tuple" if isinstance(item, tuple) else "list", kind, dict(zip(names, item, strict=True))
        )
    if isinstance(item, dict):
        return _described("dict", kind, item)
    if hasattr(item, "__dict__") and not callable(item):
        return _described("object", kind, vars(item))
    return {"plain": fields.write_plain(item)}


def _described(form: str, kind: type, items: Mapping[Any, Any]) -> Any:
    name = "" if kind in (tuple, list, dict) else f"{kind.__module__}:{kind.__qualname__}"
    pairs = [[fields.write_plain(key), _describe(item)] for key, item in items.items()]
    return {"form": form, "class": name, "items": pairs}


def _read(item: Any) -> Any:
    if "child" in fields.of(dict, item):
        return _Place(fields.of(int, item["child"]))
    if "torch" in item:
        return _TorchName(fields.of(str, item["torch"]))
    if "plain" in item:
        return fields.read_plain(item["plain"])
    kind = fields.choice(_KINDS, item["form"])
    items = {fields.read_plain(key): _read(part) for key, part in fields.of(list, item["items"])}
    if kind is object and not all(isinstance(key, str) for key in items):
        raise ValueError("an attribute's name is no string")
    return _Template(kind, items, fields.of(str, item["class"]))


def _paths(item: Any) -> list[tuple[int, tuple[Any, ...]]]:
    if isinstance(item, _Template):
        return [(at, (key, *path)) for key, part in item.items.items() for at, path in _paths(part)]
    return [(item.number, ())] if isinstance(item, _Place) else []


def _match(item: Any, given: Any, found: dict[int, Any]) -> bool:
    """Whether `given` differs from the template only in its children, which go into `found`."""
    if isinstance(item, _Place):
        found[item.number] = given
        return True
    if not isinstance(item, _Template):
        return str(given) == item.name if isinstance(item, _TorchName) else repr(given) == repr(item)
    if item.kind in (tuple, list):
        is_alike = isinstance(given, tuple | list) and len(given) == len(item.items)
        parts = dict(zip(item.items, given, strict=True)) if is_alike else None
    else:
        parts = dict(given) if isinstance(given, Mapping) else getattr(given, "__dict__", None)
    if parts is None or parts.keys() != item.items.keys():
        return False
    return all(_match(part, parts[key], found) for key, part in item.items.items())


def _build(item: Any, children: Sequence[Any]) -> Any:
    if isinstance(item, _Place):
        return children[item.number]
    if isinstance(item, _TorchName):
        return _torch_object(item.name)
    if not isinstance(item, _Template):
        return item
    parts, found = (
        {key: _build(part, children) for key, part in item.items.items()},
        _imported(item.class_name),
    )
    if item.kind is list:
        return list(parts.values())
    if item.kind is tuple:
        return _tuple(found, parts) if item.class_name else tuple(parts.values())
    if item.kind is dict:
        if (
            found
            and issubclass(found, dict)
            and is_dataclass(found)
            and parts.keys() <= found.__dataclass_fields__.keys()
        ):
            return found(**parts)
        return OrderedDict(parts) if found is OrderedDict else Record(parts) if item.class_name else parts
    made = object.__new__(found) if found and _is_data(found) else SimpleNamespace()
    vars(made).update(parts)
    return made


def _is_data(kind: Any) -> bool:
    is_bare = kind.__new__ is object.__new__ and kind.__dictoffset__ and not hasattr(kind, "__del__")
    return bool(is_bare and (is_dataclass(kind) or kind.__module__ in _DATA_MODULES))


def _tuple(found: Any, parts: Mapping[Any, Any]) -> Any:
    if found and issubclass(found, tuple) and getattr(found, "__match_args__", None) == tuple(parts):
        return found(parts.values()) if hasattr(found, "n_fields") else tuple.__new__(found, parts.values())
    is_named = all(isinstance(key, str) for key in parts)
    return _named_tuple(tuple(parts))(*parts.values()) if is_named else tuple(parts.values())


@lru_cache
def _named_tuple(names: tuple[str, ...]) -> Any:
    return namedtuple("Result", names, rename=True)


def _imported(class_name: str) -> type | None:
    """Finds a class without importing anything: a lazy module would import on an attribute lookup."""
    module, _, path = class_name.partition(":")
    found: Any = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found if isinstance(found, type) else None


def _torch_object(name: str) -> Any:
    if (torch := sys.modules.get("torch")) is None:
        return name
    found = vars(torch).get(name.removeprefix("torch."))
    return found if isinstance(found, torch.dtype) else torch.device(name)
