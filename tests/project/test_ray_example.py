import sys

import numpy as np
import pyarrow.parquet
import pytest
import torch
import transformers as hf
from support.ray_cluster import example, local_cluster

pytestmark = pytest.mark.slow
NAME = "sentence-transformers/all-MiniLM-L6-v2"


def test_actors_embed_a_file_on_a_local_cluster(tmp_path, monkeypatch):
    texts = [f"{'Very ' * (n % 5)}light stone number {n}." for n in range(9)]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(program := example("embed_with_ray"), "BATCH", 4)
    monkeypatch.setattr(sys, "argv", ["example", "texts.txt", "out", "--actors", "2"])
    with local_cluster(monkeypatch):
        program.main()
    rows = {row["text"]: row["embedding"] for row in pyarrow.parquet.read_table(tmp_path / "out").to_pylist()}
    inputs = hf.AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="pt")
    states = hf.AutoModel.from_pretrained(NAME)(**inputs).last_hidden_state
    expected = torch.nn.functional.normalize((states * inputs["attention_mask"][..., None]).sum(1))
    np.testing.assert_allclose([rows[text] for text in texts], expected, atol=2e-3)
