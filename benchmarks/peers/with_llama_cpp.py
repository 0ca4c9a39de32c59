"""llama.cpp on the shape of Llama 3.2 1B, with random weights of its own."""

import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
from workloads import LLAMA_1B


class Peer:
    def __init__(self, programs: Path, formats: list[str]) -> None:
        self._programs, self._folder = programs, tempfile.TemporaryDirectory()
        _write_model(self._file("F16"))
        for name in set(formats) - {"F16"}:
            self._run("llama-quantize", "--pure", self._file("F16"), self._file(name), name)

    def rates(self, name: str, prompt: int, new_tokens: int, context: int) -> list[float]:
        """Prefill, decode from an empty context, and decode at `context`: medians, in tokens a second."""
        sizes = "-p", prompt, "-n", new_tokens, "-d", f"0,{context}"
        rows = json.loads(self._run("llama-bench", "-m", self._file(name), *sizes, "-fa", 1, "-o", "json"))
        if not all("Vulkan" in row["backends"] and row["gpu_info"] for row in rows):
            raise RuntimeError("llama.cpp did not run on Vulkan")
        found = {(row["n_prompt"], row["n_depth"]): statistics.median(row["samples_ts"]) for row in rows}
        return [found[prompt, 0], found[0, 0], found[0, context]]

    def _file(self, name: str) -> Path:
        return Path(self._folder.name) / f"{name}.gguf"

    def _run(self, program: str, *arguments: object) -> str:
        done = subprocess.run(
            [self._programs / program, *map(str, arguments)], capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"{program} failed: {done.stderr[-1000:]}")
        return done.stdout


def _write_model(path: Path) -> None:
    width, wide, words = LLAMA_1B["hidden_size"], LLAMA_1B["intermediate_size"], LLAMA_1B["vocab_size"]
    heads, shared_heads = LLAMA_1B["num_attention_heads"], LLAMA_1B["num_key_value_heads"]
    writer, narrow = gguf.GGUFWriter(path, "llama"), width // heads * shared_heads
    writer.add_context_length(LLAMA_1B["max_position_embeddings"])
    writer.add_block_count(LLAMA_1B["num_hidden_layers"])
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(wide)
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared_heads)
    writer.add_rope_dimension_count(width // heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(words)
    writer.add_tokenizer_model("none")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    layer = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (width,)),
        **dict.fromkeys(("attn_q", "attn_output"), (width, width)),
        **dict.fromkeys(("attn_k", "attn_v"), (narrow, width)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (wide, width)),
        "ffn_down": (width, wide),
    }
    shapes = {"token_embd": (words, width), "output_norm": (width,)}
    shapes |= {
        f"blk.{at}.{name}": x for at in range(LLAMA_1B["num_hidden_layers"]) for name, x in layer.items()
    }
    pattern = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(np.float16)
    for name, shape in shapes.items():
        writer.add_tensor(
            f"{name}.weight", np.resize(pattern, shape) if len(shape) == 2 else np.ones(shape, np.float32)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
