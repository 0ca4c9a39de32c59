import importlib.util
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import ray
import torch
import transformers as hf

pytestmark = pytest.mark.slow
NAME = "sentence-transformers/all-MiniLM-L6-v2"


def test_actors_embed_a_file_on_a_local_cluster(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location(
        "example", Path(__file__).parents[2] / "examples/embed_with_ray.py"
    )
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    texts = [f"{'Very ' * (n % 5)}light stone number {n}." for n in range(9)]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(example, "BATCH", 4)
    monkeypatch.setattr(sys, "argv", ["example", "texts.txt", "out", "--actors", "2"])
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(
        "local",
        num_cpus=4,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=200 << 20,
        _node_ip_address="127.0.0.1",
    )
    try:
        example.main()
    finally:
        ray.shutdown()
    rows = {row["text"]: row["embedding"] for row in pyarrow.parquet.read_table(tmp_path / "out").to_pylist()}
    inputs = hf.AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="pt")
    states = hf.AutoModel.from_pretrained(NAME)(**inputs).last_hidden_state
    expected = torch.nn.functional.normalize((states * inputs["attention_mask"][..., None]).sum(1))
    np.testing.assert_allclose([rows[text] for text in texts], expected, atol=2e-3)
