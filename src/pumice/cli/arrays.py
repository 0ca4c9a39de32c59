"""Arrays in .npy, .npz and .safetensors files."""

import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np

from pumice.archive import replacing
from pumice.archive.tensor_file import TensorFile, write_tensors
from pumice.errors import FormatError, InputError
from pumice.ir import Array, DType
from pumice.ir.weight import Weight

_SUFFIXES = (".npy", ".npz", ".safetensors")
Reader = Callable[[], Array]


def array_readers(path: Path, file: BinaryIO) -> dict[str, Reader]:
    """By name; that of a .npy file's array is empty. The contents decide the format, not the suffix.

    An entry is read only when its reader is called, so the others may hold anything.
    """

    def read(load: Callable[[str], object], name: str) -> Array:
        with _reading(f"{name} in {path}" if name else path):
            return np.asarray(load(name))

    start = file.read(9)
    file.seek(0)
    with _reading(path):
        if start.startswith(b"\x93NUMPY"):
            return {"": partial(read, lambda _: np.load(file), "")}
        if start.startswith(b"PK"):
            archive = np.load(file)
            return {name: partial(read, archive.__getitem__, name) for name in archive}
        if start[8:] == b"{":
            tensors = TensorFile(file)
            return {name: partial(read, lambda x: tensors.tensor(x).read(), name) for name in tensors.names()}
    raise InputError(
        f"Cannot read {path}: it is {'no .npy, .npz or .safetensors file' if start else 'empty'}"
    )


@contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except (FormatError, ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {what}: {error}") from error


def check_output(path: Path, names: list[str]) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path}: the output must end in {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]}")
    if path.suffix.lower() == ".npy" and len(names) != 1:
        raise InputError(
            f"{path}: a .npy file holds one array, but the results are {', '.join(names)}; use .npz"
        )


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    with replacing(path) as file:
        if path.suffix.lower() == ".safetensors":
            write_tensors(file, {name: Weight(name, array) for name, array in arrays.items()}, {})
        elif path.suffix.lower() == ".npy":
            np.save(file, _for_numpy(next(iter(arrays.values()))))
        else:
            with zipfile.ZipFile(file, "w") as archive:  # `savez` would take some names for its own arguments
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, _for_numpy(array))


def _for_numpy(array: Array) -> Array:
    """NumPy's files have no bfloat16."""
    return array.astype(np.float32) if DType.of(array.dtype) is DType.BFLOAT16 else array
