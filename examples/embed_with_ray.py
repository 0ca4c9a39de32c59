"""Embeds the lines of a text file with Ray Data, and writes them to Parquet.

    pip install ".[torch,ray]" transformers
    python examples/embed_with_ray.py sentences.txt embeddings/ --actors 2

The model is exported once. Each actor loads that file, and never imports PyTorch. On a cluster, put that
file and the output where every node can reach them, and ask for GPUs with --gpus-per-actor.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import ray
from tokenizers import Tokenizer

import pumice

MOST_TOKENS, BATCH = 256, 64


def export(name: str, path: Path) -> Tokenizer:
    """Writes a program from token ids to unit vectors, for any batch and length. It needs no GPU."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    encoder = AutoModel.from_pretrained(name).eval()

    def embed(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1))

    example = torch.ones(BATCH, 32, dtype=torch.int64)
    axes = {0: torch.export.Dim("batch", max=BATCH), 1: torch.export.Dim("tokens", max=MOST_TOKENS)}
    pumice.export(
        embed, (example, example), path, precision="fp16", dynamic_shapes=(axes, axes), fallback=False
    )
    tokenizer: Tokenizer = AutoTokenizer.from_pretrained(name).backend_tokenizer
    tokenizer.enable_truncation(MOST_TOKENS)
    tokenizer.enable_padding()
    return tokenizer


class Embedder:
    """Ray makes one for each actor, so the program is loaded once and then serves many batches."""

    def __init__(self, path: Path, tokenizer: Tokenizer) -> None:
        # Ray hands out GPUs by CUDA's numbers, which Vulkan ignores. This takes the two orders to agree.
        assigned = ray.get_gpu_ids()
        self.program = pumice.load(path, device=int(assigned[0]) if assigned else None)
        self.tokenizer = tokenizer

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        encoded = self.tokenizer.encode_batch(batch["text"].tolist())
        ids, mask = (
            np.array([getattr(x, part) for x in encoded], np.int64) for part in ("ids", "attention_mask")
        )
        return batch | {"embedding": self.program(ids, mask)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("texts", type=Path, help="a file with one text a line")
    parser.add_argument("output", type=Path, help="a folder for Parquet files")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--program", type=Path, default=Path("embedder.pumice"), help="where to export it")
    parser.add_argument("--actors", type=int, default=1)
    parser.add_argument("--gpus-per-actor", type=float, default=0)
    options = parser.parse_args()
    program = options.program.resolve()
    embedded = ray.data.read_text(str(options.texts.resolve()), encoding="utf-8-sig").map_batches(
        Embedder,
        fn_constructor_args=(program, export(options.model, program)),
        batch_size=BATCH,
        compute=ray.data.ActorPoolStrategy(size=options.actors),
        num_gpus=options.gpus_per_actor,
    )
    embedded.write_parquet(str(options.output.resolve()))


if __name__ == "__main__":
    main()
