"""Compiles published models wholly for the GPU, compares them with eager PyTorch, and writes docs/models.md.

Whisper's input is spoken by espeak-ng, which must be installed.
"""

import argparse
import importlib
import io
import os
import re
import shutil
import subprocess
import sys
import time
import wave
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import sentence_transformers
import skimage.data
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves

import pumice

hf: Any = transformers
Example = tuple[Any, dict[str, Any]]
PAGE = Path(__file__).parent.parent / "docs" / "models.md"
SENTENCES = ["Pumice is a volcanic rock so full of bubbles that it floats.", "It is light."]
TOLERANCES = {None: 1e-4, "fp16": 1e-2}
INTRODUCTION = """# Models

Written by `make models`. Each model is compiled as published, with `fallback=False`, and compared with
eager float32. The error is the largest relative norm among all its floating-point results, caches included;
it matches within 1e-4, or 1e-2 in fp16. Inputs are a photograph, padded sentences, and speech from
espeak-ng. The UNet has random weights and inputs, and DETR's backbone is loaded into transformers' own
ResNet. Operators are counted in `torch.export`'s graph.
"""
ON_THE_DEVICE = """
## On the "vk" device

Each runs through its library as on CUDA, with `PUMICE_FALLBACK=0`. Text must equal the CPU's.

| Model | Through | Status | Result |
| --- | --- | --- | --- |"""


def photograph(height: int, width: int) -> torch.Tensor:
    cat = torch.tensor(skimage.data.chelsea()).permute(2, 0, 1)[None] / 255
    return (torch.nn.functional.interpolate(cat, (height, width), mode="bilinear") - 0.45) / 0.225


def text_model(kind: str, name: str) -> Example:
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return getattr(hf, kind).from_pretrained(name), dict(
        tokenizer(SENTENCES, padding=True, return_tensors="pt")
    )


def t5(name: str) -> Example:
    model, inputs = text_model("AutoModelForSeq2SeqLM", name)
    return model, inputs | {"decoder_input_ids": model._shift_right(inputs["input_ids"][:, :6])}


def speech() -> Any:
    with wave.open(io.BytesIO(subprocess.check_output(["espeak-ng", "--stdout", SENTENCES[0]]))) as sound:
        samples, rate = np.frombuffer(sound.readframes(1 << 20), np.int16) / 32768, sound.getframerate()
    return np.interp(np.arange(0, len(samples), rate / 16000), np.arange(len(samples)), samples)


def whisper(name: str) -> Example:
    processor = hf.AutoProcessor.from_pretrained(name)
    features = processor(speech(), sampling_rate=16000, return_tensors="pt").input_features
    ids = processor.tokenizer(SENTENCES[0], return_tensors="pt").input_ids
    return hf.AutoModelForSpeechSeq2Seq.from_pretrained(name), {
        "input_features": features,
        "decoder_input_ids": ids,
    }


def detr(name: str) -> Example:
    """The published backbone needs timm, so its weights are renamed for transformers' ResNet."""
    prefix, layers = "model.backbone.conv_encoder.model.", {"conv": "convolution", "bn": "normalization"}

    def renamed(key: str) -> str:
        if not key.startswith(prefix):
            return key
        key = re.sub(r"^(conv|bn)1", lambda m: f"embedder.embedder.{layers[m[1]]}", key.removeprefix(prefix))
        key = re.sub(r"^layer(\d)\.", lambda m: f"encoder.stages.{int(m[1]) - 1}.layers.", key)
        key = re.sub(r"\.(conv|bn)(\d)\.", lambda m: f".layer.{int(m[2]) - 1}.{layers[m[1]]}.", key)
        return prefix + key.replace("downsample.0", "shortcut.convolution").replace(
            "downsample.1", "shortcut.normalization"
        )

    config = hf.AutoConfig.from_pretrained(name)
    config.backbone_config = hf.ResNetConfig(out_features=["stage1", "stage2", "stage3", "stage4"])
    weights = {renamed(key): x for key, x in load_file(hf_hub_download(name, "model.safetensors")).items()}
    model = hf.DetrForObjectDetection.from_pretrained(None, config=config, state_dict=weights)
    return model, {"pixel_values": photograph(224, 320)}


def unet(_name: str) -> Example:
    library: Any = diffusers
    model = library.UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
        attention_head_dim=4,
    )
    prompt, noisy = torch.randn(2, 7, 32), torch.randn(2, 4, 16, 16)
    return model, {"sample": noisy, "timestep": torch.tensor([981, 20]), "encoder_hidden_states": prompt}


