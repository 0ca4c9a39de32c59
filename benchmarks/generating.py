"""Tokens a second for the shape of Llama 3.2 1B or 3.1 8B, beside llama.cpp's Vulkan build in the same run.

Pumice is timed through `generate`, so with greedy sampling and the host's loop. llama-bench samples nothing.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import workloads
from measuring import median_ms, relative_error, simulate_quantization

import pumice

PROMPT, NEW_TOKENS, CONTEXT = 512, 128, 4096
FORMATS: dict[str, Any] = {"F16": None, "Q8_0": "int8", "Q4_0": "int4"}
TOLERANCE = 1e-2
COLUMNS = ["Prefill", "Decode", f"Decode at {CONTEXT:,}"]
_RUNS = 5


class Clock:
    """A streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def fresh_prompt(length: int) -> Any:
    """So that nothing is taken from the cache."""
    return np.random.default_rng().integers(3, 100_000, (1, length))


def decode_rate(lm: pumice.CausalLM, context: int, **settings: Any) -> float:
    rates = []
    for _ in range(_RUNS):
        clock = Clock()
        lm.generate(
            fresh_prompt(context),
            max_new_tokens=NEW_TOKENS + 1,
            eos_token_id=None,
            streamer=clock,
            **settings,
        )
        rates.append(NEW_TOKENS / (clock.times[-1] - clock.times[1]))
    return statistics.median(rates)


@torch.no_grad()
def measure(size: str, quantize: Any, ready: Any, turn: Any) -> dict[str, float]:
    try:
        model, ids = workloads.llama(size, "cuda"), torch.from_numpy(fresh_prompt(32))
        lm = pumice.CausalLM(model.cpu(), CONTEXT + NEW_TOKENS + 1, precision="fp16", quantize=quantize)
        simulate_quantization(model.cuda(), quantize)
        expected, logits = model(ids.cuda()).logits.cpu(), lm.logits(ids)
        token = lm.generate(ids[:, :-8], max_new_tokens=8, eos_token_id=None)[:, -8:]
        if not (error := relative_error(logits, expected)) <= TOLERANCE:
            raise RuntimeError(f"the logits with quantize={quantize} are {error:.1e} from eager float32")
        checked = model(torch.cat([ids[:, :-8], token], 1).cuda()).logits[:, -9:-1].cpu()
        if (checked.amax(-1) - checked.gather(-1, token[..., None])[..., 0]).max() > 0.05:
            raise RuntimeError(f"decoding with quantize={quantize} chose a token that eager would not")
        del model
        torch.cuda.empty_cache()
        lm.generate(ids, max_new_tokens=2, do_sample=True)
    finally:
        ready.wait()
    with turn:
        prefill = PROMPT / median_ms(lambda: lm.generate(fresh_prompt(PROMPT), max_new_tokens=1)) * 1000
        rates = dict(zip(COLUMNS, (prefill, decode_rate(lm, 1), decode_rate(lm, CONTEXT)), strict=True))
        sampled = decode_rate(lm, 1, do_sample=True, top_p=0.9)
        return rates | {
            "Sampled": sampled,
            "MiB": lm._executable.device.local_heap.used_bytes / 2**20,
            "error": error,
        }


def llama_cpp(programs: Path, folder: Path, size: str) -> Any:
    """Writes a file of each format into `folder`."""
    import random_gguf  # only now, since these need the `gguf` package
    from peers.with_llama_cpp import Peer

    random_gguf.write(folder / "F16", getattr(random_gguf, f"LLAMA_{size}"), lambda *_: random_gguf.Q.F16)
    for name in FORMATS.keys() - {"F16"}:
        Peer(programs).quantize(folder / "F16", folder / name, name, "--pure")
    return Peer(programs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--llama-cpp", type=Path, metavar="FOLDER", help="with llama-bench and llama-quantize"
    )
    parser.add_argument("--size", choices=workloads.LLAMAS, default="1B")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    formats = {name: FORMATS[name] for name in options.formats}
    with (
        context.Manager() as manager,
        ProcessPoolExecutor(len(formats), context) as pool,
        TemporaryDirectory() as folder,
    ):
        ready, turn = manager.Barrier(len(formats) + 1), manager.Lock()
        futures = [pool.submit(measure, options.size, x, ready, turn) for x in formats.values()]
        try:
            peer = options.llama_cpp and llama_cpp(options.llama_cpp, Path(folder), options.size)
        finally:
            ready.wait()
        ours = [future.result() for future in futures]
        print(f"{pumice.devices()[0].name}, {pumice.devices()[0].driver}; tokens a second\n")
        columns = [*COLUMNS, "Sampled", "MiB"]
        print(f"| Weights | {' | '.join(columns)} | error |\n{'| --- ' * (len(columns) + 2)}|")
        for (name, quantize), row in zip(formats.items(), ours, strict=True):
            figures = " | ".join(f"{row[column]:,.0f}" for column in columns)
            print(f"| Pumice, {quantize or 'fp16'} | {figures} | {row['error']:.1e} |", flush=True)
            if peer:
                rates = peer.rates(Path(folder) / name, PROMPT, NEW_TOKENS, CONTEXT)
                theirs = " | ".join(f"{rate:,.0f}" for rate in rates)
                print(f"| llama.cpp, {name} | {theirs} | | | |", flush=True)


if __name__ == "__main__":
    main()
