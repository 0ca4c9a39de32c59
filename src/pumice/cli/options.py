"""The arguments that several commands take."""

import json
import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer


class Precision(StrEnum):
    FP16 = "fp16"


class LanguagePrecision(StrEnum):
    FP16 = "fp16"
    FP32 = "fp32"


class Quantization(StrEnum):
    INT8 = "int8"
    INT4 = "int4"
    Q4 = "q4"


class CacheType(StrEnum):
    INT8 = "int8"


SavedFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A file that Pumice saved.")]
ExportedFile = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL.pt2",
        help="An archive from torch.export.save. It can run code: use only one you trust.",
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[INPUTS]...",
        help="Files: .npy in the order of the inputs, NAME=FILE.npy, or .npz or .safetensors by name.",
        show_default=False,
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead.")]
DeviceOption = Annotated[
    str | None, typer.Option("--device", help="An index or part of a name from `pumice devices`.")
]
DevicesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--device",
        help="An index or part of a name from `pumice devices`. Repeat it for a model too large for one.",
    ),
]
MemoryLimit = Annotated[
    int | None, typer.Option(min=1, help="The bytes to use on each device. By default, what is free.")
]
Offload = Annotated[
    bool, typer.Option("--offload", help="Keep weights that do not fit on the host, and stream them.")
]
Tune = Annotated[bool, typer.Option("--tune", help="Time kernels on this device, and remember the winners.")]
PrecisionName = Annotated[
    Precision | None, typer.Option("--precision", help="Store floats in half. By default types are kept.")
]
Quantize = Annotated[Quantization | None, typer.Option(help="Store the weights of matmuls as integers.")]
LanguageModel = Annotated[
    str, typer.Argument(help="A Hugging Face hub name, a folder, a GGUF file or a saved one.")
]
Tokenizer = Annotated[str | None, typer.Option(help="A hub name or folder. By default the model's own.")]
LanguagePrecisionName = Annotated[LanguagePrecision | None, typer.Option(help="By default fp16.")]
MaxLength = Annotated[int | None, typer.Option(help="The most tokens that a language model remembers.")]
KvCache = Annotated[
    CacheType | None, typer.Option(help="Keep a language model's keys and values in integers.")
]
Fallback = Annotated[bool, typer.Option(help="Run what the GPU cannot in PyTorch on the CPU, or else fail.")]


def compiling(precision: Precision | None, quantize: Quantization | None) -> dict[str, Any]:
    return {"precision": precision and precision.value, "quantize": quantize and quantize.value}


def print_json(figures: dict[str, Any] | list[Any]) -> None:
    def valid(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: valid(part) for key, part in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    print(json.dumps(valid(figures), indent=2))
