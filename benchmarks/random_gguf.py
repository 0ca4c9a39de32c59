"""GGUF files of published shapes with random weights, in the block types that `llama-quantize` would give."""

import itertools
import math
import string
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Q = gguf.GGMLQuantizationType


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    wide: int
    heads: int
    kv_heads: int
    head: int
    vocabulary: int
    experts: int = 0
    is_tied: bool = False

    def tensors(self) -> dict[str, tuple[int, ...]]:
        width, query, key = self.width, self.heads * self.head, self.kv_heads * self.head
        ending, experts = ("_exps", (self.experts,)) if self.experts else ("", ())
        layer = {
            **dict.fromkeys(("attn_norm", "ffn_norm"), (width,)),
            "attn_q": (query, width),
            **dict.fromkeys(("attn_k", "attn_v"), (key, width)),
            "attn_output": (width, query),
            **dict.fromkeys((f"ffn_gate{ending}", f"ffn_up{ending}"), (*experts, self.wide, width)),
            f"ffn_down{ending}": (*experts, width, self.wide),
        }
        if self.experts:
            layer |= {
                "ffn_gate_inp": (self.experts, width),
                "attn_q_norm": (self.head,),
                "attn_k_norm": (self.head,),
            }
        tables = ("token_embd",) if self.is_tied else ("token_embd", "output")
        shapes = {"output_norm": (width,), **dict.fromkeys(tables, (self.vocabulary, width))}
        return shapes | {f"blk.{at}.{name}": x for at in range(self.layers) for name, x in layer.items()}


LLAMA_1B = Shape("llama", 16, 2048, 8192, 32, 8, 64, 128_256, is_tied=True)
LLAMA_8B = Shape("llama", 32, 4096, 14336, 32, 8, 128, 128_256)
QWEN3_30B_A3B = Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151_936, experts=128)


def q4_k_m(shape: Shape, name: str) -> Any:
    """The head has six bits. So do the values and the MLP's output, in the outer layers and every third."""
    if not name.startswith("blk."):
        return Q.Q6_K if name == "output" or shape.is_tied else Q.Q4_K
    _, layer, kind = name.split(".")
    at, eighth = int(layer), shape.layers // 8
    has_more_bits = at < eighth or at >= 7 * shape.layers // 8 or (at - eighth) % 3 == 2
    return Q.Q6_K if has_more_bits and kind.startswith(("attn_v", "ffn_down")) else Q.Q4_K


def write(path: Path, shape: Shape, kind_of: Callable[[Shape, str], Any]) -> None:
    """One tensor at a time. Quantising would take minutes, so the blocks are random too."""
    writer = gguf.GGUFWriter(path, shape.architecture)
    _describe(writer, shape)
    tensors = shape.tensors()
    kinds = {
        name: Q.F32 if len(x) == 1 or name.endswith("gate_inp") else kind_of(shape, name)
        for name, x in tensors.items()
    }
    sizes = {name: gguf.quant_shape_to_byte_shape(tensors[name], kind) for name, kind in kinds.items()}
    for name, size in sizes.items():
        writer.add_tensor_info(f"{name}.weight", size, np.dtype(np.uint8), math.prod(size), kinds[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    patterns, random = {kind: _blocks(kind) for kind in set(kinds.values())}, np.random.default_rng(0)
    for name, size in sizes.items():
        pattern = patterns[kinds[name]]
        pattern = (
            np.ones(1, np.float32) if len(size) == 1 else np.roll(pattern, random.integers(len(pattern)), 0)
        )
        writer.write_tensor_data(np.resize(pattern.view(np.uint8), size))
    writer.close()


def _blocks(kind: Any) -> Any:
    """A prime number of them, whose weights have a mean near zero and a deviation near 0.02."""
    random = np.random.default_rng(0)
    if kind in (Q.F32, Q.F16):
        return random.normal(0, 0.02, 1_000_003).astype(np.float32 if kind == Q.F32 else np.float16)
    blocks = random.integers(256, size=(10_007, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    if kind == Q.Q6_K:
        blocks[:, -2:] = np.array([1.5e-5], np.float16).view(np.uint8)
    else:
        blocks[:, :4] = np.array([7e-5, 7.5 * 7e-5], np.float16).view(np.uint8)
    return blocks


def _describe(writer: Any, shape: Shape) -> None:
    writer.add_context_length(32_768)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.wide)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head)
    writer.add_value_length(shape.head)
    writer.add_rope_dimension_count(shape.head)
    writer.add_layer_norm_rms_eps(1e-5)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(8)
        writer.add_expert_feed_forward_length(shape.wide)
    # Byte-level BPE, whose longer tokens are all the words of two to four letters that there is room for.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [chr(code) for code in (*printable, *range(256, 512 - len(printable)))]
    spellings = (x for count in (2, 3, 4) for x in itertools.product(string.ascii_lowercase, repeat=count))
    words = list(map("".join, itertools.islice(spellings, shape.vocabulary - len(letters) - 1)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*letters, *words, "<|endoftext|>"])
    # llama.cpp's server fails a reply that is no UTF-8, so the bytes beyond ASCII stand for no text.
    codes = [*printable, *sorted(set(range(256)) - set(printable))]
    types = [gguf.TokenType.NORMAL if code < 128 else gguf.TokenType.UNUSED for code in codes]
    writer.add_token_types([*types, *[gguf.TokenType.NORMAL] * len(words), gguf.TokenType.CONTROL])
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(shape.vocabulary - 1)
    writer.add_eos_token_id(shape.vocabulary - 1)
