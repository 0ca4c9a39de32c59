"""Arrays in .npy, .npz and .safetensors files."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError

import numpy as np

from pumice.archive import replacing
from pumice.archive.tensor_file import TensorFile, write_tensors
from pumice.errors import FormatError, InputError
from pumice.ir import Array, DType
from pumice.ir.weight import Weight

_SUFFIXES = (".npy", ".npz", ".safetensors")


def read_arrays(path: Path) -> dict[str, Array]:
    """By name; that of a .npy file's array is empty. The contents decide the format, not the suffix."""
    with path.open("rb") as file:
        start = file.read(9)
        file.seek(0)
        try:
            if start.startswith(b"\x93NUMPY"):
                return {"": np.load(file)}
            if start.startswith(b"PK"):
                return {name: np.asarray(array) for name, array in np.load(file).items()}
            if start[8:] == b"{":
                return {name: tensor.read() for name, tensor in TensorFile(file).tensors().items()}
        except (FormatError, ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"Cannot read {path}: {error}") from error
    raise InputError(
        f"Cannot read {path}: it is {'no .npy, .npz or .safetensors file' if start else 'empty'}"
    )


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
