"""A translation as an entry of the cache: compressed JSON that names the model's tensors, and holds none."""

import builtins
import json
import struct
import zlib
from collections.abc import Collection, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from pumice.archive.graphs import read_graph, write_graph
from pumice.archive.inline import WeightTable, read_inline, write_inline
from pumice.archive.primitives import Writing
from pumice.archive.signatures import read_tree, write_tree
from pumice.archive.sizes import SizeReader, SizeWriter
from pumice.errors import UnsupportedError
from pumice.ir import Graph, Origin
from pumice.ir.signature import Guard
from pumice.ir.weight import Weight
from pumice.pytorch.capture.fingerprint import Fingerprint, place_of
from pumice.pytorch.capture.held_warnings import HeldWarning
from pumice.pytorch.capture.translation import Translation
from pumice.pytorch.tensors import to_array
from pumice.pytorch.weights.changes import unexposed

_MOST_STORED_BYTES = 1 << 20
"""Of constants that capturing computed. With more, an entry is not worth its room."""


def encode(
    translation: Translation, warned: Sequence[HeldWarning], bound: Collection[Weight], key: Fingerprint
) -> bytes:
    """The `bound` weights are the model's tensors of the same names. Raises if anything would be lost."""
    sizes, weights = SizeWriter(), WeightTable()
    origins: dict[Origin | None, int] = {}
    document = write_graph(
        translation.graph, Writing(sizes, weights), lambda x: origins.setdefault(x, len(origins))
    )
    stored = [x for x in (*weights.constants, *weights.states) if x not in bound]
    if sum(x.array.nbytes for x in stored) > _MOST_STORED_BYTES:
        raise UnsupportedError("its constants are too large")
    document |= {
        "constants": [x.name if x in bound else write_inline(x) for x in weights.constants],
        "states": [x.name if x in bound else write_inline(x) for x in weights.states],
        "origins": [_write_origin(x, key) for x in origins],
        "arguments": [write_tree(x, sizes) for x in translation.arguments],
        "results": [write_tree(x, sizes) for x in translation.results],
        "written": list(translation.written.items()),
        "guards": [(sizes.size(x.slack), x.text) for x in translation.guards],
        "warnings": [(x.message, x.category.__name__, x.filename, x.lineno) for x in warned],
        "symbols": sizes.symbols,
    }
    text = json.dumps(document, separators=(",", ":"))
    if not _are_identical(_read(json.loads(text), weights, key), (translation, list(warned))):
        raise UnsupportedError("it would not be read back as it is")
    return zlib.compress(text.encode(), 1)


def decode(data: bytes, key: Fingerprint) -> tuple[Translation, list[HeldWarning]]:
    """Its weights are the model's tensors as they are now."""
    document = json.loads(zlib.decompress(data))
    constants, states = ([_read_weight(x, key) for x in document[kind]] for kind in ("constants", "states"))
    return _read(document, WeightTable(constants, [Weight(x.name, x.array.copy()) for x in states]), key)


def _read(document: Any, weights: WeightTable, key: Fingerprint) -> tuple[Translation, list[HeldWarning]]:
    sizes, places = SizeReader(document["symbols"]), list(key.places)
    translation = Translation(
        read_graph(document, sizes, weights, [_read_origin(x, places) for x in document["origins"]]),
        [read_tree(x, sizes) for x in document["arguments"]],
        [read_tree(x, sizes) for x in document["results"]],
        dict(document["written"]),
        tuple(Guard(sizes.size(slack), text) for slack, text in document["guards"]),
    )
    categories = {name: x for name, x in vars(builtins).items() if name.endswith("Warning")}
    return translation, [HeldWarning(text, categories[kind], *at) for text, kind, *at in document["warnings"]]


def _read_weight(item: Any, key: Fingerprint) -> Weight:
    if isinstance(item, str):
        return Weight(item, to_array(unexposed(key.tensors[item])))
    return read_inline(item)


def _write_origin(origin: Origin | None, key: Fingerprint) -> Any:
    if origin is None:
        return None
    place = place_of(origin)
    return origin.operator, key.places[place] if place != Origin("") else None, origin.keeps_precision


def _read_origin(item: Any, places: Sequence[Origin]) -> Origin | None:
    if item is None:
        return None
    place = Origin("") if item[1] is None else places[item[1]]
    return Origin(item[0], place.module, place.line, item[2])


def _are_identical(a: Any, b: Any) -> bool:
    """Stricter than `==`, which takes 1 for 1.0 and ignores some fields. Weights go by identity."""
    if type(a) is not type(b):
        return False
    if isinstance(a, Graph):
        return _are_identical(_flattened(a), _flattened(b))
    if is_dataclass(a):
        return all(_are_identical(getattr(a, x.name), getattr(b, x.name)) for x in fields(a))
    if isinstance(a, dict):
        return _are_identical(list(a.items()), list(b.items()))
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(_are_identical, a, b))
    return struct.pack("d", a) == struct.pack("d", b) if isinstance(a, float) else bool(a == b)


def _flattened(graph: Graph) -> Any:
    numbers = {value: number for number, value in enumerate(graph.values)}
    values = [(x.op, x.type, x.origin, [numbers[y] for y in x.operands]) for x in graph.values]
    return values, [numbers[x] for x in graph.inputs], [numbers[x] for x in graph.outputs]
