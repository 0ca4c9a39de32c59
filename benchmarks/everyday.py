"""Unchanged library code on "vk" beside CUDA eager: the first pass, a second process's, and later ones."""

import argparse
import importlib
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
import workloads
from measuring import Call, median_ms, relative_error

import pumice

hf: Any = transformers
_CACHES = "PUMICE_CACHE", "MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH"
"""Pumice's and the drivers' own. They are empty for the first process, and kept for the second."""


def embedding(device: str, tiny: bool) -> Call:
    """24 batches of sentences, each of another length."""
    width, layers, rows = (24, 1, 2) if tiny else (384, 6, 32)
    config = hf.BertConfig(hidden_size=width, num_hidden_layers=layers, intermediate_size=4 * width)
    model = hf.BertModel(config).eval().to(device)
    batches = [torch.randint(30000, (rows, length)) for length in random.Random(0).sample(range(8, 128), 24)]

    def embed(ids: torch.Tensor) -> Any:
        mask = torch.ones_like(ids)
        mask[1:, -2:] = 0
        return model(ids.to(device), mask.to(device))[0].mean(1).cpu()

    return lambda: torch.stack([embed(ids) for ids in batches])


def generation(device: str, tiny: bool, **settings: Any) -> Call:
    """transformers' own loop. Random weights have near ties, so it gives the first token's scores."""
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 1000}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**small)).eval() if tiny else workloads.llama_1b()
    model, ids = model.to(device, torch.float16), torch.randint(1000, (1, 20))
    settings |= {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    return lambda: model.generate(ids.to(device), **settings).logits[0].cpu()


def unet_step(device: str, tiny: bool) -> Call:
    """One guided step of Stable Diffusion 1.5 at 512 by 512."""
    library: Any = diffusers
    small = {"block_out_channels": (32,) * 4, "layers_per_block": 1} if tiny else {}
    unet = library.UNet2DConditionModel(cross_attention_dim=768, **small).eval().to(device, torch.float16)
    side = 8 if tiny else 64
    given = torch.randn(2, 4, side, side), torch.tensor([500.0, 500.0]), torch.randn(2, 77, 768)
    inputs = [x.to(device, torch.float16) for x in given]
    return lambda: unet(*inputs).sample.cpu()


WORK: dict[str, Callable[[str, bool], Call]] = {
    "embed": embedding,
    "generate": generation,
    "generate-static": lambda *where: generation(
        *where, cache_implementation="static", disable_compile=where[0] != "vk"
    ),
    "unet": unet_step,
}


class Measurement(NamedTuple):
    first_seconds: float
    later_ms: float
    result: Any


@torch.no_grad()
def measure(name: str, device: str, tiny: bool, variables: dict[str, str]) -> Measurement:
    os.environ.update(variables)
    if device == "vk":
        importlib.import_module("pumice.eager")
    torch.manual_seed(0)
    call = WORK[name](device, tiny)
    start = time.perf_counter()
    result = call().float().numpy()
    return Measurement(time.perf_counter() - start, median_ms(call), result)


def in_a_new_process(*arguments: Any) -> Measurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORK", help=f"any of {', '.join(WORK)}; by default all")
    parser.add_argument("--peer", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument(
        "--tiny", action="store_true", help="small models, to try the benchmark without a GPU"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORK):
        parser.error(f"there is no {', '.join(sorted(unknown))}")
    print(f"{pumice.devices()[0].name}\n")
    print(f"| Work | First, s | Again, s | {options.peer}, s | Later, ms | {options.peer}, ms | Error |")
    print("| --- " * 7 + "|")
    for name in options.names or WORK:
        with tempfile.TemporaryDirectory() as folder:
            variables = dict.fromkeys(_CACHES, folder) | {"PUMICE_FALLBACK": "0"}
            cold, warm = (in_a_new_process(name, "vk", options.tiny, variables) for _ in range(2))
        peer = in_a_new_process(name, options.peer, options.tiny, {})
        error = relative_error(warm.result, peer.result)
        assert error < 2e-2, f"{name} differs by {error:.1e}"
        firsts = " | ".join(f"{x.first_seconds:.1f}" for x in (cold, warm, peer))
        print(f"| {name} | {firsts} | {warm.later_ms:.1f} | {peer.later_ms:.1f} | {error:.1e} |", flush=True)


if __name__ == "__main__":
    main()
