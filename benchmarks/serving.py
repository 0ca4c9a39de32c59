"""`pumice serve` under concurrent streams, beside llama.cpp's server on the same file."""

import argparse
import asyncio
import itertools
import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import random_gguf

START_SECONDS = 600


@dataclass(frozen=True)
class Load:
    shape: random_gguf.Shape
    streams: int
    tokens: int
    """Of each prompt, and of each reply."""
    long_prompt: int
    rounds: int

    def prompt(self, tokens: int) -> list[int]:
        """A new one each time, so that neither server finds it in its cache."""
        return list(np.random.default_rng().integers(self.shape.vocabulary - 1, size=tokens).tolist())


FULL = Load(random_gguf.LLAMA_1B, 32, 128, 4096, 5)
TINY = Load(random_gguf.Shape("llama", 1, 64, 64, 2, 2, 32, 2048, is_tied=True), 3, 8, 40, 1)


async def stream(port: int, prompt: list[int], tokens: int, begun: asyncio.Event) -> list[float]:
    """When the request was sent, and when each piece of text came. A full client would be the bottleneck."""
    fields = {"model": "model", "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    times, event = [time.perf_counter()], {}
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}Content-Type: application/json\r\nConnection: close\r\n\r\n{body}".encode())
    async for line in reader:
        if line.startswith(b"data: {"):
            event = json.loads(line[len("data: ") :])
            if any(choice["text"] for choice in event.get("choices", ())):
                times.append(time.perf_counter())
                begun.set()
    writer.close()
    begun.set()
    usage = event.get("usage", {})
    if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), tokens):
        raise RuntimeError(
            f"asked for {len(prompt)} tokens in and {tokens} out, and the last event is {event}"
        )
    return times


async def one_round(port: int, load: Load, has_long_prompt: bool) -> tuple[float, list[list[float]], float]:
    """Tokens a second, each stream's times, and the wait of a long prompt, sent once all streams flow."""
    prompts, long = [load.prompt(load.tokens) for _ in range(load.streams)], load.prompt(load.long_prompt)
    begun, start, wait = [asyncio.Event() for _ in prompts], time.perf_counter(), 0.0
    streams = asyncio.gather(*(stream(port, x, load.tokens, y) for x, y in zip(prompts, begun, strict=True)))
    if has_long_prompt:
        await asyncio.gather(*(x.wait() for x in begun))
        sent, *_ = await stream(port, long, 1, asyncio.Event())
        wait = time.perf_counter() - sent
    times = await streams
    return load.streams * load.tokens / (max(x[-1] for x in times) - start), times, wait


def measured(port: int, load: Load, has_long_prompt: bool) -> str:
    _, *rounds = (asyncio.run(one_round(port, load, has_long_prompt)) for _ in range(1 + load.rounds))
    rates, times, waits = zip(*rounds, strict=True)
    gaps = [np.diff(x) * 1000 for x in itertools.chain(*times)]
    first, between = np.concatenate([x[:1] for x in gaps]), np.concatenate([x[1:] for x in gaps])
    cells = [f"{np.median(x):.1f}; {np.percentile(x, 99):.1f}" for x in (first, between)]
    wait = f"{np.median(waits) * 1000:.0f}" if has_long_prompt else ""
    return " | ".join([f"{np.median(rates):,.0f}", *cells, wait])


@contextmanager
def running(command: Sequence[object], log: Path) -> Iterator[int]:
    """The port of a server that is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with log.open("wb") as output, subprocess.Popen(line, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_healthy(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start: {log.read_text(errors='replace')[-1000:]}")
                time.sleep(0.2)
            yield port
        finally:
            server.kill()


def is_healthy(port: int) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health", timeout=1):
        return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", required=True, help="with its programs")
    parser.add_argument("--tiny", action="store_true", help="a small model, on any build of llama.cpp")
    options = parser.parse_args()
    load, peer = TINY if options.tiny else FULL, options.llama_cpp.resolve() / "llama-server"
    if not (options.tiny or b"Vulkan" in subprocess.check_output([peer, "--list-devices"])):
        raise RuntimeError("llama.cpp finds no Vulkan device")
    print(
        "| Server | Tokens a second | First token, ms: median; 99% | Between tokens | The long prompt, ms |"
    )
    print("| --- " * 5 + "|")
    with TemporaryDirectory() as folder:
        file = Path(folder) / "model.gguf"
        random_gguf.write(file, load.shape, lambda *_: random_gguf.Q.F16)
        for has_long_prompt in False, True:
            # Each server is sized for its load.
            slots = load.streams + has_long_prompt
            length = (load.long_prompt if has_long_prompt else load.tokens) + load.tokens + 16
            ours = "-m", "pumice", "serve", file, "--precision", "fp16", "--max-length", length
            theirs = "-m", file, "--gpu-layers", 999, "--flash-attn", "on", "--cache-ram", 0, "--offline"
            for name, command in (
                ("Pumice", [sys.executable, *ours, "--max-sequences", slots]),
                ("llama.cpp", [peer, *theirs, "--parallel", slots, "--ctx-size", slots * length]),
            ):
                with running(command, Path(folder) / "log") as port:
                    label = f"{name}, while a long prompt arrives" if has_long_prompt else name
                    print(f"| {label} | {measured(port, load, has_long_prompt)} |", flush=True)


if __name__ == "__main__":
    main()
