"""The table of weights and states, and the tensors behind it."""

import zlib
from collections.abc import Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from pumice.archive import fields
from pumice.errors import FormatError
from pumice.ir import Array, DType
from pumice.ir.weight import LazyWeight, Weight, zeros

_CHECKING_THREADS = 4
DTYPES = {dtype.value: dtype for dtype in DType}


class WeightWriter:
    """Equal contents are stored once, whoever has them."""

    def __init__(self, current: Mapping[Weight, Weight]) -> None:
        """`current` has what calls have made of each state."""
        self._current = current
        self._numbers: dict[Weight, int] = {}
        self._names: dict[Hashable, str] = {}
        self.tensors: dict[str, Weight] = {}
        self.tables: dict[str, Any] = {"weights": [], "states": [], "checksums": {}}

    def constant(self, weight: Weight) -> int:
        if weight not in self._numbers:
            entry: dict[str, Any] = {"name": weight.name}
            if weight.dtype.kind == "c":
                pairs = np.stack([weight.array.real, weight.array.imag], -1)
                entry |= {"tensor": self._store(Weight(weight.name, pairs)), "complex": True}
            else:
                entry["tensor"] = self._store(weight)
            self._add("weights", weight, entry)
        return self._numbers[weight]

    def state(self, weight: Weight) -> int:
        if weight not in self._numbers:
            now = self._current.get(weight, weight)
            first, last = (self._store(x) if any(map(np.any, x.pieces())) else None for x in (weight, now))
            type = {"dtype": weight.dtype.name, "shape": list(weight.shape)}
            self._add("states", weight, {"name": weight.name, **type, "first": first, "current": last})
        return self._numbers[weight]

    def _add(self, table: str, weight: Weight, entry: dict[str, Any]) -> None:
        self._numbers[weight] = len(self.tables[table])
        self.tables[table].append(entry)

    def _store(self, weight: Weight) -> str:
        if (key := weight.fingerprint()) not in self._names:
            name = weight.name
            while name in self.tensors or name == "__metadata__":
                name = f"{weight.name}#{len(self.tensors)}" if name == weight.name else f"{name}'"
            self._names[key], self.tensors[name] = name, weight
            self.tables["checksums"][name] = _checksum(weight.elsewhere())
        return self._names[key]


class WeightReader:
    def __init__(self, document: Mapping[str, Any], tensors: Mapping[str, LazyWeight]) -> None:
        self._tensors, self._checksums = tensors, fields.of(dict, document["checksums"])
        if odd := self._checksums.keys() ^ tensors.keys():
            raise ValueError(f"the tensor {min(odd)[:80]!r} is missing, or does not belong")
        self._complex: dict[str, LazyWeight] = {}
        self.constants = [self._constant(entry) for entry in fields.of(list, document["weights"])]
        self.states: list[Weight] = []
        self.current: dict[Weight, Weight] = {}
        for entry in fields.of(list, document["states"]):
            first, current = (self._state(entry, entry[moment]) for moment in ("first", "current"))
            self.states.append(first)
            if entry["first"] != entry["current"]:
                self.current[first] = current

    def check_contents(self) -> None:
        with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
            found = pool.map(_checksum, self._tensors.values())
            for name, checksum in zip(self._tensors, found, strict=True):
                if checksum != self._checksums[name]:
                    pool.shutdown(cancel_futures=True)
                    raise FormatError(f"the tensor {name[:80]!r} has been altered: its checksum is wrong")

    def detach(self) -> None:
        """Read what is still only in the file, before that is closed."""
        arrays: dict[int, Array] = {}
        in_file = set(map(id, [*self._tensors.values(), *self._complex.values()]))
        for weight in *self.constants, *self.states:
            if (source := id(weight.elements)) in in_file:
                if source not in arrays:
                    arrays[source] = weight.array
                weight.elements = arrays[source]

    def _constant(self, entry: Any) -> Weight:
        name, tensor = fields.of(str, entry["name"]), fields.choice(self._tensors, entry["tensor"])
        if not entry.get("complex"):
            return Weight(name, tensor)
        if tensor.shape[-1:] != (2,) or tensor.dtype not in (np.float32, np.float64):
            raise ValueError("a complex weight is not made of pairs of floats")
        numbers = LazyWeight(np.dtype(f"c{2 * tensor.dtype.itemsize}"), tensor.shape[:-1], tensor.pieces)
        return Weight(name, self._complex.setdefault(entry["tensor"], numbers))

    def _state(self, entry: Any, stored: Any) -> Weight:
        dtype, shape = fields.choice(DTYPES, entry["dtype"]).numpy, fields.dimensions(entry["shape"])
        tensor = zeros(dtype, shape) if stored is None else fields.choice(self._tensors, stored)
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise ValueError("a state's tensor is not of the state's type")
        return Weight(fields.of(str, entry["name"]), tensor)


def _checksum(tensor: LazyWeight) -> int:
    total = zlib.crc32(f"{tensor.dtype.name}{list(tensor.shape)}".encode())
    for piece in tensor.pieces():
        total = zlib.crc32(piece.data, total)
    return total
