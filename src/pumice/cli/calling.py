"""A program's nested arguments and results as flat, named arrays."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from pumice.cli.arrays import Reader, array_readers
from pumice.errors import InputError
from pumice.ir import Array
from pumice.ir.signature import Container, FixedLeaf, InputLeaf, Signature, SizeLeaf, Tree, leaves_of
from pumice.ir.symbolic import hint
from pumice.ir.types import numpy_type

Given = InputLeaf | SizeLeaf


def named_inputs(signature: Signature) -> dict[str, Given]:
    leaves = [leaf for name, tree in signature.parameters.items() for leaf in leaves_of(tree, name)]
    return {name: leaf for name, leaf in leaves if isinstance(leaf, Given)}


def named_outputs(signature: Signature) -> dict[str, Tree]:
    """In the order of `flat_results`. Those in a tuple or list are output.0, output.1 and so on."""
    result = signature.result
    has_names = isinstance(result, Container) and all(isinstance(key, str) for key in result.children)
    leaves = leaves_of(result, "" if has_names else "output")
    return {name: leaf for name, leaf in leaves if _is_numeric(leaf)}


def flat_results(tree: Tree, result: Any) -> list[Array]:
    if not isinstance(tree, Container):
        return [np.asarray(result)] if _is_numeric(tree) else []
    parts = tree.split(result) or {}
    return [array for key, child in tree.children.items() for array in flat_results(child, parts[key])]


def keywords(signature: Signature, files: Sequence[str] | None, invent: bool = False) -> dict[str, Any]:
    """The arguments of a call. With `invent`, and no files, they are made up, at the example's sizes."""
    leaves = named_inputs(signature)
    arrays = _invented(leaves) if invent and not files else _read(list(leaves), files or ())
    values = (_converted(name, leaf, arrays[name]) for name, leaf in leaves.items())
    return {name: _nested(tree, values) for name, tree in signature.parameters.items()}


def _is_numeric(leaf: Tree) -> bool:
    return not isinstance(leaf, FixedLeaf) or isinstance(leaf.value, int | float)


def _nested(tree: Tree, values: Iterator[Any]) -> Any:
    if isinstance(tree, Container):
        return tree.join([_nested(child, values) for child in tree.children.values()])
    return tree.value if isinstance(tree, FixedLeaf) else next(values)


def _read(names: list[str], items: Sequence[str]) -> dict[str, Array]:
    with ExitStack() as files:
        sources = []
        for item in items:
            name, is_named, path = item.partition("=")
            if not is_named or Path(item).exists():
                name, path = "", item
            readers = array_readers(Path(path), files.enter_context(Path(path).open("rb")))
            if name and len(readers) != 1 and name not in readers:
                raise InputError(f"{path} holds {', '.join(readers) or 'nothing'}; which is {name}?")
            sources.append((name, readers))
        return _matched(names, sources)


def _matched(names: list[str], sources: list[tuple[str, dict[str, Reader]]]) -> dict[str, Array]:
    """The entry for each input. A source is a file's entries, and the input that it was given for, if any."""
    named: dict[str, Array] = {}
    unnamed: list[Array] = []
    unknown: list[str] = []
    unused: list[str] = []
    for name, readers in sources:
        if name:
            chosen = {name: (readers.get(name) or next(iter(readers.values())))()}
        elif chosen := {key: read() for key, read in readers.items() if key in names}:
            unused += [key for key in readers if key not in chosen]
        elif "" in readers or len(readers) == len(names) == 1:
            unnamed += [read() for read in readers.values()]
        elif "arr_0" in readers:  # what `savez` calls its positional arguments
            unnamed += [readers[key]() for at in range(len(readers)) if (key := f"arr_{at}") in readers]
        else:
            unknown += readers
        if repeated := named.keys() & chosen.keys():
            raise InputError(f"the input {repeated.pop()} is given twice")
        named |= chosen
    missing, expected = [name for name in names if name not in named], ", ".join(names) or "none"
    unknown += [name for name in named if name not in names]
    if len(unnamed) < len(missing):  # then an unused entry may be a misspelt input
        unknown += unused
    if unknown:
        raise InputError(f"the model has no input {unknown[0]}; its inputs are {expected}")
    if len(unnamed) != len(missing):
        lack = (
            f"{', '.join(missing[len(unnamed) :])} is missing"
            if len(unnamed) < len(missing)
            else "that is too many"
        )
        raise InputError(f"got {len(named) + len(unnamed)} of the inputs, which are {expected}: {lack}")
    return named | dict(zip(missing, unnamed, strict=True))


def _converted(name: str, leaf: Given, array: Array) -> Any:
    """Floats may be rounded. No other conversion may change a number."""
    dtype = numpy_type(leaf.dtype if isinstance(leaf, InputLeaf) else "int64")
    if (array.dtype.kind in "cOSUMm" and dtype.kind != "c") or array.dtype.name.startswith("void"):
        raise InputError(f"input {name}: got {array.dtype}, expected {dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
    lost = converted != array if dtype.kind in "biu" else np.isfinite(array) & ~np.isfinite(converted)
    if lost.any():
        raise InputError(f"input {name}: it holds {array[lost].flat[0]}, which {dtype} cannot")
    if isinstance(leaf, SizeLeaf) and converted.size != 1:
        raise InputError(f"input {name}: got {converted.size} numbers, expected one")
    return converted if isinstance(leaf, InputLeaf) else converted.item()


def _invented(leaves: dict[str, Given]) -> dict[str, Array]:
    """Integers are one, which is in range as a token, true as a mask and safe as a divisor."""
    random, arrays = np.random.default_rng(0), dict[str, Array]()
    for name, leaf in leaves.items():
        if isinstance(leaf, SizeLeaf):
            arrays[name] = np.array(hint(leaf.size))
        else:
            shape = [hint(size) for size in leaf.shape]
            arrays[name] = random.standard_normal(shape) if "float" in leaf.dtype else np.ones(shape, np.int8)
    return arrays
