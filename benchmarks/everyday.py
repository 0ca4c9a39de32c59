"""Unchanged library code on "vk" beside CUDA eager: the first pass, a second process's, and later ones."""

import argparse
import importlib
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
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
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**small)).eval() if tiny else workloads.llama("1B")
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


class Turn(NamedTuple):
    """All processes build their models at once. Then each is timed alone, in order."""

    all_built: Any
    begins: Any
    ends: Any


@torch.no_grad()
def measure(name: str, device: str, tiny: bool, variables: dict[str, str], turn: Turn) -> Measurement:
    try:
        try:
            os.environ.update(variables)
            if device == "vk":
                importlib.import_module("pumice.eager")
            torch.manual_seed(0)
            call = WORK[name](device, tiny)
        finally:
            turn.all_built.wait()
            turn.begins.wait()
        start = time.perf_counter()
        result = call().float().numpy()
        return Measurement(time.perf_counter() - start, median_ms(call), result)
    finally:
        turn.ends.set()


def measurements(names: list[str], peer: str, tiny: bool) -> Iterator[list[Measurement]]:
    """For each work: "vk" with empty caches, "vk" with what that left in them, and the peer."""
    context, count = multiprocessing.get_context("spawn"), 3 * len(names)
    with TemporaryDirectory() as caches, context.Manager() as manager:
        all_built, events = manager.Barrier(count), [manager.Event() for _ in range(count + 1)]
        turns = (Turn(all_built, *pair) for pair in pairwise(events))
        with ProcessPoolExecutor(count, context) as pool:

            def start(name: str, device: str) -> Future[Measurement]:
                (folder := Path(caches, name)).mkdir(exist_ok=True)
                variables = dict.fromkeys(_CACHES, str(folder)) | {"PUMICE_FALLBACK": "0"}
                return pool.submit(measure, name, device, tiny, variables, next(turns))

            started = [[start(name, device) for device in ("vk", "vk", peer)] for name in names]
            events[0].set()
            for futures in started:
                yield [future.result() for future in futures]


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
    names = options.names or list(WORK)
    for name, (cold, warm, peer) in zip(names, measurements(names, options.peer, options.tiny), strict=True):
        error = relative_error(warm.result, peer.result)
        assert error < 2e-2, f"{name} differs by {error:.1e}"
        firsts = " | ".join(f"{x.first_seconds:.1f}" for x in (cold, warm, peer))
        print(f"| {name} | {firsts} | {warm.later_ms:.1f} | {peer.later_ms:.1f} | {error:.1e} |", flush=True)


if __name__ == "__main__":
    main()