MODELS: dict[str, Callable[[str], Example]] = {
    "facebook/detr-resnet-50": detr,
    "openai/whisper-tiny": whisper,
    "diffusers' UNet2DConditionModel": unet,
    "google/vit-base-patch16-224": lambda name: (
        hf.AutoModelForImageClassification.from_pretrained(name),
        {"pixel_values": photograph(224, 224)},
    ),
    "sentence-transformers/all-MiniLM-L6-v2": lambda name: text_model("AutoModel", name),
    "openai-community/gpt2": lambda name: text_model("AutoModelForCausalLM", name),
    "google-t5/t5-small": t5,
}


@torch.no_grad()
def rows(name: str) -> list[str]:
    torch.manual_seed(0)
    model, inputs = MODELS[name](name)
    expected, found = model.eval()(**inputs), []
    for precision, tolerance in TOLERANCES.items():
        start = time.perf_counter()
        try:
            program = pumice.compile(model, (), inputs, precision=precision, fallback=False)  # type: ignore[arg-type]
        except pumice.PumiceError as error:
            found.append(
                f"| {name} | {precision or 'float32'} | refused: {' '.join(str(error).split())} | | | | |"
            )
            continue
        seconds = time.perf_counter() - start
        pairs = zip(tree_leaves(program(**inputs)), tree_leaves(expected), strict=True)
        worst = np.max(
            [float((a - b).norm() / b.norm()) for a, b in pairs if b.is_floating_point() and b.any()]
        )
        operators = sum(x.op == "call_function" for x in torch.export.export(model, (), inputs).graph.nodes)
        figures = f"{worst:.1e} | {operators} | {program.report.dispatches} | {seconds:.0f}"
        status = "matches" if worst <= tolerance else "differs"
        found.append(f"| {name} | {precision or 'float32'} | {status} | {figures} |")
    print(*found, sep="\n", flush=True)
    return found


def embed(name: str, device: str) -> Any:
    library: Any = sentence_transformers
    return library.SentenceTransformer(name, device=device).encode(SENTENCES)


def transcribe(name: str, device: str) -> Any:
    return hf.pipeline("automatic-speech-recognition", name, device=device)(speech())["text"]


def translate(name: str, device: str) -> Any:
    model, tokenizer = (
        hf.AutoModelForSeq2SeqLM.from_pretrained(name, device_map=device),
        hf.AutoTokenizer.from_pretrained(name),
    )
    prompts = tokenizer(
        [f"translate English to German: {x}" for x in SENTENCES], padding=True, return_tensors="pt"
    )
    return tokenizer.batch_decode(
        model.generate(**prompts.to(device), max_new_tokens=32), skip_special_tokens=True
    )


THROUGH_LIBRARIES: dict[str, tuple[str, Callable[[str, str], Any]]] = {
    "openai/whisper-tiny": ("`pipeline`", transcribe),
    "sentence-transformers/all-MiniLM-L6-v2": ("`SentenceTransformer.encode`", embed),
    "google-t5/t5-small": ("`from_pretrained(device_map=)`, `generate`", translate),
}


def library_row(name: str) -> str:
    os.environ["PUMICE_FALLBACK"] = "0"
    importlib.import_module("pumice.eager")
    route, run = THROUGH_LIBRARIES[name]
    got, want = run(name, "vk"), run(name, "cpu")
    if isinstance(want, np.ndarray):
        error = np.linalg.norm(got - want) / np.linalg.norm(want)
        matches, result = error <= TOLERANCES[None], f"error {error:.1e}"
    else:
        matches, result = got == want, " ".join(tree_leaves(got)).strip()
    print(row := f"| {name} | {route} | {'matches' if matches else 'differs'} | {result} |", flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "part", nargs="?", default="", help="compare only models with this in their name, and write nothing"
    )
    part = parser.parse_args().part
    names = [name for name in MODELS if part in name]
    if not names:
        parser.error(f"the models are {', '.join(MODELS)}")
    if any(MODELS[name] is whisper for name in names) and shutil.which("espeak-ng") is None:
        sys.exit("Whisper's input is spoken by espeak-ng. Install that first.")
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        table = [row for found in pool.map(rows, names) for row in found]
        on_vk = list(pool.map(library_row, [name for name in names if name in THROUGH_LIBRARIES]))
    lines = [
        INTRODUCTION,
        f"PyTorch {torch.__version__}, transformers {hf.__version__}, {pumice.devices()[0].name}.\n",
        "| Model | Precision | Status | Error | Operators | Dispatches | Seconds to compile |",
        "| --- " * 7 + "|",
    ]
    if len(names) == len(MODELS):
        PAGE.write_text("\n".join([*lines, *table, ON_THE_DEVICE, *on_vk]) + "\n")
    sys.exit(not all("| matches |" in row for row in (*table, *on_vk)))


if __name__ == "__main__":
    main()
