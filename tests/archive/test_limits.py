"""What `load` would refuse is refused when it is written, and the old file stays."""

import math

import pytest
import torch
from support.language import small

import pumice
from pumice.archive import tensor_file

SIDE = 1 << 16


class Table(torch.nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.register_buffer("rows", torch.empty(shape))  # its pages are never touched

    def forward(self, ids):
        return self.rows[ids]


def nested(x, depth):
    return [nested(x, depth - 1)] if depth else x


BEYOND = {
    "a result's elements": (lambda: lambda x: x[:, None] > x, torch.ones(SIDE), "too large"),
    "a result's bytes": (lambda: lambda x: x[:, None] + x[: SIDE // 4 + 1], torch.ones(SIDE), "too large"),
    "a view as a result": (lambda: lambda x: x.expand(SIDE, SIDE), torch.ones(SIDE), "too large"),
    "an activation": (lambda: lambda x: (x[:, None] * x).cumsum(1)[:, 9], torch.ones(40_000), "too large"),
    "the terms of a sum": (lambda: lambda x: (x[:, None] * x).sum(), torch.ones(SIDE), "too large"),
    "a weight": (lambda: Table(SIDE, SIDE // 4 + 1), torch.tensor([1]), "too large"),
    "nesting": (lambda: lambda x: nested(x + 1, 60), torch.ones(1), "nests more than 100"),
}


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "model.pumice").write_bytes(b"old")
    yield path
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", BEYOND)
def test_exporting(name, path):
    make, example, cause = BEYOND[name]
    with pytest.raises(pumice.UnsupportedError, match=cause):
        pumice.export(make(), (example,), path, fallback=False)


def test_an_input_too_large(path):
    example = torch.empty(SIDE, SIDE // 4 + 1)
    exported = torch.export.export(torch.nn.AdaptiveMaxPool1d(1), (example,))  # which copies no example
    with pytest.raises(pumice.UnsupportedError, match=r"65536, 16385\] is too large"):
        pumice.export(exported, (), path)


def test_a_dynamic_size_counts_as_in_the_example(path):
    with pytest.raises(pumice.UnsupportedError, match=r"65536, 65536\] is too large"):
        sizes = ({0: torch.export.Dim("n")},)
        pumice.export(lambda x: x[:, None] + x, (torch.ones(SIDE),), path, dynamic_shapes=sizes)


def test_a_graph_too_long_for_the_header(path, monkeypatch):
    monkeypatch.setattr(tensor_file, "MOST_HEADER_BYTES", 100)
    with pytest.raises(pumice.UnsupportedError, match="a file holds 100"):
        pumice.export(lambda x: x + 1, (torch.ones(1),), path)


def test_a_generation_config_that_json_cannot_hold(path):
    model = small("llama")
    model.generation_config.temperature = math.inf
    with pytest.raises(pumice.UnsupportedError, match="setting that cannot be saved"):
        pumice.CausalLM(model, 8).save(path)


def test_a_huge_tensor_that_is_fused_away_is_saved(tmp_path):
    pumice.export(lambda x: (x[:, None] * x).amax(1), (torch.ones(SIDE),), tmp_path / "model.pumice")
    assert pumice.load(tmp_path / "model.pumice").report.activation_bytes < 1 << 24
