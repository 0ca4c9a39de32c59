"""Reading JSON that anyone may have written. What is wrong with it becomes a FormatError that says where."""

import json
import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from pumice.errors import FormatError, UnsupportedError

T = TypeVar("T")
MOST_NESTING = 100
MOST_AXES = 64


@contextmanager
def reading(part: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise FormatError(f"{part} is damaged: {reprlib.repr(error.args[0])} is missing") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"{part} is damaged: {str(error)[:300]}") from error


def parse(text: str | bytes) -> Any:
    try:
        document = json.loads(text)
    except RecursionError:
        document = None
    else:
        if not is_too_deep(document):
            return document
    raise ValueError(f"it nests more than {MOST_NESTING} deep")


def is_too_deep(document: Any) -> bool:
    level = [document]
    for _ in range(MOST_NESTING):
        nested = (x.values() if type(x) is dict else x for x in level if type(x) in (dict, list))
        level = [item for items in nested for item in items]
    return bool(level)


def of(kind: type[T], item: Any) -> T:
    if type(item) is not kind or (isinstance(item, int) and abs(item) > 2**63):
        raise TypeError(f"got {reprlib.repr(item)}, expected a {kind.__name__}")
    return item


def integers(items: Any) -> tuple[int, ...]:
    return tuple(of(int, item) for item in few(items, MOST_AXES))


def dimensions(items: Any) -> tuple[int, ...]:
    shape = integers(items)
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**48:
        raise ValueError(f"{reprlib.repr(items)} is no shape")
    return shape


def few(items: Any, most: int) -> list[Any]:
    if len(of(list, items)) > most:
        raise ValueError(f"a list has {len(items)} items, and may have {most}")
    return list(items)


def choice(table: Mapping[str, T], name: Any) -> T:
    if of(str, name) not in table:
        raise ValueError(f"{reprlib.repr(name)} is unknown")
    return table[name]


def numbered(table: Sequence[T], number: Any) -> T:
    if not 0 <= of(int, number) < len(table):
        raise ValueError(f"it refers to number {number} of {len(table)}")
    return table[int(number)]


def write_plain(item: Any) -> Any:
    """None, a number, a string or a tuple of them. JSON has no infinity or NaN."""
    if type(item) is float and not math.isfinite(item):
        return {"float": str(item)}
    if isinstance(item, tuple):
        return {"tuple": [write_plain(part) for part in item]}
    if item is None or type(item) in (bool, int, float, str):
        return item
    raise UnsupportedError(f"a {type(item).__name__} among the model's arguments or results cannot be saved")


def read_plain(item: Any) -> Any:
    if type(item) is dict:
        return (
            float(of(str, item["float"]))
            if "float" in item
            else tuple(map(read_plain, of(list, item["tuple"])))
        )
    if type(item) is list:
        raise TypeError("got a list, expected a plain value")
    return item
